// Package proxy reads HTTP and HTTPS from a sandbox, judges each request and relays
// the allowed ones.
package proxy

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/agent"
	"github.com/zariba-sandbox/zariba/internal/gateway/ca"
	"github.com/zariba-sandbox/zariba/internal/gateway/capture"
	"github.com/zariba-sandbox/zariba/internal/gateway/leak"
	"github.com/zariba-sandbox/zariba/internal/gateway/live"
	"github.com/zariba-sandbox/zariba/internal/gateway/proxy/http1"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/gateway/review"
	"github.com/zariba-sandbox/zariba/internal/gateway/secrets"
	"github.com/zariba-sandbox/zariba/internal/gateway/sniff"
	"github.com/zariba-sandbox/zariba/internal/gateway/tape"
	"github.com/zariba-sandbox/zariba/internal/gateway/upstream"
	"github.com/zariba-sandbox/zariba/internal/gateway/wire"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// Limits on what the sandbox can make us hold.
const (
	MaxRequests    = 1024                 // in flight, over all connections
	MaxStreams     = 256                  // on one HTTP/2 connection
	MaxHeaderBytes = http1.MaxHeaderBytes // of one request

	maxHeavyDecoders = 64        // further br and zstd bodies wait their turn
	uploadWindow     = 512 << 10 // unread request bytes on one HTTP/2 connection

	openTimeout   = 30 * time.Second // from the first byte awaited to the start of HTTP
	deniedTimeout = 2 * time.Second  // the same, for a flow that can only get a 403
	drainTimeout  = 2 * time.Second
	refusalGrace  = time.Second
)

// Config is what a Proxy needs.
type Config struct {
	Rules    *live.Rules
	CA       *ca.Authority
	Secrets  *secrets.Set
	Upstream *upstream.Client
	Recorder *record.Recorder
	Reviewer review.Reviewer
	Leaks    *leak.Scanner
	Agent    *agent.Watch
	Record   *tape.Recorder // saves each exchange, if set
	Replay   *tape.Player   // stands in for every server, if set
}

// Proxy serves the HTTP flows of one sandbox.
type Proxy struct {
	config   Config
	tickets  *tls.Config   // holds the keys that let a client resume a session
	requests atomic.Int32  // in flight
	lastID   atomic.Uint64 // of a request
	held     atomic.Int64  // see maxHeldBytes
	decoders chan struct{} // a semaphore
}

// New returns a Proxy.
func New(config Config) *Proxy {
	return &Proxy{
		config:   config,
		tickets:  new(tls.Config),
		decoders: make(chan struct{}, maxHeavyDecoders),
	}
}

// Flow is a TCP flow that has had its verdict and its net.connect event.
type Flow struct {
	Net     event.Net     // as in that event
	Target  policy.Target // with a normalised host
	Process *event.Process
	// Verdict, if it is a denial of the gateway's own, is the answer to every request on
	// the flow. The policy's is not final, since the policy may change.
	Verdict policy.Decision
	Final   bool            // a reviewer has denied the flow, which no change of policy undoes
	Capture *capture.Stream // may be nil
}

// flow is a Flow that is being served.
type flow struct {
	Flow
	proxy    *Proxy
	conn     *wire.Conn
	cork     *cork  // over conn
	address  string // host and port
	secure   bool
	tls      *tls.Conn        // over cork, if secure
	barred   *policy.Decision // a denial that no change of policy lifts
	scope    *secrets.Scope
	handlers sync.WaitGroup
	active   atomic.Int32 // requests being handled
	refused  atomic.Int64 // when the last one was refused, in Unix nanoseconds
	cutOff   *time.Timer  // set by revoke

	mu    sync.Mutex
	ended bool // no handler may start
}

// Serve handles conn until it ends, and until each of its requests has its event.
// If the flow never got as far as HTTP, it may return why.
func (p *Proxy) Serve(conn *wire.Conn, info Flow) (note string) {
	f := &flow{Flow: info, proxy: p, conn: conn, cork: &cork{Conn: conn}, scope: p.config.Secrets.For(info.Target.Host)}
	f.address = net.JoinHostPort(f.Target.Host, strconv.Itoa(int(f.Target.Port)))
	if !f.Verdict.Allowed && (f.Final || strings.HasPrefix(f.Verdict.Rule, "gateway:")) {
		f.barred = &f.Verdict
	}
	if f.Verdict.Allowed {
		d, hold := p.config.Rules.Hold(f.judge, f.revoke)
		defer func() {
			if hold.Release(); f.cutOff != nil {
				f.cutOff.Stop()
			}
		}()
		if !d.Allowed { // the policy has changed since the SYN
			f.Verdict = d
			f.recordDenial(d.Rule, takenBack(d))
		}
	}
	defer f.cork.push()
	stream, note := f.open()
	if stream == nil {
		return note
	}
	f.serveHTTP(stream)
	f.cork.push()
	// Closing on unread bytes would reset the flow, and the guest could lose our last answer.
	if conn.CloseWrite() == nil && conn.SetReadDeadline(time.Now().Add(drainTimeout)) == nil {
		_, _ = io.Copy(io.Discard, conn)
	}
	return ""
}

