package gateway

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/zariba-sandbox/zariba/internal/gateway/dns"
	"github.com/zariba-sandbox/zariba/internal/gateway/proxy"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/gateway/relay"
	"github.com/zariba-sandbox/zariba/internal/gateway/sniff"
	"github.com/zariba-sandbox/zariba/internal/gateway/wire"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// How long a client has for its first bytes.
const (
	tcpPause     = 250 * time.Millisecond // then a tcp rule lets the server speak first
	sshPause     = time.Second            // then an ssh rule does
	deniedWait   = 2 * time.Second        // on a flow that can only be refused
	prefixWait   = 5 * time.Second        // from the first byte to the one that tells the protocol
	openWait     = 30 * time.Second
	preconnected = 5 * time.Minute // on a web port, where clients connect ahead of need
)

// webPorts are where a denied flow is accepted so that it can be told why, with a 403.
// On any other port the client would more likely take the handshake for success.
var webPorts = []uint16{80, 443, 8000, 8080, 8443}

// stream is a TCP flow from the sandbox.
type stream struct {
	*proxy.Flow
	router   *router
	request  *wire.Request
	conn     *wire.Conn // once accepted
	offered  []string   // the protocols that allow rules name for it
	learns   bool       // learn mode may carry it as a protocol that is not offered
	approved bool       // by a person, if it is allowed
	sent     func()     // tells Drain not to wait for it
}

// Stream implements wire.Handler.
func (r *router) Stream(req *wire.Request) {
	if r.serveLocal(req) {
		return
	}
	f, reachable := r.describe(req.Flow, r.owner(req.Flow))
	s, rules := &stream{Flow: f, router: r, request: req, sent: func() {}}, r.rules.Current()
	// Within a group every port is the member's own, so that a scan finds what is there and nothing else.
	outside := !r.peers.Has(req.Dst.Addr())
	isDNS, onWeb := outside && f.Net.Port == dns.Port, outside && slices.Contains(webPorts, f.Net.Port)
	if isDNS {
		f.Net.Host = "" // no host is reached
		f.Verdict = policy.Decision{Allowed: true, Rule: record.RuleDNS, Reason: "the gateway answers DNS by itself"}
	} else if reachable {
		if f.Verdict = rules.DecideConnect(f.Target); f.Verdict.Allowed {
			if s.offered = rules.Protocols(f.Target); len(s.offered) == 0 {
				f.Verdict = rules.DecideCaller(f.Target)
			}
		}
	}
	if f.Verdict.Allowed && !isDNS {
		s.review(rules)
	}
	f.Capture = r.label(req.Flow, f.Net, f.Process)
	defer f.Capture.Close()
	if !f.Verdict.Allowed && !onWeb {
		f.Verdict.Reason += s.guess()
		r.recordConnect(f.Net, f.Verdict, f.Process)
		return
	}
	if !r.recordConnect(f.Net, f.Verdict, f.Process) {
		return
	}

	s.learns = f.Verdict.Allowed && rules.Learns(f.Target)
	if s.learns && !onWeb || slices.ContainsFunc(s.offered, func(p string) bool { return p != policy.ProtocolHTTP && p != policy.ProtocolHTTPS }) {
		s.sent = r.awaitSending()
		defer s.sent()
	}
	var note string
	if s.Final {
		s.offered = nil // all that is left is to tell a web client why
	}
	if s.anyBytesPass(rules) {
		note = s.carry(sniff.Unknown, relay.Stream{}, "")
	} else if err := s.accept(); err != nil {
		note = err.Error()
	} else if isDNS {
		f.Capture.Readable()
		r.dns.ServeStream(s.conn, f.Process)
	} else {
		note = s.serve(onWeb)
	}
	if s.conn != nil {
		f.Net.Sent, f.Net.Received = s.conn.Counts()
	}
	r.recordClose(f.Net, note, f.Process)
}

func (s *stream) accept() (err error) {
	if s.conn == nil {
		s.conn, err = s.request.Accept()
	}
	return err
}

func (s *stream) offers(protocol string) bool { return slices.Contains(s.offered, protocol) }

// learnsBytes reports whether learn mode lets the flow pass uninspected as protocol.
func (s *stream) learnsBytes(protocol sniff.Protocol) bool {
	return s.learns && s.router.rules.Current().DecideStream(s.Target, protocol.Name()).Allowed
}

func (s *stream) inspects() bool {
	return s.offers(policy.ProtocolHTTP) || s.offers(policy.ProtocolHTTPS)
}

// anyBytesPass reports whether the flow is carried as it is, and at the same rate, whatever it holds.
func (s *stream) anyBytesPass(rules *policy.Network) bool {
	if !s.offers(policy.ProtocolTCP) || s.inspects() {
		return false
	} else if s.Target.Peer != nil { // a protocol that is denied is still found out, once it shows
		return true
	}
	blind := rules.DecideStream(s.Target, sniff.Unknown.Name())
	return blind.Allowed && !slices.ContainsFunc([]sniff.Protocol{sniff.HTTP, sniff.TLS, sniff.SSH, sniff.Postgres}, func(p sniff.Protocol) bool {
		d := rules.DecideStream(s.Target, p.Name())
		return !d.Allowed || d.Ask != blind.Ask || bucketOf(d) != bucketOf(blind)
	})
}

