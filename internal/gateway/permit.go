package gateway

import (
	"context"
	"errors"
	"net"
	"sync"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/live"
	"github.com/zariba-sandbox/zariba/internal/gateway/proxy"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/gateway/sniff"
	"github.com/zariba-sandbox/zariba/internal/gateway/upstream"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// permit is the permission of a flow that is not inspected, and its way out.
// It lasts until the flow ends or the rules no longer allow it.
type permit struct {
	router  *router
	target  policy.Target
	srcPort uint16
	process *event.Process
	checked sniff.Protocol // what the flow's bytes are held to; Unknown if they may be anything
	ctx     context.Context
	cancel  context.CancelCauseFunc
	hold    *live.Hold
	asked   bool // its verdict was to ask a person

	mu      sync.Mutex
	details event.Net
	server  net.Conn
	denied  bool
	bucket  string // the rate that the flow last counted against
}

// permit judges f, which is to pass uninspected. It logs nothing, and returns nil with a denial.
func (r *router) permit(f *proxy.Flow, srcPort uint16, checked sniff.Protocol) (*permit, policy.Decision) {
	p := &permit{router: r, target: f.Target, srcPort: srcPort, process: f.Process, checked: checked, details: f.Net}
	p.ctx, p.cancel = context.WithCancelCause(r.ctx)
	var d policy.Decision
	d, p.hold = r.rules.Hold(p.judge, p.deny)
	if p.asked = d.Ask; d.Allowed && r.replaying {
		d = policy.Decision{Rule: record.RuleReplay, Reason: "a recording stands in for the network, and it holds only HTTP"}
	} else if d.Allowed {
		d = p.admit(d)
	}
	if !d.Allowed {
		p.release()
		return nil, d
	}
	return p, d
}

// bucketOf names the rate that d counts against, if it has one.
func bucketOf(d policy.Decision) string {
	if d.Rate.Count == 0 {
		return ""
	}
	return d.Bucket
}

// admit counts the flow against the rate of d, unless it has done so, and returns d or a denial.
func (p *permit) admit(d policy.Decision) policy.Decision {
	p.mu.Lock()
	defer p.mu.Unlock()
	if bucket := bucketOf(d); bucket != "" && bucket != p.bucket {
		if err := p.router.upstream.Admit(d); err != nil {
			return policy.Decision{Rule: err.Rule, Reason: err.Reason}
		}
		p.bucket = bucket
	}
	return d
}

func (p *permit) judge(rules *policy.Network) policy.Decision {
	d := rules.DecideStream(p.target, p.checked.Name())
	if seen := p.describe().Application; d.Allowed && p.checked == sniff.Unknown && seen != "" {
		return rules.DecideStream(p.target, seen)
	}
	return d
}

func (p *permit) describe() event.Net {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.details
}

// deny ends the flow and logs why. No byte can leave once it has returned.
func (p *permit) deny(d policy.Decision) {
	p.cancel(errors.New(d.Reason))
	p.mu.Lock()
	details, server, repeated := p.details, p.server, p.denied
	p.denied = true
	p.mu.Unlock()
	if server != nil {
		abort(server)
	}
	if !repeated {
		p.router.recordConnect(details, d, p.process)
	}
}

// explain returns the reason for net.close, and logs a denial if err is a refusal of ours.
func (p *permit) explain(err error) string {
	if refusal, ok := errors.AsType[*upstream.Error](err); ok && refusal.Denied && p.ctx.Err() == nil {
		p.deny(policy.Decision{Rule: refusal.Rule, Reason: refusal.Reason})
	}
	switch {
	case err == nil || p.router.ctx.Err() != nil:
		return ""
	case p.ctx.Err() != nil:
		return context.Cause(p.ctx).Error()
	}
	return err.Error()
}

// dial opens the way out, which release closes.
func (p *permit) dial() (net.Conn, error) {
	server, err := p.open()
	if err != nil {
		return nil, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.server = server; p.denied {
		return nil, context.Cause(p.ctx)
	}
	if p.target.Peer == nil {
		p.details.Upstream = server.RemoteAddr().String()
	}
	details := p.details
	return &checkedConn{Conn: server, check: func(n int) error { return p.recheck(&details, n) }}, nil
}

func (p *permit) open() (net.Conn, error) {
	if p.target.Peer != nil {
		return p.dialPeer()
	}
	server, err := p.router.upstream.Dial(p.ctx, p.target)
	if err != nil {
		return nil, err
	}
	return server, nil
}

// recheck stands between each read from the sandbox and the write of those n bytes. The gate
// on the socket knows only where the flow goes, not whose it is or what it carries.
func (p *permit) recheck(details *event.Net, n int) error {
	if p.target.Peer == nil {
		p.router.recorder.Sending(details, p.process, n)
	}
	if err := p.router.upstream.Pass(); err != nil {
		return err
	}
	if d := p.hold.Check(); !d.Allowed {
		p.deny(d)
		return context.Cause(p.ctx)
	}
	return nil
}

// checkedConn is a connection of the host whose writes pass check first.
type checkedConn struct {
	net.Conn
	check func(n int) error
}

func (c *checkedConn) Write(p []byte) (int, error) {
	if err := c.check(len(p)); err != nil {
		return 0, err
	}
	return c.Conn.Write(p)
}

func (c *checkedConn) CloseWrite() error {
	if err := c.check(0); err != nil {
		return err
	}
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return errors.ErrUnsupported
}

func (c *checkedConn) SetLinger(seconds int) error {
	if tcp, ok := c.Conn.(interface{ SetLinger(int) error }); ok {
		return tcp.SetLinger(seconds)
	}
	return nil
}

// name notes what the flow's bytes have turned out to be, and judges it again.
func (p *permit) name(protocol sniff.Protocol) error {
	p.mu.Lock()
	news := protocol != sniff.Unknown && p.details.Application != protocol.Name()
	if news {
		p.details.Application = protocol.Name()
	}
	p.mu.Unlock()
	if !news {
		return nil
	}
	if d := p.admit(p.judge(p.router.rules.Current())); !d.Allowed || d.Ask && !p.asked {
		p.deny(policy.Decision{Rule: d.Rule, Reason: d.Reason})
	} else {
		p.announce(d, "")
	}
	return context.Cause(p.ctx)
}

// announce logs what an allowed flow is, and where it goes. The flow has had its verdict.
func (p *permit) announce(d policy.Decision, remark string) {
	details := p.describe()
	reason := "carried without inspection" + remark
	if d.Rule == policy.LearnRule {
		reason = d.Reason + "; " + reason
	}
	p.router.recorder.Record(&event.Event{Kind: event.NetConnect, Rule: d.Rule, Reason: reason, Process: p.process, Net: &details})
}

func (p *permit) release() {
	p.hold.Release()
	p.cancel(nil)
	p.mu.Lock()
	server := p.server
	p.mu.Unlock()
	if server != nil {
		_ = server.Close() // it may be closed already
	}
}
