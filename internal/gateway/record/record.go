// Package record turns the gateway's decisions into events, and remembers if one was lost.
package record

import (
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// The rules under which the gateway refuses on its own account, whatever the policy says.
const (
	RuleAddress  = "gateway:address"  // an address that stands for nothing
	RuleBarrier  = "gateway:barrier"  // earlier events could not be judged
	RuleDNS      = "gateway:dns"      // the built-in resolver
	RuleHost     = "gateway:host"     // DNS name, SNI and Host disagree
	RuleHTTP     = "gateway:http"     // a malformed or ambiguous request
	RuleLimit    = "gateway:limit"    // a table is full
	RuleLog      = "gateway:log"      // an event could not be recorded
	RulePacket   = "gateway:packet"   // a malformed or forged packet
	RulePeer     = "gateway:peer"     // the other end of a flow within a group has decided
	RuleProtocol = "gateway:protocol" // the bytes are not the protocol that a rule allows
	RulePublish  = "gateway:publish"  // a port that the user has published
	RuleReplay   = "gateway:replay"   // a recording stands in for the network
	RuleSecret   = "gateway:secret"   // a secret could come back unmasked
	RuleTLS      = "gateway:tls"      // the handshake with the sandbox failed
	RuleTunnel   = "gateway:tunnel"   // CONNECT or Upgrade
	RuleUpstream = "gateway:upstream" // an allowed request that got no usable answer
)

// maxText bounds each string of an event that the workload can choose, in bytes.
const maxText = 2048

// Recorder passes events on. It is safe for concurrent use.
type Recorder struct {
	emit   func(*event.Event) error
	now    func() time.Time
	redact func(string) string
	sends  pendingSends
	failed atomic.Pointer[error]
}

// New returns a Recorder that stamps events with now and passes their text through redact.
func New(emit func(*event.Event) error, now func() time.Time, redact func(string) string) *Recorder {
	return &Recorder{emit: emit, now: now, redact: redact}
}

// Complete stamps e, and makes its text fit for the log.
func (r *Recorder) Complete(e *event.Event) {
	e.Time = r.now()
	r.clean(&e.Reason)
	if e.HTTP != nil {
		r.clean(&e.HTTP.Method, &e.HTTP.Host, &e.HTTP.Path)
	}
	if e.DNS != nil {
		r.clean(&e.DNS.Name)
	}
	if e.Net != nil {
		r.clean(&e.Net.Host)
	}
	if e.Secret != nil {
		r.clean(&e.Secret.Host, &e.Secret.Where)
	}
}

// Record completes e and emits it. It reports whether all events so far are recorded.
func (r *Recorder) Record(e *event.Event) bool {
	r.Complete(e)
	if err := r.emit(e); err != nil {
		err = fmt.Errorf("recording an event: %w", err)
		r.failed.CompareAndSwap(nil, &err)
	}
	return r.Err() == nil
}

func (r *Recorder) clean(texts ...*string) {
	for _, text := range texts {
		if *text = r.redact(*text); len(*text) > maxText {
			*text = strings.ToValidUTF8((*text)[:maxText], "") + "…"
		}
	}
}

// Err returns the first failure to record. From then on nothing may leave the sandbox.
func (r *Recorder) Err() error {
	if err := r.failed.Load(); err != nil {
		return *err
	}
	return nil
}

const thenFailed = "; it then failed: "

// Learnt returns the reason of a request that learn mode lets through, with its failure if it has one.
func Learnt(reason, failure string) string {
	if failure == "" {
		return reason
	}
	return reason + thenFailed + failure
}

// Failure returns why an allowed request failed, or "" if it did not.
func Failure(e *event.Event) string {
	if e.Rule != policy.LearnRule || e.Verdict != event.Allow {
		return e.Reason
	}
	_, failure, _ := strings.Cut(e.Reason, thenFailed)
	return failure
}

// Subject returns the process that an event is about: the first of a lineage, if known.
func Subject(lineage []*event.Process) *event.Process {
	if len(lineage) == 0 {
		return nil
	}
	return lineage[0]
}
