package websocket

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/gateway/mask"
)

func reader(text string) *bufio.Reader { return bufio.NewReader(strings.NewReader(text)) }

// messages returns the whole data messages among a server's frames.
func messages(text string) (all []string, err error) {
	r := frames{src: reader(text)}
	for current := new(strings.Builder); ; {
		f, err := r.next()
		if errors.Is(err, io.EOF) {
			return all, nil
		} else if err != nil {
			return all, err
		}
		var dst io.Writer = current
		if f.control() {
			dst = io.Discard
		}
		if _, err := io.CopyN(dst, r.src, f.length); err != nil {
			return all, unexpected(err)
		}
		if f.final() && !f.control() {
			all, current = append(all, current.String()), new(strings.Builder)
		}
	}
}

var faults = map[string]string{
	"\x83\x00": "unknown opcode", "\xc1\x00": "reserved bit", "\x81\x80\x00\x00\x00\x00": "mask bit",
	"\x09\x00": "control frame", "\x89\x7e\x00\x7e": "control frame", "\x80\x00": "out of order", "\x01\x00\x81\x00": "out of order",
	"\x82\x7f\xff\x00\x00\x00\x00\x00\x00\x00": "out of range",
}

func TestBadFramesAreRefused(t *testing.T) {
	for text, why := range faults {
		if fault, _ := errors.AsType[Error](Copy(io.Discard, reader(text), false, false)); !strings.Contains(string(fault), why) {
			t.Errorf("%q: got %q, want %q", text, fault, why)
		}
	}
	var out strings.Builder
	const compressed = "\xc1\x82maskhi"
	if err := Copy(&out, reader(compressed), true, true); err != nil || out.String() != compressed {
		t.Errorf("got %q, %v", out.String(), err)
	}
}

func TestMaskingIgnoresFragments(t *testing.T) {
	const secret, placeholder = "dummy-secret-value", "a-placeholder-of-another-length"
	masker := new(mask.Masker).With(mask.Pair{Real: secret, Fake: placeholder})
	random := rand.New(rand.NewPCG(1, 2))
	for round := range 200 {
		text, most := strings.Repeat(secret+" dummy ", 1+round), 40
		if round%50 == 0 {
			text, most = strings.Repeat(text+secret, 3*MaxFrame/len(text)), 2*MaxFrame
		}
		var in []byte
		for rest, opcode := text, byte(opBinary); rest != ""; opcode = opContinuation {
			n := min(len(rest), random.IntN(most))
			if n == len(rest) {
				opcode |= finalBit
			}
			in, rest = append(append(in, withHead([]byte(rest[:n]), opcode)...), "\x89\x00"...), rest[n:]
		}
		var out strings.Builder
		err := Filter(&out, reader(string(in)), func(dst io.Writer, src io.Reader) error { return masker.Copy(dst, src, false) })
		got, parseErr := messages(out.String())
		if err != nil || parseErr != nil || len(got) != 1 || got[0] != strings.ReplaceAll(text, secret, placeholder) {
			t.Fatalf("round %d: got %.100q, %v, %v", round, got, err, parseErr)
		}
	}
}

func FuzzFrames(f *testing.F) {
	for text := range faults {
		f.Add(text)
	}
	f.Add("\x01\x01a\x89\x01b\x80\x7e\x00\x01c\x88\x02\x03\xe8")
	f.Fuzz(func(t *testing.T, text string) {
		var copied, filtered bytes.Buffer
		want, wantErr := messages(text)
		err := Copy(&copied, reader(text), false, false)
		if !errors.Is(err, wantErr) || !strings.HasPrefix(text, copied.String()) || err == nil && copied.Len() != len(text) {
			t.Errorf("Copy gave %q and %v, want %v", copied.String(), err, wantErr)
		}
		_ = Filter(&filtered, reader(text), func(dst io.Writer, src io.Reader) error {
			_, err := io.Copy(dst, src)
			return err
		})
		if got, err := messages(filtered.String()); err != nil || len(got) != len(want) || strings.Join(got, "|") != strings.Join(want, "|") {
			t.Errorf("Filter gave %q and %v, want %q", got, err, want)
		}
	})
}
