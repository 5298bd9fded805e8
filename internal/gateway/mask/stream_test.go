package mask

import (
	"io"
	"strings"
	"testing"
)

func TestAWriterMasksEachMessageHoweverItIsCut(t *testing.T) {
	const message = "a dummy-value, then dummy-va"
	var out strings.Builder
	w := new(Masker).With(Pair{"dummy-value", "PLACEHOLDER"}).Writer(&out, false)
	for cut := range len(message) {
		out.Reset()
		_, _ = io.WriteString(w, message[:cut])
		_, _ = io.WriteString(w, message[cut:])
		if err := w.End(); err != nil || out.String() != "a PLACEHOLDER, then dummy-va" {
			t.Errorf("cut at %d: got %q, %v", cut, out.String(), err)
		}
	}
}

func TestAnOpenStreamLearnsOfNewStrings(t *testing.T) {
	var latest *Masker
	var out strings.Builder
	w := Follow(func() *Masker { return latest }).With(Pair{"dummy-own", "OWN"}).Writer(&out, false)
	_, _ = io.WriteString(w, "dummy-new dummy-o")
	latest = latest.With(Pair{"dummy-new", "NEW"})
	_, _ = io.WriteString(w, "wn dummy-new")
	if err := w.End(); err != nil || out.String() != "dummy-new OWN NEW" {
		t.Errorf("got %q, %v", out.String(), err)
	}
}
