package record

import (
	"sync"

	"github.com/zariba-sandbox/zariba/internal/event"
)

const (
	// sendStep is how many bytes go to a host between two net.send events.
	sendStep = 1 << 20
	// maxSendHosts bounds the table. When it is full, what is pending goes to the next event, whatever its host.
	maxSendHosts = 1 << 16
)

// pendingSends counts, by host, the bytes that are in no net.send event yet.
type pendingSends struct {
	mu     sync.Mutex
	byHost map[string]uint64
}

// Sending counts n bytes that are about to leave on a flow. Each time that a host has had
// another mebibyte it records a net.send, so that a long upload is judged while it lasts.
func (r *Recorder) Sending(flow *event.Net, process *event.Process, n int) {
	p := &r.sends
	p.mu.Lock()
	sent := p.byHost[flow.Host] + uint64(n)
	if p.byHost == nil || len(p.byHost) >= maxSendHosts {
		delete(p.byHost, flow.Host)
		for _, pending := range p.byHost {
			sent += pending
		}
		p.byHost = map[string]uint64{}
	}
	if sent < sendStep {
		p.byHost[flow.Host] = sent
		p.mu.Unlock()
		return
	}
	delete(p.byHost, flow.Host)
	p.mu.Unlock()
	r.Record(&event.Event{Kind: event.NetSend, Process: process, Net: &event.Net{
		Conn: flow.Conn, Protocol: flow.Protocol, Host: flow.Host, Addr: flow.Addr, Port: flow.Port, Sent: sent,
	}})
}
