package gateway

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/dns"
	"github.com/zariba-sandbox/zariba/internal/gateway/live"
	"github.com/zariba-sandbox/zariba/internal/gateway/proxy"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/gateway/wire"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// webPorts are where a denied flow is accepted so that it can be told why, with a 403.
// On any other port the client would more likely take the handshake for success.
var webPorts = []uint16{80, 443, 8000, 8080, 8443}

// router gives each flow on the wire its verdict, and hands it to whoever serves it.
type router struct {
	rules    *live.Rules
	owner    func(Flow) []*event.Process
	recorder *record.Recorder
	dns      *dns.Server
	proxy    *proxy.Proxy
	lastConn atomic.Uint64

	mu                sync.Mutex
	dropped, reported uint64 // packets
	lastDrop          string // why
}

// describe returns what events say of a flow. Its host is the name that the address
// is bound to, or else the address itself.
func (r *router) describe(flow Flow) event.Net {
	addr := flow.Dst.Addr()
	details := event.Net{Conn: r.lastConn.Add(1), Protocol: flow.Protocol, Host: addr.String(), Addr: addr.String(), Port: flow.Dst.Port()}
	if name, ok := r.dns.Names.Lookup(addr); ok {
		details.Host = name
	}
	return details
}

func (r *router) recordConnect(details event.Net, d policy.Decision, process *event.Process) bool {
	verdict := event.Deny
	if d.Allowed {
		verdict = event.Allow
	}
	return r.recorder.Record(&event.Event{Kind: event.NetConnect, Verdict: verdict, Rule: d.Rule, Reason: d.Reason, Process: process, Net: &details})
}

// Stream implements wire.Handler.
func (r *router) Stream(req *wire.Request) {
	lineage := r.owner(req.Flow)
	flow := proxy.Flow{Net: r.describe(req.Flow), Process: record.Subject(lineage)}
	flow.Target = policy.Target{Host: flow.Net.Host, Port: flow.Net.Port, Caller: caller(lineage)}
	addr, isDNS := req.Dst.Addr(), req.Dst.Port() == dns.Port
	switch {
	case isDNS:
		flow.Net.Host = "" // no host is reached
		flow.Verdict = policy.Decision{Allowed: true, Rule: record.RuleDNS, Reason: "the gateway answers DNS by itself"}
	case addr == wire.GatewayAddr:
		flow.Verdict = policy.Decision{Rule: record.RuleAddress, Reason: "the gateway's own address serves only DNS"}
	case wire.Synthetic.Contains(addr) && flow.Net.Host == flow.Net.Addr:
		flow.Verdict = policy.Decision{Rule: record.RuleAddress, Reason: flow.Net.Addr + " stands for no name that the sandbox has looked up"}
	default:
		flow.Verdict = r.rules.Current().DecideConnect(flow.Target)
	}
	if !r.recordConnect(flow.Net, flow.Verdict, flow.Process) || !flow.Verdict.Allowed && !slices.Contains(webPorts, req.Dst.Port()) {
		return
	}

	details := flow.Net
	closing := &event.Event{Kind: event.NetClose, Process: flow.Process, Net: &details}
	defer r.recorder.Record(closing)
	conn, err := req.Accept()
	if err != nil {
		closing.Reason = err.Error()
		return
	}
	if isDNS {
		r.dns.ServeStream(conn, flow.Process)
	} else {
		closing.Reason = r.proxy.Serve(conn, flow)
	}
	details.Sent, details.Received = conn.Counts()
}

func caller(lineage []*event.Process) policy.Caller {
	programs := make(policy.Caller, len(lineage))
	for i, process := range lineage {
		if process != nil {
			programs[i] = policy.Program{Exe: process.Exe, Name: process.Name}
		}
	}
	return programs
}

// Datagram implements wire.Handler.
func (r *router) Datagram(d *wire.Datagram) {
	process := record.Subject(r.owner(d.Flow))
	if d.Protocol == "udp" && d.Dst.Port() == dns.Port {
		if reply := r.dns.Answer(d.Payload, process); reply != nil {
			d.Reply(reply)
			return
		}
	} else {
		reason := "only HTTP and HTTPS are carried, and this is " + strings.ToUpper(d.Protocol)
		r.recordConnect(r.describe(d.Flow), policy.Decision{Rule: record.RuleProtocol, Reason: reason}, process)
	}
	d.Reject()
}

// Overflow implements wire.Handler.
func (r *router) Overflow(flow Flow, reason string) {
	r.recordConnect(r.describe(flow), policy.Decision{Rule: record.RuleLimit, Reason: reason}, record.Subject(r.owner(flow)))
}

// Dropped implements wire.Handler. A flood must not fill the log, so it records the
// 1st, 2nd, 4th, 8th… packet, each with a count of those since the last.
func (r *router) Dropped(reason string) {
	r.mu.Lock()
	r.dropped++
	r.lastDrop = reason
	due := r.dropped&(r.dropped-1) == 0
	r.mu.Unlock()
	if due {
		r.flush()
	}
}

// flush records the dropped packets that have no event yet.
func (r *router) flush() {
	r.mu.Lock()
	count, reason := r.dropped-r.reported, r.lastDrop
	r.reported = r.dropped
	r.mu.Unlock()
	if count > 0 {
		reason = fmt.Sprintf("packets dropped: %d; the last one: %s", count, reason)
		r.recordConnect(event.Net{Protocol: "ip"}, policy.Decision{Rule: record.RulePacket, Reason: reason}, nil)
	}
}
