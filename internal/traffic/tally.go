// Package traffic counts who has talked to whom in a group. A Tally follows one sandbox's events, and Edges
// joins those of a group. It does no I/O, and takes every event for hostile.
package traffic

import (
	"math"
	"slices"
	"strings"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/plain"
)

const (
	// A sandbox has room for this many edges from and to members, and apart from those to outside hosts.
	maxPeerEdges    = 1024
	maxOutsideEdges = 128
	// maxOpen flows wait for their end. One more has the oldest counted as it stands.
	maxOpen  = 128
	maxWords = 8   // programs at each end, and rules
	maxText  = 256 // bytes of any of them, or of a host
)

// The protocols of edges that are no flows.
const (
	lookUp  = "dns"
	request = "http"
)

// Tally is what one sandbox's log says of its traffic. The zero value has seen nothing. It is stored as JSON, so its fields keep their names.
type Tally struct {
	Edges []*edge `json:"edges,omitempty"`
	// Open holds the flows that have been allowed and have not ended, as a denial may yet follow.
	Open []*flow `json:"open,omitempty"`
	// Early is the highest id of a flow that has been counted before its end.
	Early   uint64 `json:"early,omitempty"`
	LeftOut uint64 `json:"left_out,omitempty"`

	index   map[key]*edge
	outside int
}

type key struct {
	Other    string `json:"other"` // a service or a host
	Protocol string `json:"protocol"`
	Outside  bool   `json:"outside,omitempty"`
	Inbound  bool   `json:"inbound,omitempty"`
	Denied   bool   `json:"denied,omitempty"`
	InScope  bool   `json:"in_scope,omitempty"`
}

// flow is a connection, a denied look-up or a denied request.
type flow struct {
	key
	Conn     uint64    `json:"conn"`
	Port     uint16    `json:"port,omitempty"`
	Time     time.Time `json:"time"`
	Rule     string    `json:"rule,omitempty"`
	Here     string    `json:"here,omitempty"` // the program at this end
	There    string    `json:"there,omitempty"`
	sent     uint64
	received uint64
}

type edge struct {
	key
	Ports       ports     `json:"ports"`
	Answered    ports     `json:"answered"`
	Connections uint64    `json:"connections"`
	Sent        uint64    `json:"sent,omitempty"` // from this sandbox
	Received    uint64    `json:"received,omitempty"`
	Here        []string  `json:"here,omitempty"`
	There       []string  `json:"there,omitempty"`
	Rules       []string  `json:"rules,omitempty"`
	First       time.Time `json:"first"`
	Last        time.Time `json:"last"`
}

func text(s string) string { return strings.Clone(plain.Cut(s, maxText)) }

// flowOf returns nil for an event that is about no traffic of the gateway's.
func flowOf(e *event.Event) *flow {
	var f *flow
	switch n := e.Net; {
	case e.Verdict == event.Ask: // its outcome follows
		return nil
	case e.Kind == event.DNSQuery && e.DNS != nil && e.Verdict == event.Deny && e.DNS.Member != "":
		f = &flow{key: key{Other: e.DNS.Member, Protocol: lookUp}}
	case e.Kind == event.DNSQuery && e.DNS != nil && e.Verdict == event.Deny && e.DNS.Type != "PTR":
		f = &flow{key: key{Other: e.DNS.Name, Protocol: lookUp, Outside: true}}
	case e.Kind == event.HTTPRequest && e.HTTP != nil && e.Verdict == event.Deny:
		f = &flow{key: key{Other: e.HTTP.Host, Protocol: request, Outside: true}, Conn: e.HTTP.Conn, Port: e.HTTP.Port}
	case n == nil || e.Kind != event.NetConnect && e.Kind != event.NetAccept && e.Kind != event.NetClose:
		return nil
	case n.Member != nil:
		f = &flow{key: key{Other: n.Member.Service, Protocol: n.Protocol, Inbound: n.Peer != ""}, Conn: n.Conn, Port: n.Port, There: text(n.Member.Exe)}
	case n.Conn != 0 && n.Peer == "":
		f = &flow{key: key{Other: n.Host, Protocol: n.Protocol, Outside: true}, Conn: n.Conn, Port: n.Port}
	}
	if f == nil || f.Other == "" {
		return nil
	}
	f.Other, f.Protocol, f.Rule, f.Denied, f.InScope = text(f.Other), text(f.Protocol), text(e.Rule), e.Verdict == event.Deny, e.InScope
	if f.Time = e.Time.UTC(); f.Time.Year() < 1970 || f.Time.Year() > 9999 { // JSON has no such time
		f.Time = time.Unix(0, 0).UTC()
	}
	if e.Process != nil {
		f.Here = text(e.Process.Exe)
	}
	return f
}

