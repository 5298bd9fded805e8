package cli

import (
	"crypto/ed25519"
	"os"
	"strings"
	"testing"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/download"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/evidence"
	"github.com/zariba-sandbox/zariba/internal/link"
)

func TestALogFromAHubMustBeWhatItsReceiptCovers(t *testing.T) {
	f := newLogFixture(t)
	box := f.start("job")
	log := f.store.Log(box.ID)
	key, err := evidence.HostKey(log.Keys)
	f.must(err)
	hubKey, signer, _ := ed25519.GenerateKey(nil)
	_, stranger, _ := ed25519.GenerateKey(nil)
	look := func() ([]byte, evidence.Position) {
		data, err := os.ReadFile(log.Path())
		r, openErr := evidence.Open(log, key)
		f.must(err, openErr)
		defer r.Close()
		for err == nil {
			_, err = r.Next()
		}
		return data, r.Position()
	}
	early, before := look()
	f.must(box.Log.Append(&event.Event{Kind: event.SecretUse}))
	f.end(box)
	whole, end := look()
	unfinished := end
	unfinished.Ending = evidence.Unfinished

	for name, test := range map[string]struct {
		data    []byte
		receipt *zaribav1.Receipt
		problem string
	}{
		"whole":                 {whole, link.SignReceipt(signer, box.ID, end), ""},
		"so far":                {early, link.SignReceipt(signer, box.ID, before), ""},
		"the end held back":     {early, link.SignReceipt(signer, box.ID, end), "not what the hub has countersigned"},
		"more than was signed":  {whole, link.SignReceipt(signer, box.ID, before), "not what the hub has countersigned"},
		"part of a later block": {whole[:len(early)+10], link.SignReceipt(signer, box.ID, before), "not what the hub has countersigned"},
		"said to go on":         {whole, link.SignReceipt(signer, box.ID, unfinished), "not what the hub has countersigned"},
		"another key":           {whole, link.SignReceipt(stranger, box.ID, end), "does not bear the hub's signature"},
		"another sandbox":       {whole, link.SignReceipt(signer, "0123456789ab", end), "does not bear the hub's signature"},
		"no receipt":            {whole, nil, "does not bear the hub's signature"},
	} {
		l := &hubLog{hubTarget: &hubTarget{id: box.ID}, key: key, hubKey: hubKey, size: int64(len(test.data)), receipt: test.receipt}
		l.file, err = download.Scratch(t.TempDir())
		f.must(err)
		_, err = l.file.Write(test.data)
		f.must(err)
		if err := l.check(); (err == nil) != (test.problem == "") || err != nil && (!isDamage(err) || !strings.Contains(err.Error(), test.problem)) {
			t.Errorf("%s: %v", name, err)
		}
		l.close()
	}
}
