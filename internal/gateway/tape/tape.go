// Package tape records a sandbox's HTTP exchanges in a file, and answers from it.
package tape

import (
	"errors"
	"net/http"
)

// Options is what a Recorder or a Player needs. Its functions are called concurrently.
type Options struct {
	// Placeholders maps the name of each secret to what the sandbox holds for it now.
	Placeholders func() map[string]string
	// OnLoss reports an exchange that a Recorder does not save, or not in full.
	OnLoss func(reason string)
}

// Recorder writes a tape.
type Recorder struct{}

// Player answers from a tape.
type Player struct{}

// Create starts a tape at path, replacing any file there.
func Create(path string, options Options) (*Recorder, error) { return nil, errors.ErrUnsupported }

// Open reads and checks the tape at path.
func Open(path string, options Options) (*Player, error) { return nil, errors.ErrUnsupported }

// Wrap returns the writer and the request to use in place of w and r, before anything
// has changed r. Call done once the response, with its trailers, has been written or
// has failed. origin is "https://host:port". The nil Recorder records nothing.
func (t *Recorder) Wrap(w http.ResponseWriter, r *http.Request, origin string) (_ http.ResponseWriter, _ *http.Request, done func(complete bool)) {
	return w, r, func(bool) {}
}

// Close ends the tape. Its error says how many exchanges are missing from it.
func (t *Recorder) Close() error { return nil }

// Answer reads the body of r and returns the recorded response, each Read of whose
// body gives at most one recorded chunk. The error of a miss is fit to show as a reason.
func (p *Player) Answer(r *http.Request, origin string) (*http.Response, error) {
	return nil, errors.ErrUnsupported
}

// Close releases the file.
func (p *Player) Close() error { return nil }
