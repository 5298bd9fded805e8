package mask

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"strings"
	"testing"
	"testing/iotest"
)

const (
	key, fakeKey     = "sk-0123456789abcdef", "sk-PLACEHOLDERxxxxx"
	token, fakeToken = "q7Dummy0token1Value2", "PLACEHOLDERyyyyyyyyy"
)

var both = new(Masker).With(Pair{key, fakeKey}, Pair{token, fakeToken})

func stream(t testing.TB, m *Masker, eager bool, end error, chunks ...string) string {
	t.Helper()
	var readers []io.Reader
	for _, chunk := range chunks {
		readers = append(readers, strings.NewReader(chunk))
	}
	var out bytes.Buffer
	if err := m.Copy(&out, io.MultiReader(append(readers, iotest.ErrReader(end))...), eager); err != nil && !errors.Is(err, end) {
		t.Fatal(err)
	}
	return out.String()
}

// errPause stops a stream, to show what had gone out by then.
var errPause = errors.New("pause")

func TestEverySplit(t *testing.T) {
	text, want := "a"+key+token+" sk-"+key+" q7D", "a"+fakeKey+fakeToken+" sk-"+fakeKey+" q7D"
	for i := range text {
		for j := i; j < len(text); j++ {
			if got := stream(t, both, false, io.EOF, text[:i], text[i:j], text[j:]); got != want {
				t.Fatalf("split at %d and %d: %q", i, j, got)
			}
		}
	}
}

func TestWhatWaits(t *testing.T) {
	for _, c := range []struct {
		in, out string
		eager   bool
	}{
		{"data: x\n\n", "data: x\n\n", false},
		{"a task", "a task", false}, // the placeholder starts the same way
		{"x " + key, "x " + fakeKey, false},
		{"x " + key[:10], "x ", false},
		{"x " + key[:10] + "\n", "x " + key[:10] + "\n", false},
		{"x q7", "x ", false},
		{"x q7", "x q7", true},
		{"x q7Dumm", "x ", true},
	} {
		if got := stream(t, both, c.eager, errPause, c.in); got != c.out {
			t.Errorf("%q, eager %v: got %q, want %q", c.in, c.eager, got, c.out)
		}
	}
	if got := stream(t, both, true, io.EOF, token[:2], token[2:]); got != token[:2]+fakeToken[2:] {
		t.Errorf("the rest of a secret that an eager stream began: %q", got)
	}
}

func TestWaitingTellsNothingBeyondTheTrigger(t *testing.T) {
	for n := maxTrigger; n < len(token)-1; n++ {
		for _, guess := range "abcdefghijklmnopqrstuvwxyzDV012" {
			if got := stream(t, both, false, errPause, " "+token[:n]+string(guess)); got != " " {
				t.Fatalf("after %d right bytes, %q lets %q out", n, guess, got)
			}
		}
	}
}

func TestOverlapsHideBoth(t *testing.T) {
	m := new(Masker).With(Pair{"abcdefgh", "11111111"}, Pair{"ghijklmn", "22222222"}, Pair{"abcdefghXY", "3333333333"})
	if got := m.String("abcdefghijklmn abcdefghXY"); got != "11111111222222 3333333333" {
		t.Error(got)
	}
}

// checkChunking holds that a stream is masked like a string, however it is cut.
func checkChunking(t *testing.T, a, b, text string, seed uint64) {
	if a == "" || b == "" || strings.ContainsFunc(a+b, func(r rune) bool { return r < ' ' || r == 0x7f }) {
		return
	}
	m := new(Masker).With(Pair{a, strings.Repeat("\x01", len(a))}, Pair{b, strings.Repeat("\x02", len(b)+3)})
	random := rand.New(rand.NewPCG(seed, 1))
	var chunks []string
	for rest := text; rest != ""; {
		n := min(len(rest), 1+random.IntN(6))
		chunks, rest = append(chunks, rest[:n]), rest[n:]
	}
	got := stream(t, m, false, io.EOF, chunks...)
	if want := m.String(text); got != want || strings.Contains(got, a) || strings.Contains(got, b) {
		t.Fatalf("hiding %q and %q in %q: got %q, want %q", a, b, chunks, got, want)
	}
}

func TestChunkingDoesNotMatter(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	word := func(n int) string {
		text := make([]byte, 1+random.IntN(n))
		for i := range text {
			text[i] = "aab "[random.IntN(4)]
		}
		return string(text)
	}
	for range 20000 {
		checkChunking(t, word(6), word(9), word(60), random.Uint64())
	}
}

func FuzzCopy(f *testing.F) {
	f.Add(key, token, "x"+key+token[:5]+token, uint64(1))
	f.Add("aa", "aab", "aaaabaa", uint64(2))
	f.Fuzz(checkChunking)
}
