package gateway

import (
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/dns"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/gateway/sniff"
	"github.com/zariba-sandbox/zariba/internal/gateway/wire"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// Limits on UDP and ICMP.
const (
	// MaxDatagramFlows is how many flows are tracked, and how many peers of published UDP ports.
	MaxDatagramFlows = 512

	flowQueue    = 256     // datagrams that wait to leave on one flow
	maxQueued    = 8 << 20 // bytes that wait on all flows
	maxDatagram  = 1 << 16
	datagramIdle = time.Minute
)

// datagramKey includes the process, so that a socket's next user gets a verdict of its own.
type datagramKey struct {
	Flow
	process *event.Process
}

// datagramTable holds the UDP and ICMP flows that are being carried.
type datagramTable struct {
	queued atomic.Int64 // bytes

	mu    sync.Mutex
	flows map[datagramKey]*datagramFlow
}

// datagramFlow has a host socket of its own, which is connected, so only its peer can answer.
type datagramFlow struct {
	*permit
	sender         wire.Sender
	queue          chan []byte // filled under the table's lock while the flow is in the table
	idle           *time.Timer
	sent, received atomic.Uint64
}

// errIdle ends a flow of datagrams, which has no end of its own.
var errIdle = fmt.Errorf("idle for %v", datagramIdle)

// Datagram implements wire.Handler.
func (r *router) Datagram(d *wire.Datagram) {
	if r.answerInbound(d) || r.answerVisit(d) {
		return
	}
	lineage := r.owner(d.Flow)
	key := datagramKey{d.Flow, record.Subject(lineage)}
	if d.Protocol == "udp" && d.Dst.Port() == dns.Port && !r.peers.Has(d.Dst.Addr()) {
		r.answerDNS(d, key.process)
	} else if !r.enqueue(key, d.Payload) && !r.openDatagrams(key, d, lineage) {
		d.Reject()
	}
}

func (r *router) answerDNS(d *wire.Datagram, process *event.Process) {
	stream := r.label(d.Flow, event.Net{}, process)
	defer stream.Close()
	stream.Readable()
	if reply := r.dns.Answer(d.Payload, process); reply != nil {
		d.Reply(reply)
	} else {
		d.Reject()
	}
}

// enqueue reports whether the flow is tracked. If it cannot keep up, the datagram is dropped.
func (r *router) enqueue(key datagramKey, payload []byte) bool {
	table, queued := &r.datagrams, false
	table.mu.Lock()
	f := table.flows[key]
	if f != nil && table.queued.Load()+int64(len(payload)) <= maxQueued && len(f.queue) < flowQueue {
		table.queued.Add(int64(len(payload)))
		f.queue <- payload
		queued = true
	}
	table.mu.Unlock()
	if f != nil && !queued {
		r.Dropped("too many datagrams wait to leave")
	}
	return f != nil
}

// openDatagrams judges the first datagram of a flow, and reports whether it is on its way.
func (r *router) openDatagrams(key datagramKey, d *wire.Datagram, lineage []*event.Process) bool {
	info, reachable := r.describe(d.Flow, lineage)
	if d.Protocol == "udp" {
		info.Net.Application = sniff.Datagram(d.Payload).Name()
	}
	table := &r.datagrams
	table.mu.Lock()
	full := len(table.flows) >= MaxDatagramFlows // only this goroutine adds
	table.mu.Unlock()
	var p *permit
	if reachable && full {
		info.Verdict = policy.Decision{Rule: record.RuleLimit, Reason: fmt.Sprintf("the sandbox has %d UDP and ICMP flows", MaxDatagramFlows)}
	} else if reachable {
		p, info.Verdict = r.permit(info, d.SrcPort, sniff.Unknown)
	}
	stream := r.label(d.Flow, info.Net, info.Process)
	// A review may take long, and this goroutine serves every datagram, so the flow's own one waits for it.
	reviewed := p != nil && (info.Verdict.Ask || r.reviewer.WantsContent())
	if !reviewed && !r.recordConnect(info.Net, info.Verdict, info.Process) && p != nil {
		p.release()
		p = nil
	}
	if p == nil {
		stream.Close()
		return false
	}
	f := &datagramFlow{permit: p, sender: d.Sender, queue: make(chan []byte, flowQueue)}
	f.idle = time.AfterFunc(datagramIdle, func() { p.cancel(errIdle) })
	table.mu.Lock()
	if table.flows == nil {
		table.flows = map[datagramKey]*datagramFlow{}
	}
	table.flows[key] = f
	table.mu.Unlock()
	r.enqueue(key, d.Payload)
	r.workers.Go(func() {
		defer stream.Close()
		if !reviewed || f.review(info.Verdict) {
			f.run(key)
		} else {
			f.end(key)
			f.sender.Reject()
		}
	})
	return true
}

// review gives the flow its event, and reports whether it may go on.
func (f *datagramFlow) review(d policy.Decision) bool {
	f.idle.Stop()
	defer f.idle.Reset(datagramIdle)
	d = f.router.review(f.ctx, f.describe(), d, f.process)
	return f.router.recordConnect(f.describe(), d, f.process) && d.Allowed
}

// end takes the flow out of the table, and drops what waits on it.
func (f *datagramFlow) end(key datagramKey) {
	f.release()
	f.idle.Stop()
	table := &f.router.datagrams
	table.mu.Lock()
	delete(table.flows, key)
	table.mu.Unlock()
	for len(f.queue) > 0 {
		table.queued.Add(-int64(len(<-f.queue)))
	}
}

func (f *datagramFlow) run(key datagramKey) {
	var replying sync.WaitGroup
	server, err := f.dial()
	if err == nil {
		replying.Go(func() { f.reply(server) })
		err = f.forward(server)
	}
	note := f.explain(err)
	f.release()
	replying.Wait()
	f.end(key)
	if note != "" && note != errIdle.Error() {
		f.sender.Reject()
	}
	details := f.describe()
	details.Sent, details.Received = f.sent.Load(), f.received.Load()
	f.router.recordClose(details, note, f.process)
}

func (f *datagramFlow) forward(server net.Conn) error {
	for {
		select {
		case <-f.ctx.Done():
			return f.ctx.Err()
		case payload := <-f.queue:
			f.router.datagrams.queued.Add(-int64(len(payload)))
			f.idle.Reset(datagramIdle)
			switch _, err := server.Write(payload); {
			case err == nil:
				f.sent.Add(uint64(len(payload)))
			case errors.Is(err, syscall.EMSGSIZE):
				f.router.Dropped("a datagram too large for the host's network")
			case unreachable(err):
				f.sender.Reject()
			default:
				return err
			}
		}
	}
}

func (f *datagramFlow) reply(server net.Conn) {
	buf := make([]byte, maxDatagram)
	for {
		n, err := server.Read(buf)
		switch {
		case unreachable(err):
			f.sender.Reject()
		case err != nil:
			f.cancel(err)
			return
		case f.sender.Reply(buf[:n]):
			f.idle.Reset(datagramIdle)
			f.received.Add(uint64(n))
		default:
			f.router.Dropped("a reply larger than the MTU")
		}
	}
}

// unreachable recognises an ICMP error about an earlier datagram, which a socket reports once.
func unreachable(err error) bool {
	return errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, syscall.EHOSTUNREACH) || errors.Is(err, syscall.ENETUNREACH)
}
