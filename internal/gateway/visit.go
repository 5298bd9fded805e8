package gateway

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/live"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/gateway/relay"
	"github.com/zariba-sandbox/zariba/internal/gateway/upstream"
	"github.com/zariba-sandbox/zariba/internal/gateway/wire"
	"github.com/zariba-sandbox/zariba/internal/peer"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

var errNoListener = errors.New("nothing listens on that port")

// visitTable holds the flows that peers have opened.
type visitTable struct {
	mu        sync.Mutex
	counts    map[*policy.Peer]int
	datagrams map[Flow]*visit // as the sandbox's replies show them
}

// visit is a flow that a peer has opened.
type visit struct {
	flowMarks
	wire    *wire.Wire
	conn    *peer.Conn
	target  policy.Target // the peer, with the sandbox's own port and server
	source  netip.AddrPort
	details event.Net
	process *event.Process
	ctx     context.Context
	cancel  context.CancelCauseFunc
	hold    *live.Hold
	denial  atomic.Pointer[policy.Decision] // what has revoked it
	replies chan []byte                     // filled under the table's lock while the flow is in the table
}

func (r *router) serveVisits(w *wire.Wire) {
	for {
		socket, err := r.peers.Transport.Accept()
		if err == nil {
			r.workers.Go(func() { r.serveVisit(w, socket) })
		} else if !r.pause(err) {
			return
		}
	}
}

func (r *router) serveVisit(w *wire.Wire, socket net.Conn) {
	v := &visit{flowMarks: flowMarks{router: r}, wire: w}
	v.conn = peer.NewConn(socket, &v.flowMarks)
	v.ctx, v.cancel = context.WithCancelCause(r.ctx)
	defer v.cancel(nil)
	defer v.conn.Close()
	_ = socket.SetReadDeadline(time.Now().Add(greetingWait)) // on a closed socket, the read fails too
	stop := context.AfterFunc(v.ctx, func() { _ = socket.Close() })
	hello, marked, err := v.conn.Greeting(r.peers.ID)
	from := r.peers.Named(hello.From.Service)
	if !stop() || err != nil || from == nil || from == r.peers.Self {
		return // only wardens can connect, and that one logs its failure
	}
	_ = socket.SetReadDeadline(time.Time{})
	full := r.peers.visits.enter(from)
	defer r.peers.visits.leave(from)
	d := v.admit(from, hello, full)
	defer v.hold.Release()
	if !d.Allowed {
		v.silent = true // its rules have answered, and not the sandbox
		_ = v.answer(d.Rule, d.Reason)
		return
	}
	if marked {
		err = v.Take()
	}
	if err == nil {
		err = v.carry()
	}
	v.leave(err)
}

func (t *visitTable) enter(from *policy.Peer) (full bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.counts == nil {
		t.counts, t.datagrams = map[*policy.Peer]int{}, map[Flow]*visit{}
	}
	t.counts[from]++
	return t.counts[from] > MaxPeerFlows
}

func (t *visitTable) leave(from *policy.Peer) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.counts[from]--
}

// admit judges the flow and logs that. A response to that event counts too.
func (v *visit) admit(from *policy.Peer, hello peer.Greeting, full bool) (d policy.Decision) {
	lineage := v.peers.Server(hello.Protocol, hello.Port)
	v.from, v.process, v.silent = &hello.From, record.Subject(lineage), hello.Protocol == policy.ProtocolICMP
	v.source = netip.AddrPortFrom(from.Addr, hello.SrcPort)
	v.target = policy.Target{Host: from.Service, Port: hello.Port, Transport: hello.Protocol, Caller: caller(lineage), Peer: from}
	v.details = event.Net{
		Conn: v.lastConn.Add(1), Protocol: hello.Protocol, Addr: v.guestAddr().String(), Port: hello.Port, Peer: v.source.String(), Member: v.from,
	}
	if full {
		d = policy.Decision{Rule: record.RuleLimit, Reason: fmt.Sprintf("%s has %d flows to the sandbox", from.Service, MaxPeerFlows)}
	} else if d, v.hold = v.rules.Hold(func(n *policy.Network) policy.Decision { return n.DecideVisit(v.target) }, v.revoke); d.Allowed {
		d.Rule, d.Reason = record.RulePeer, "the policy of "+from.Service+" allows it"
	}
	e := v.record(d)
	if v.cause = e.Seq; !d.Allowed {
		return d
	}
	if refusal, ok := errors.AsType[*upstream.Error](v.check(0)); ok {
		return policy.Decision{Rule: refusal.Rule, Reason: refusal.Reason}
	}
	return d
}

func (v *visit) record(d policy.Decision) *event.Event {
	details := v.details
	e := &event.Event{Kind: event.NetAccept, Verdict: verdictOf(d), Rule: d.Rule, Reason: d.Reason, Process: v.process, Net: &details}
	v.recorder.Record(e) // if it fails, so does the gate
	return e
}

func (v *visit) revoke(d policy.Decision) {
	if v.denial.CompareAndSwap(nil, &d) {
		v.cancel(errors.New(d.Reason))
	}
}

// check stands between each read from the sandbox and the write to the peer.
func (v *visit) check(int) error {
	if err := v.upstream.Pass(); err != nil {
		return err
	}
	if d := v.hold.Check(); !d.Allowed {
		v.revoke(d)
		return &upstream.Error{Rule: d.Rule, Reason: d.Reason, Denied: true}
	}
	return nil
}

func (v *visit) answer(rule, failure string) error {
	process := v.process
	if failure != "" {
		process = nil // it may have listened there once
	}
	return v.conn.Greet(peer.Greeting{Group: v.peers.ID, From: v.peers.end(v.details.Conn, process), Rule: rule, Failure: failure})
}

// leave logs the end of a flow that was let in.
func (v *visit) leave(err error) {
	if d := v.denial.Load(); d != nil {
		v.record(*d)
	}
	var reason string
	switch {
	case err == nil:
	case v.router.ctx.Err() != nil:
		reason = reasonEnded
	case v.ctx.Err() != nil:
		reason = context.Cause(v.ctx).Error()
	default:
		reason = err.Error()
	}
	v.recordClose(v.details, reason, v.process)
}

func (v *visit) carry() error {
	switch v.target.Transport {
	case policy.ProtocolTCP:
		return v.carryStream()
	case policy.ProtocolUDP, policy.ProtocolICMP:
		return v.carryDatagrams()
	}
	return fmt.Errorf("%.16q is no transport", v.target.Transport)
}

func (v *visit) carryStream() (err error) {
	sent := v.awaitSending()
	defer sent()
	failed := v.wire.Connect(v.source.Addr(), v.target.Port, func(guest *wire.Conn) {
		if from, ok := guest.LocalAddr().(*net.TCPAddr); ok {
			defer v.label(Flow{Protocol: "tcp", SrcPort: v.target.Port, Dst: netip.AddrPortFrom(v.source.Addr(), uint16(from.Port))}, v.details, v.process).Close()
		}
		if err = v.check(0); err == nil {
			err = v.answer("", "")
		}
		if err != nil {
			guest.Reset()
			return
		}
		err = v.relay.Carry(v.ctx, relay.Stream{Guest: guest, Server: &checkedConn{v.conn, v.check}, Sent: sent})
		v.details.Sent, v.details.Received = guest.Counts()
	})
	if errors.Is(failed, wire.ErrRefused) {
		failed, v.process = errNoListener, nil
	}
	if failed != nil && v.check(0) == nil {
		_ = v.answer("", failed.Error()) // the peer may have left
	}
	return errors.Join(failed, err)
}