// guess names a flow that shows no bytes, and returns the words that say how.
func (s *stream) guess() string {
	protocol, ground := sniff.Usual(s.Net.Port), "port"
	if s.Process != nil && sniff.SpokenBy(s.Process.Name) != sniff.Unknown {
		protocol, ground = sniff.SpokenBy(s.Process.Name), "program"
	}
	if s.Net.Application = protocol.Name(); protocol == sniff.Unknown {
		return ""
	}
	return fmt.Sprintf("; going by the %s, this is %s", ground, protocol)
}

// peek waits until the client's bytes are enough. It returns those that there are.
func (s *stream) peek(wait time.Duration, enough func([]byte) bool) (seen []byte, timedOut bool) {
	_ = s.conn.SetReadDeadline(time.Now().Add(wait)) // never fails
	seen, err := s.conn.Peek(sniff.MaxOpening, enough)
	_ = s.conn.SetReadDeadline(time.Time{})
	failure, ok := errors.AsType[net.Error](err)
	return seen, ok && failure.Timeout()
}

func classified(prefix []byte) bool {
	_, sure := sniff.Classify(prefix)
	return sure
}

// serve sends an accepted flow where its first bytes belong, and returns the reason for net.close.
func (s *stream) serve(onWeb bool) string {
	wait, usual := openWait, sniff.Usual(s.Net.Port)
	switch {
	case s.offers(policy.ProtocolTCP):
		wait = tcpPause
	case s.offers(policy.ProtocolSSH), !onWeb && s.learnsBytes(sniff.Unknown):
		wait = sshPause
	case !s.Verdict.Allowed || usual != sniff.Unknown:
		wait = deniedWait
	case onWeb:
		wait = preconnected
	}
	seen, timedOut := s.peek(wait, func([]byte) bool { return true })
	if len(seen) > 0 && !classified(seen) {
		if wait != tcpPause {
			wait = prefixWait
		}
		seen, timedOut = s.peek(wait, classified)
	}
	protocol, _ := sniff.Classify(seen)
	s.Net.Application = protocol.Name()
	switch {
	case protocol == sniff.HTTP && (s.offers(policy.ProtocolHTTP) || !s.offers(policy.ProtocolTCP)):
		return s.inspect(protocol)
	case protocol == sniff.TLS:
		return s.serveTLS()
	case s.offers(policy.ProtocolTCP):
		return s.carry(sniff.Unknown, relay.Stream{}, "")
	case protocol == sniff.Unknown && (len(seen) > 0 || timedOut && !onWeb && !s.offers(policy.ProtocolSSH)) && s.learnsBytes(protocol):
		return s.carry(sniff.Unknown, relay.Stream{}, "")
	case len(seen) == 0:
		return s.serveSilent(timedOut, wait)
	case s.offers(protocol.Name()), (protocol == sniff.SSH || protocol == sniff.Postgres) && s.learnsBytes(protocol):
		return s.serveChecked(protocol)
	}
	return s.refuse(s.mismatch(protocol))
}

func (s *stream) serveSilent(timedOut bool, wait time.Duration) string {
	if !timedOut {
		return "" // a client that merely hangs up was refused nothing
	}
	if s.offers(policy.ProtocolSSH) {
		s.Net.Application = sniff.SSH.Name()
		return s.carry(sniff.SSH, relay.Stream{ServerFirst: true}, "")
	}
	note := fmt.Sprintf("the sandbox sent nothing within %v", wait)
	if guess := s.guess(); s.Verdict.Allowed && (guess != "" || !s.inspects()) {
		s.refuse(policy.Decision{Rule: record.RuleProtocol, Reason: note + ", and it takes a tcp rule for the server to speak first" + guess})
	}
	return note
}

// inspect hands HTTP or TLS to the proxy, if only so that it can say why the flow is refused.
func (s *stream) inspect(protocol sniff.Protocol) string {
	if len(s.offered) > 0 && !s.inspects() {
		s.Verdict = s.mismatch(protocol)
		s.router.recordConnect(s.Net, s.Verdict, s.Process)
	}
	s.sent()
	return s.router.proxy.Serve(s.conn, *s.Flow)
}

func (s *stream) serveTLS() string {
	blind := s.offers(policy.ProtocolTCP)
	switch {
	case blind && (s.offers(policy.ProtocolTLS) || !s.offers(policy.ProtocolHTTPS)):
		return s.carry(sniff.Unknown, relay.Stream{}, "")
	case !s.offers(policy.ProtocolTLS):
		return s.inspect(sniff.TLS)
	}
	var hello sniff.Hello
	err := s.await(func(data []byte) (err error) {
		hello, err = sniff.ClientHello(data)
		return err
	})
	if err != nil {
		return s.refuse(policy.Decision{Rule: record.RuleProtocol, Reason: err.Error()})
	}
	if err := s.agree(hello, true); err != nil {
		return s.refuse(policy.Decision{Rule: record.RuleHost, Reason: err.Error()})
	}
	var remark string
	if hello.ECH {
		remark = "; the hello has an encrypted part, which may be a decoy or name another server"
	}
	return s.carry(sniff.TLS, relay.Stream{Hello: func(h sniff.Hello) error { return s.agree(h, true) }}, remark)
}

