package approval

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

type bench struct {
	*Queue
	states []string
	broken bool
}

func newBench() *bench {
	b := new(bench)
	b.Queue = New("box", func(e *event.Event) error {
		if b.broken {
			return errors.New("the disk is full")
		}
		if e.Approval != nil {
			b.states = append(b.states, strings.TrimSpace(string(e.Approval.State)+" "+e.Approval.By))
		}
		return nil
	}, func(Question) {})
	return b
}

// ask returns once the action waits or has its verdict.
func (b *bench) ask(ctx context.Context, host, reason string) <-chan policy.Decision {
	verdict := make(chan policy.Decision, 1)
	go func() {
		e := &event.Event{Kind: event.HTTPRequest, HTTP: &event.HTTP{Scheme: "https", Method: "GET", Host: host, Port: 443, Path: "/"}}
		verdict <- b.Ask(ctx, e, policy.Decision{Allowed: true, Ask: true, Rule: "rego", Reason: reason}, "", time.Minute)
	}()
	synctest.Wait()
	return verdict
}

func (b *bench) say(t *testing.T, id string, a Answer) {
	t.Helper()
	if _, _, err := b.Answer(id, a); err != nil {
		t.Fatal(err)
	}
}

func want(t *testing.T, verdict <-chan policy.Decision, denial string) {
	t.Helper()
	if d := <-verdict; d.Ask || d.Allowed != (denial == "") || !strings.Contains(d.Reason, denial) {
		t.Errorf("got %+v, want the denial %q", d, denial)
	}
}

func TestAnAnswerForTheRunCoversOneTopic(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBench()
		first, otherHost, otherReason := b.ask(t.Context(), "a.test", "push"), b.ask(t.Context(), "b.test", "push"), b.ask(t.Context(), "a.test", "delete")
		b.say(t, "box-1", Answer{Approve: true, ForRun: true, By: "me"})
		want(t, first, "")
		want(t, b.ask(t.Context(), "a.test", "push"), "")
		b.say(t, "box-2", Answer{By: "you"})
		want(t, otherHost, "rejected")
		want(t, otherReason, "nobody answered within 1m0s")
		if _, _, err := b.Answer("box-3", Answer{Approve: true}); !errors.Is(err, ErrNotWaiting) {
			t.Errorf("a late answer: %v", err)
		}
		if got := fmt.Sprint(b.states); got != "[asked asked asked approved me approved me rejected you expired]" {
			t.Error(got)
		}
	})
}

func TestGivingUpAndAskingAgainIsNoWayToFlood(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBench()
		gone, cancel := context.WithCancel(t.Context())
		cancel()
		for range askBurst {
			want(t, b.ask(gone, "a.test", ""), "given up")
		}
		want(t, b.ask(gone, "a.test", ""), "faster than a person")
		time.Sleep(askInterval)
		want(t, b.ask(gone, "a.test", ""), "given up")
	})
}

func TestAnApprovalThatCannotBeLoggedDenies(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBench()
		verdict := b.ask(t.Context(), "a.test", "")
		b.broken = true
		b.say(t, "box-1", Answer{Approve: true})
		want(t, verdict, "log cannot be written")
		want(t, b.ask(t.Context(), "a.test", ""), "log cannot be written")
	})
}
