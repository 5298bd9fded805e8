package image

import (
	"fmt"
	"os"
	"time"

	"golang.org/x/term"

	"github.com/zariba-sandbox/zariba/internal/plain"
)

// progress tells the user of a layer's bytes as they are written to it. With no file, it is silent.
type progress struct {
	to          *os.File
	terminal    bool
	what        string
	done, total int64
	shown       time.Time
}

func newProgress(to *os.File) *progress {
	return &progress{to: to, terminal: to != nil && term.IsTerminal(int(to.Fd()))}
}

func (p *progress) say(text string) {
	if p.to != nil {
		fmt.Fprintln(p.to, "zariba:", plain.Text(text))
	}
}

func (p *progress) begin(what string, total int64) {
	p.what, p.done, p.total, p.shown = what, 0, total, time.Now()
}

func (p *progress) line() string {
	return fmt.Sprintf("%s: %s of %s", p.what, Size(p.done), Size(p.total))
}

func (p *progress) Write(b []byte) (int, error) {
	p.done += int64(len(b))
	switch since := time.Since(p.shown); {
	case p.terminal && since > 100*time.Millisecond:
		fmt.Fprint(p.to, "\rzariba: ", p.line(), "\x1b[K")
	case since > 10*time.Second:
		p.say(p.line())
	default:
		return len(b), nil
	}
	p.shown = time.Now()
	return len(b), nil
}

func (p *progress) end() {
	if p.terminal {
		fmt.Fprint(p.to, "\r\x1b[K")
	}
	p.say(p.line())
}
