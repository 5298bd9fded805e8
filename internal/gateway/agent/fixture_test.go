package agent

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/leak"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/gateway/review"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

const secret = "dummy-secret-0123456789"

// fixture is one sandbox's Watch. If it reviews, it denies each tool call whose arguments say "forbidden".
type fixture struct {
	review.Nobody
	t       testing.TB
	watch   *Watch
	network *policy.Network
	reviews bool

	mu     sync.Mutex
	events []*event.Event
}

func newFixture(t testing.TB, rules string) *fixture {
	t.Helper()
	parsed, err := policy.Parse([]byte("version: 1\n"+rules), policy.Options{Workspace: "/workspace", Home: "/home/user"})
	if err != nil {
		t.Fatal(err)
	}
	return &fixture{t: t, watch: New(parsed.Models), network: parsed.Network}
}

func (f *fixture) WantsContent() bool { return f.reviews }

func (f *fixture) Review(_ context.Context, a *review.Action) policy.Decision {
	if strings.Contains(fmt.Sprint(a.Arguments), "forbidden") {
		return policy.Decision{Rule: "rego", Reason: "not that"}
	}
	if a.Unread != "" {
		return policy.Decision{Rule: "rego", Reason: a.Unread}
	}
	return a.Decision
}

var noDecoys = leak.New(nil, func([]byte) bool { return false })

func (f *fixture) exchange(url string) *Exchange {
	host, path, _ := strings.Cut(url, "/")
	redact := func(text string) string { return strings.ReplaceAll(text, secret, "placeholder") }
	emit := func(e *event.Event) error {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.events = append(f.events, e)
		return nil
	}
	return &Exchange{
		Watch: f.watch, Recorder: record.New(emit, func() time.Time { return time.Time{} }, redact), Reviewer: f, Leaks: noDecoys,
		Redact: redact, Network: func() *policy.Network { return f.network }, Recheck: func() error { return nil },
		Context: f.t.Context(), Host: host, Rule: "allowed", Header: http.Header{}, Route: Find(host, "/"+path),
	}
}

// verdict returns "rule: reason" for a denial, "call" for an admitted call, and else "unread".
func (f *fixture) verdict(url, body string) string {
	call, d := f.exchange(url).Open([]byte(body), true)
	switch {
	case d != nil:
		return d.Rule + ": " + d.Reason
	case call == nil:
		return "unread"
	}
	call.End(false)
	return "call"
}

func (f *fixture) open(url, body string) *Call {
	f.t.Helper()
	call, d := f.exchange(url).Open([]byte(body), true)
	if call == nil {
		f.t.Fatalf("%s is no call: %v", body, d)
	}
	return call
}

// answer passes pieces through a call, and returns what the client gets, but for the news of a denial.
func answer(call *Call, pieces ...string) (got string, err error) {
	defer call.End(true)
	var client strings.Builder
	stream := call.Answer(&client)
	for _, piece := range pieces {
		if _, err := stream.Write([]byte(piece)); err != nil {
			return client.String(), err
		}
	}
	err = stream.End()
	return client.String(), err
}

// story tells the events so far in a line each, and forgets them.
func (f *fixture) story() string {
	f.mu.Lock()
	defer f.mu.Unlock()
	var lines []string
	for _, e := range f.events {
		line := fmt.Sprint(e.Kind, " ", e.Verdict)
		if m := e.Model; m != nil {
			line += fmt.Sprintf(" %s %s %d/%d/%d", m.ID, m.Stop, m.InputTokens, m.CachedTokens, m.OutputTokens)
			if m.Estimated {
				line += " estimated"
			}
			line += " " + strings.Join(m.Hints, " ")
		}
		if t := e.Tool; t != nil {
			line += " " + strings.Join(append([]string{t.Source, t.ID, t.Name, t.Command}, t.Hints...), " ")
		}
		lines = append(lines, strings.Join(strings.Fields(line), " "))
	}
	f.events = nil
	return strings.Join(lines, "\n")
}

func (f *fixture) dump() string {
	text, _ := json.Marshal(f.events) // events always encode
	return string(text)
}

func same(t testing.TB, got, want string) {
	t.Helper()
	if got != want {
		t.Errorf("got:\n%.2000s\nwant:\n%.2000s", got, want)
	}
}

func holds(t testing.TB, what, got, want string) {
	t.Helper()
	if !strings.Contains(got, want) {
		t.Errorf("%.300s: got %.600q, want %q", what, got, want)
	}
}
