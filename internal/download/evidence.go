package download

import (
	"fmt"
	"io"
	"os"
	"strings"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/forensics"
	"github.com/zariba-sandbox/zariba/internal/plain"
)

// Handover says for whom a bundle is made, and what came of halting the sandbox for it.
type Handover struct {
	By string // who asks
	To string // where the bundle goes, for the record of custody
	// Restrictions are those of a sandbox that has just been halted. Failure says why one that runs was not.
	Restrictions []string
	Failure      error
}

// Evidence writes a bundle to an empty file, has deliver pass it on, and notes that in the folder.
// If only the note fails, it returns the summary too.
func (f Folder) Evidence(file *os.File, h Handover, deliver func() error) (*zaribav1.EvidenceSummary, error) {
	record, err := f.Store.Find(f.ID)
	if err != nil {
		return nil, err
	}
	request := forensics.Request{Store: f.Store, Record: record, Reason: "asked for by " + h.By}
	result, err := request.Export(file, h.Failure)
	if err == nil {
		err = deliver()
	}
	if err != nil {
		return nil, fmt.Errorf("writing the bundle: %w", err)
	}
	return Summary(result, h), request.NoteCustody(result, h.To)
}

// SendEvidence is Evidence for a stream.
func (f Folder) SendEvidence(h Handover, send func(*zaribav1.EvidencePart) error) error {
	file, err := Scratch(f.dir())
	if err != nil {
		return err
	}
	defer file.Close()
	summary, err := f.Evidence(file, h, func() error { return SendBundle(file, send) })
	if summary == nil {
		return err
	} else if err != nil { // the bundle is whole, and must not be lost for that
		summary.Failure = strings.TrimPrefix(summary.GetFailure()+"; its custody was not noted: "+plain.Valid(err.Error()), "; ")
	}
	return send(&zaribav1.EvidencePart{Part: &zaribav1.EvidencePart_Summary{Summary: summary}})
}

// SendBundle sends all of a bundle but its summary.
func SendBundle(file io.Reader, send func(*zaribav1.EvidencePart) error) error {
	return inParts(func(data []byte) error {
		return send(&zaribav1.EvidencePart{Part: &zaribav1.EvidencePart_Data{Data: data}})
	}, func(w io.Writer) error {
		_, err := io.Copy(w, struct{ io.Reader }{file})
		return err
	})
}

// Summary describes a bundle that has been written.
func Summary(result *forensics.Result, h Handover) *zaribav1.EvidenceSummary {
	summary := &zaribav1.EvidenceSummary{Digest: result.Digest, Restrictions: h.Restrictions}
	if h.Failure != nil {
		summary.Failure = plain.Valid(h.Failure.Error())
	}
	for _, m := range result.Missing {
		summary.Missing = append(summary.Missing, &zaribav1.MissingEvidence{Part: plain.Valid(m.Part), Why: plain.Valid(m.Why)})
	}
	return summary
}

// Scratch returns an empty file in dir that has no name. A stream cannot go back to a tar header, so a bundle is made in one first.
func Scratch(dir string) (*os.File, error) {
	file, err := os.CreateTemp(dir, ".new-*")
	if err == nil {
		_ = os.Remove(file.Name()) // or else it goes with its folder
	}
	return file, err
}
