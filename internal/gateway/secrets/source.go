package secrets

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

// source is where the policy says that a value comes from.
type source struct {
	spec   policy.Secret
	getenv func(string) string

	// mu orders reading and writing back, once the Set is loaded. It comes after a login's turn.
	mu sync.Mutex
	// seen is what the source last held. A rotated token may be newer, and the same
	// text read again must not undo that.
	seen         string
	folder, file fileID // as first found
}

func (src *source) kind() string {
	switch {
	case src.spec.File != "":
		return "file"
	case src.spec.Command != "":
		return "cmd"
	}
	return "env"
}

func (src *source) read(ctx context.Context) (value string, err error) {
	var what string
	switch spec := src.spec; {
	case spec.Env != "":
		if what, value = "the variable "+spec.Env, src.getenv(spec.Env); value == "" {
			return "", fmt.Errorf("%s is not set, or is empty", what)
		}
		return value, checkValue(what, value)
	case spec.File != "":
		what = "the file " + spec.File
		value, err = src.readFile()
	case spec.Command != "":
		what = "the command's output" // its text may hold a password
		value, err = runCommand(ctx, spec, commandTimeout)
	default:
		err = errors.New("it has no source")
	}
	if err != nil {
		return "", err
	}
	value = strings.TrimRight(strings.TrimPrefix(value, "\ufeff"), "\r\n")
	return value, checkValue(what, value)
}

func checkValue(what, value string) error {
	switch {
	case value == "":
		return fmt.Errorf("%s is empty", what)
	case len(value) > MaxValue:
		return fmt.Errorf("%s holds more than %d bytes", what, MaxValue)
	case !httpguts.ValidHeaderFieldValue(value):
		return fmt.Errorf("%s holds a line break or a control character, which cannot go in a header", what)
	case strings.Trim(value, " \t") != value:
		// A header loses them, and the echo of what is left would not be masked.
		return fmt.Errorf("%s begins or ends with a space, which cannot go in a header", what)
	}
	return nil
}

// reload reads a secret's source again.
func (s *Set) reload(ctx context.Context, sec *secret) error {
	src := sec.source
	src.mu.Lock()
	defer src.mu.Unlock()
	value, err := src.read(ctx)
	switch {
	case err != nil:
		return err
	case value != src.seen:
		src.seen = value
		s.put(sec, value, time.Time{})
		s.report(sec, src.kind(), false, "the source gave a new value")
	case src.spec.Command != "": // something ran on the host, which the log should show
		s.report(sec, src.kind(), false, "the source gave the same value")
	}
	return nil
}