func (f *flow) judge(network *policy.Network) policy.Decision { return network.DecideConnect(f.Target) }

// revoke ends a flow on which no request could be allowed any more. Each request has a hold of its
// own, so this can wait until a refusal that is on its way has told the client why.
func (f *flow) revoke(d policy.Decision) {
	f.recordDenial(d.Rule, takenBack(d))
	if f.active.Load() == 0 && time.Since(time.Unix(0, f.refused.Load())) > refusalGrace {
		f.conn.Reset()
		return
	}
	f.cutOff = time.AfterFunc(refusalGrace, f.conn.Reset)
}

// closeWrite tells the client that no more will be sent.
func (f *flow) closeWrite() error {
	if f.secure {
		if err := f.tls.CloseWrite(); err != nil {
			return err
		}
	}
	f.cork.push()
	return f.conn.CloseWrite()
}

// open returns the stream of HTTP in the flow, or nil.
func (f *flow) open() (stream net.Conn, note string) {
	timeout := openTimeout
	if !f.Verdict.Allowed {
		timeout = deniedTimeout
	}
	_ = f.conn.SetDeadline(time.Now().Add(timeout)) // never fails
	protocol, stream, err := sniff.Peek(f.cork)
	if err == nil && protocol == sniff.TLS {
		f.Capture.Readable()
		secure := tls.Server(stream, f.tlsConfig())
		if err := secure.Handshake(); err != nil {
			note = "the TLS handshake with the sandbox failed: " + err.Error()
			// A client that merely hangs up was refused nothing.
			if op, ok := errors.AsType[*net.OpError](err); !errors.Is(err, io.EOF) && (!ok || op.Op != "read" && op.Op != "write") {
				f.deny(record.RuleTLS, note)
			}
			return nil, note
		}
		f.secure, f.tls = true, secure
		protocol, stream, err = sniff.Peek(secure)
	}
	if timedOut, ok := errors.AsType[net.Error](err); ok && timedOut.Timeout() {
		return nil, fmt.Sprintf("the sandbox sent no request within %v", timeout)
	} else if err != nil {
		return nil, ""
	}
	if protocol != sniff.HTTP {
		what := string(protocol)
		if protocol == sniff.Unknown {
			what = "an unknown protocol"
		}
		if f.secure {
			what += " inside TLS"
		}
		f.deny(record.RuleProtocol, "only HTTP and HTTPS are carried, and this is "+what)
		f.conn.Reset()
		return nil, ""
	}
	f.Capture.Readable()
	return stream, ""
}

func (f *flow) tlsConfig() *tls.Config {
	var keyLog io.Writer
	if f.Capture != nil {
		keyLog = f.Capture
	}
	return &tls.Config{
		KeyLogWriter: keyLog,
		// Small first records help where packets get lost, which on the wire they do not.
		DynamicRecordSizingDisabled: true,
		NextProtos:                  []string{"h2", "http/1.1", "http/1.0"},
		WrapSession:                 f.proxy.tickets.EncryptTicket,
		UnwrapSession:               f.proxy.tickets.DecryptTicket,
		// This runs for a resumed session too, which asks for no certificate.
		GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			if hello.ServerName != "" && !names(hello.ServerName, f.Target.Host, f.Target.Port) {
				f.deny(record.RuleHost, fmt.Sprintf("the connection is to %s, but TLS asks for %.255q", f.Target.Host, hello.ServerName))
			}
			return nil, nil
		},
		// A denied flow gets the certificate that it asks for, so that it can read its 403.
		GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
			name, err := policy.NormalizeHost(hello.ServerName)
			if err != nil {
				name = f.Target.Host
			}
			return f.proxy.config.CA.Leaf(name)
		},
	}
}

// deny bars the flow for good. It must come before any request is served.
func (f *flow) deny(rule, reason string) {
	if f.barred != nil {
		return
	}
	f.barred = &policy.Decision{Rule: rule, Reason: reason}
	if f.Verdict.Allowed {
		f.Verdict = *f.barred
		f.recordDenial(rule, reason)
	}
}

func (f *flow) recordDenial(rule, reason string) {
	details := f.Net
	f.proxy.config.Recorder.Record(&event.Event{
		Kind: event.NetConnect, Verdict: event.Deny, Rule: rule, Reason: reason, Process: f.Process, Net: &details,
	})
}