// agree checks that a hello asks for the host that the flow goes to. A flow to an address needs no name.
func (s *stream) agree(hello sniff.Hello, required bool) error {
	if hello.ServerName == "" {
		if required && s.Net.Host != s.Net.Addr {
			return fmt.Errorf("the connection is to %s, but TLS names no server", s.Net.Host)
		}
	} else if name, err := policy.NormalizeHost(hello.ServerName); err != nil || name != s.Net.Host {
		return fmt.Errorf("the connection is to %s, but TLS asks for %.255q", s.Net.Host, hello.ServerName)
	}
	return nil
}

// await peeks until parse has a whole message, and returns what it makes of that.
func (s *stream) await(parse func([]byte) error) error {
	err := sniff.ErrShort
	s.peek(openWait, func(data []byte) bool {
		err = parse(data)
		return !errors.Is(err, sniff.ErrShort)
	})
	if errors.Is(err, sniff.ErrShort) {
		return fmt.Errorf("the first message of %s is incomplete, or longer than %d bytes", s.Net.Application, sniff.MaxOpening)
	}
	return err
}

// serveChecked carries SSH or PostgreSQL, once the whole first message is in order.
func (s *stream) serveChecked(protocol sniff.Protocol) string {
	err := s.await(func(data []byte) (err error) {
		if protocol == sniff.SSH {
			_, err = sniff.SSHClient(data)
		} else {
			_, _, err = sniff.PostgresStartup(data)
		}
		return err
	})
	if err != nil {
		return s.refuse(policy.Decision{Rule: record.RuleProtocol, Reason: err.Error()})
	}
	// Many PostgreSQL clients send no name, and by then the server has shown what it is.
	return s.carry(protocol, relay.Stream{Hello: func(h sniff.Hello) error { return s.agree(h, false) }}, "")
}

// mismatch returns the denial of a flow whose bytes no allow rule names.
func (s *stream) mismatch(protocol sniff.Protocol) policy.Decision {
	d, what := s.Verdict, string(protocol)
	if protocol == sniff.Unknown {
		what = "an unknown protocol"
	}
	if d.Allowed {
		d = s.router.rules.Current().DecideStream(s.Target, protocol.Name())
	}
	if d.Allowed || len(s.offered) > 0 && d.Rule == policy.DefaultRule {
		return policy.Decision{Rule: record.RuleProtocol, Reason: "the policy allows only " + strings.Join(s.offered, " and ") + " here, and this is " + what}
	}
	d.Reason += "; this is " + what
	return d
}

func (s *stream) refuse(d policy.Decision) (note string) {
	s.router.recordConnect(s.Net, d, s.Process)
	if s.conn != nil {
		s.conn.Reset()
	}
	return ""
}

// carry relays the flow without inspection, held to a protocol unless that is Unknown. A flow that
// is not yet accepted is dialled first, so that the client learns of a closed port as it would outside.
func (s *stream) carry(checked sniff.Protocol, raw relay.Stream, remark string) (note string) {
	p, d := s.router.permit(s.Flow, s.request.SrcPort, checked)
	if p == nil {
		return s.refuse(d)
	}
	defer func() {
		p.release()
		s.Net = p.describe()
	}()
	if d.Ask && !s.approved {
		if d = s.router.review(p.ctx, s.Net, d, s.Process); !d.Allowed {
			return s.refuse(d)
		}
	}
	server, err := p.dial()
	if err == nil {
		err = s.accept()
	}
	if err != nil {
		if note = p.explain(err); s.conn != nil {
			s.conn.Reset()
		}
		return note
	}
	if s.Net.Application != "" || d.Rule == policy.LearnRule {
		p.announce(d, remark)
	}
	raw.Guest, raw.Server, raw.Sent = s.conn, server, s.sent
	if checked == sniff.Unknown {
		raw.Named = p.name
		raw.Greeted = func(greeting []byte) {
			if p.describe().Application == "" {
				_ = p.name(sniff.Greeting(greeting, s.Net.Port)) // a denial ends the flow by itself
			}
		}
	} else {
		raw.Check = checked
	}
	err = s.router.relay.Carry(p.ctx, raw)
	if mismatch, ok := errors.AsType[*relay.Mismatch](err); ok {
		p.deny(policy.Decision{Rule: record.RuleProtocol, Reason: fmt.Sprintf("the flow does not go on as %s: %s", checked, mismatch.Reason)})
	}
	if err != nil && s.router.ctx.Err() != nil {
		return reasonEnded
	}
	return p.explain(err)
}