// Add takes the sandbox's next event, and reports whether the Tally may have changed.
func (t *Tally) Add(e *event.Event) bool {
	f := flowOf(e)
	if f == nil {
		return false
	}
	at := slices.IndexFunc(t.Open, func(open *flow) bool { return open.Conn == f.Conn })
	early := at < 0 && f.Conn != 0 && f.Conn <= t.Early
	switch {
	case e.Net == nil:
		if f.Protocol == lookUp || at >= 0 || early { // or else the denial of its connection has counted
			t.count(f)
		}
	case at >= 0:
		open := t.Open[at]
		open.learn(f)
		if e.Kind == event.NetClose {
			open.sent, open.received = e.Net.Sent, e.Net.Received
		} else if !f.Denied {
			break
		}
		t.Open = slices.Delete(t.Open, at, at+1)
		if to := t.count(open); to != nil && f.Time.After(to.Last) {
			to.Last = f.Time
		}
	case e.Kind == event.NetClose:
		if f.sent, f.received = e.Net.Sent, e.Net.Received; early {
			t.complete(f)
		}
	case f.Denied:
		t.count(f)
	case e.Verdict == event.Allow:
		if t.Open = append(t.Open, f); len(t.Open) > maxOpen {
			t.Early = max(t.Early, t.Open[0].Conn)
			t.count(t.Open[0])
			t.Open = slices.Delete(t.Open, 0, 1)
		}
	}
	return true
}

// learn takes what a later event says of the same flow.
func (f *flow) learn(later *flow) {
	if later.Denied {
		f.Denied, f.Rule = true, later.Rule
	}
	if later.Here != "" {
		f.Here = later.Here
	}
	if later.There != "" {
		f.There = later.There
	}
}

func (t *Tally) find(k key) *edge {
	if t.index == nil {
		t.index, t.outside = map[key]*edge{}, 0
		for _, e := range t.Edges {
			if t.index[e.key] = e; e.Outside {
				t.outside++
			}
		}
	}
	return t.index[k]
}

// count returns nil if there is no room.
func (t *Tally) count(f *flow) *edge {
	e := t.find(f.key)
	if e == nil {
		if f.Outside && t.outside >= maxOutsideEdges || !f.Outside && len(t.Edges)-t.outside >= maxPeerEdges {
			t.LeftOut++
			return nil
		} else if f.Outside {
			t.outside++
		}
		e = &edge{key: f.key, First: f.Time}
		t.Edges, t.index[f.key] = append(t.Edges, e), e
	}
	e.Connections++
	e.Ports.add(f.Port)
	e.Rules = note(e.Rules, f.Rule)
	e.add(f)
	return e
}

// complete takes the end of a flow that has been counted.
func (t *Tally) complete(f *flow) {
	for _, f.InScope = range []bool{f.InScope, !f.InScope} { // the scope may have changed since
		if e := t.find(f.key); e != nil {
			e.add(f)
			return
		}
	}
}

func (e *edge) add(f *flow) {
	e.Sent, e.Received = sum(e.Sent, f.sent), sum(e.Received, f.received)
	e.Here, e.There = note(e.Here, f.Here), note(e.There, f.There)
	server, answer := f.There, f.received
	if f.Inbound {
		server, answer = f.Here, f.sent
	}
	if !f.Outside && !f.Denied && (server != "" || answer > 0) {
		e.Answered.add(f.Port)
	}
	if f.Time.Before(e.First) {
		e.First = f.Time
	}
	if f.Time.After(e.Last) {
		e.Last = f.Time
	}
}

func sum(a, b uint64) uint64 { return a + min(b, math.MaxUint64-a) }

func note(words []string, word string) []string {
	if word == "" || len(words) >= maxWords || slices.Contains(words, word) {
		return words
	}
	return append(words, word)
}

// Settled returns a copy that shares nothing with t, in which the open flows are counted as they stand.
func (t *Tally) Settled() *Tally {
	settled := &Tally{LeftOut: t.LeftOut}
	for _, e := range t.Edges {
		c := *e
		c.Ports.Ranges, c.Answered.Ranges = slices.Clone(e.Ports.Ranges), slices.Clone(e.Answered.Ranges)
		c.Here, c.There, c.Rules = slices.Clone(e.Here), slices.Clone(e.There), slices.Clone(e.Rules)
		settled.Edges = append(settled.Edges, &c)
	}
	for _, f := range t.Open {
		settled.count(f)
	}
	return settled
}
