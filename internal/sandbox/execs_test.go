package sandbox

import (
	"errors"
	"io"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/zariba-sandbox/zariba/internal/guestinit"
)

func TestAKernelThatBreaksTheProtocolIsNotListenedTo(t *testing.T) {
	full := guestinit.Frame{Kind: guestinit.Stdout, Exec: 1, Data: make([]byte, guestinit.MaxData)}
	window := []guestinit.Frame{full, full, full, full}
	for name, c := range map[string]struct {
		frames []guestinit.Frame
		broken bool
	}{
		"a full window":   {window, false},
		"one frame more":  {append(window[:4:4], full), true},
		"a long frame":    {[]guestinit.Frame{{Kind: guestinit.Stdout, Exec: 1, Data: make([]byte, guestinit.MaxData+1)}}, true},
		"an empty frame":  {[]guestinit.Frame{{Kind: guestinit.Stderr, Exec: 1}}, true},
		"another command": {[]guestinit.Frame{{Kind: guestinit.Ended, Exec: 2}}, true},
		"an order":        {[]guestinit.Frame{{Kind: guestinit.Begin, Exec: 1, Data: []byte("x")}}, true},
	} {
		s := new(Sandbox)
		ours, theirs, err := socketPair(unix.SOCK_SEQPACKET)
		s.execs.channel = ours
		e, execErr := s.Exec(1, []byte("x"))
		if err = errors.Join(err, execErr); err != nil {
			t.Fatal(err)
		}
		go func() { _, _ = io.Copy(io.Discard, theirs) }()
		go func() {
			for _, f := range append(c.frames, guestinit.Frame{Kind: guestinit.Ended, Exec: 1}) {
				_ = f.Write(theirs) // it may no longer be read
			}
		}()
		s.execs.mu.Lock()
		for !e.ended && !s.execs.gone {
			e.changed.Wait()
		}
		if s.execs.gone != c.broken || e.held > guestinit.Window {
			t.Errorf("%s: gone is %v, with %d bytes held", name, s.execs.gone, e.held)
		}
		s.execs.mu.Unlock()
		ours.Close()
		s.execs.close()
		s.workers.Wait()
		theirs.Close()
	}
}
