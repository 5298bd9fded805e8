package story

import (
	"bufio"
	"crypto/sha256"
	_ "embed"
	"encoding/base64"
	"fmt"
	"html/template"
	"io"
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
)

var (
	//go:embed report.html
	pageText string
	//go:embed report.css
	styleText string
)

var page = sync.OnceValue(func() *template.Template {
	return template.Must(template.New("report").Funcs(template.FuncMap{
		"number": number, "plural": plural, "size": size, "ports": ports, "join": strings.Join, "bars": bars, "tone": tone, "brief": brief,
		"length": func(n int) uint64 { return uint64(n) },
		"clock":  func(t time.Time) string { return t.UTC().Format("15:04:05.000") },
		"date":   func(t time.Time) string { return t.UTC().Format("2006-01-02 15:04:05 UTC") },
		"style":  func() template.CSS { return template.CSS(styleText) },
		// The page has no script, and can load nothing.
		"policy": func() string {
			sum := sha256.Sum256([]byte(styleText))
			return "default-src 'none'; style-src 'sha256-" + base64.StdEncoding.EncodeToString(sum[:]) + "'; base-uri 'none'; form-action 'none'"
		},
	}).Parse(pageText))
})

// WriteHTML writes r as one page that needs no other file.
func (r *Report) WriteHTML(w io.Writer) error {
	b := bufio.NewWriterSize(w, 64<<10)
	if err := page().Execute(b, r); err != nil {
		return err
	}
	return b.Flush()
}

// tone returns the class that colours a word. The log's own words never become classes.
func tone(word string) string {
	action, _, _ := strings.Cut(word, " ")
	switch {
	case event.Severity(word).Rank() >= 0:
		return word
	case slices.Contains([]string{"deny", "rejected", "expired", Damaged, "block", "isolate", "freeze", "kill"}, action):
		return "bad"
	case slices.Contains([]string{"approved", Intact}, action):
		return "good"
	case slices.Contains([]string{"ask", "asked", Incomplete}, action):
		return "medium"
	}
	return "plain"
}

// bars returns the path that draws a lane, 10 units to a part and 24 high.
// Heights go by the square root, so that one event shows beside thousands.
func bars(counts []uint64) string {
	var b strings.Builder
	for i, n := range counts {
		if n > 0 {
			fmt.Fprintf(&b, "M%d 24v-%.1fh8V24z", 10*i+1, 4+18*math.Sqrt(float64(n)/float64(slices.Max(counts))))
		}
	}
	return b.String()
}

// Total is the number of events in the lane.
func (l Lane) Total() (total uint64) {
	for _, n := range l.Counts {
		total += n
	}
	return total
}
