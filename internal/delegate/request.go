// Package delegate is the warden's end of the protocol by which a workload asks for a child sandbox.
// It decides nothing: it reads requests, all of which are hostile, and carries streams.
package delegate

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
	"unicode"
	"unicode/utf8"

	"golang.org/x/sys/unix"

	"github.com/zariba-sandbox/zariba/internal/guestinit"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/state"
)

// Limits on a request, besides guestinit.MaxChildRequest.
const (
	maxHead   = 16 << 10
	maxFields = 8192
	maxPolicy = 64 << 10
	maxFlags  = 256 // of allow, and of secret
	maxTask   = 256
)

// Request asks for a child or, if Signal is set, for a signal to the child Target.
type Request struct {
	policy.ChildWish
	Command    []string
	Name, Task string
	Timeout    time.Duration

	Signal syscall.Signal
	Target string

	framed bool
	stdin  string // all of the input, unless it is framed
}

func readRequest(from *bufio.Reader, limit *io.LimitedReader, proceed func()) (*Request, error) {
	limit.N = maxHead
	head, err := http.ReadRequest(from)
	if err != nil {
		return nil, fmt.Errorf("expected an HTTP/1.1 request with a head of up to %d KiB", maxHead>>10)
	}
	limit.N = 2 * guestinit.MaxChildRequest // chunks have their own overhead
	target, signalling := strings.CutSuffix(strings.TrimPrefix(head.URL.Path, guestinit.ChildPath+"/"), "/signal")
	tooLarge := fmt.Errorf("the body has more than %d KiB", guestinit.MaxChildRequest>>10)
	switch {
	case head.Method != http.MethodPost || head.URL.RawQuery != "" || head.URL.Path != guestinit.ChildPath && (!signalling || !state.IsID(target)):
		return nil, fmt.Errorf("expected POST %s or POST %[1]s/ID/signal, with a form for a body", guestinit.ChildPath)
	case head.Host != guestinit.ChildHost || head.Header["Origin"] != nil: // a page in a browser of the sandbox is not the workload
		return nil, fmt.Errorf("a request must have the host %s, and no Origin", guestinit.ChildHost)
	case head.ContentLength > guestinit.MaxChildRequest:
		return nil, tooLarge
	case strings.EqualFold(head.Header.Get("Expect"), "100-continue"):
		proceed()
	}
	body, err := io.ReadAll(io.LimitReader(head.Body, guestinit.MaxChildRequest+1))
	if err != nil {
		return nil, errors.New("the body is cut short, or malformed")
	} else if len(body) > guestinit.MaxChildRequest {
		return nil, tooLarge
	} else if strings.Count(string(body), "&") > maxFields {
		return nil, fmt.Errorf("the form has more than %d fields", maxFields)
	}
	form, err := url.ParseQuery(string(body))
	if err != nil {
		return nil, fmt.Errorf("the body is not a URL-encoded form: %w", err)
	}
	if signalling {
		return signalRequest(target, form)
	}
	r := &Request{framed: strings.EqualFold(head.Header.Get("Upgrade"), guestinit.ChildProtocol)}
	for _, name := range slices.Sorted(maps.Keys(form)) {
		if err := r.set(name, form[name]); err != nil {
			return nil, err
		}
	}
	if len(r.Command) == 0 || r.Command[0] == "" {
		return nil, errors.New("there is no command: give a field arg for it, and one for each argument")
	}
	return r, nil
}

func signalRequest(target string, form url.Values) (*Request, error) {
	text := form.Get("signal")
	signal := unix.SignalNum("SIG" + strings.TrimPrefix(strings.ToUpper(text), "SIG"))
	if n, err := strconv.ParseUint(text, 10, 8); err == nil {
		signal = syscall.Signal(n)
	}
	if len(form) != 1 || !carried(signal) {
		return nil, errors.New("expected one field, signal: HUP, INT, QUIT, TERM, USR1, USR2, ALRM or KILL")
	}
	return &Request{Signal: signal, Target: target}, nil
}

// carried leaves out the signals that stop a job, which would stop the warden.
func carried(s syscall.Signal) bool {
	return s == syscall.SIGKILL || slices.Contains(guestinit.ChildSignals, s)
}

func (r *Request) set(name string, values []string) (err error) {
	lists := map[string]*[]string{"arg": &r.Command, "allow": &r.Allow, "secret": &r.Secrets, "env": &r.Env}
	if list := lists[name]; list != nil {
		if *list = values; (name == "allow" || name == "secret") && len(values) > maxFlags {
			return fmt.Errorf("%s is given more than %d times", name, maxFlags)
		} else if slices.ContainsFunc(values, func(v string) bool { return strings.Contains(v, "\x00") }) {
			return fmt.Errorf("%s holds a NUL byte", name)
		}
		return nil
	}
	var want string
	switch value := values[0]; name {
	case "name":
		if r.Name = value; !state.IsWord(value) {
			want = "1 to 63 letters, digits and ._-, starting with a letter or digit"
		}
	case "task":
		if r.Task = value; len(value) > maxTask || !utf8.ValidString(value) || strings.ContainsFunc(value, unicode.IsControl) {
			want = fmt.Sprintf("plain text of up to %d bytes", maxTask)
		}
	case "timeout":
		if r.Timeout, err = time.ParseDuration(value); err != nil || r.Timeout <= 0 {
			want = "a length of time above zero, such as 90s or 5m"
		}
	case "inherit":
		if r.Inherit, err = strconv.ParseBool(value); err != nil {
			want = "true or false"
		}
	case "policy":
		if r.Policy = []byte(value); value == "" || len(value) > maxPolicy {
			want = fmt.Sprintf("a policy's text, of up to %d KiB", maxPolicy>>10)
		}
	case "stdin":
		if r.stdin = value; r.framed {
			want = "left out, as the input comes in frames"
		}
	default:
		return fmt.Errorf("unknown field %.80q; a child has arg, allow, secret, inherit, policy, env, name, task, timeout and stdin", name)
	}
	if len(values) > 1 {
		want = "given only once"
	}
	if want != "" {
		return fmt.Errorf("%s must be %s", name, want)
	}
	return nil
}
