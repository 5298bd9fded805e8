// Package dns answers a sandbox's DNS queries by itself. It never forwards one.
package dns

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"time"

	"github.com/miekg/dns"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/live"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/peer"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// Port is where queries are answered, on every address.
const Port = 53

const (
	ttl         = 60   // seconds
	maxQuery    = 4096 // bytes
	ednsSize    = 1232
	idleTimeout = 10 * time.Second // on TCP
)

// Server is the resolver of one sandbox.
type Server struct {
	Rules    *live.Rules
	Names    *Names
	Members  *peer.Directory // nil outside a group
	Recorder *record.Recorder
}

// Answer records one query and returns the reply, or nil if the bytes are not a query.
func (s *Server) Answer(packet []byte, process *event.Process) []byte {
	e := &event.Event{Kind: event.DNSQuery, Verdict: event.Deny, Rule: record.RuleDNS, Process: process, DNS: new(event.DNS)}
	var query dns.Msg
	if len(packet) > maxQuery || query.Unpack(packet) != nil || query.Response {
		e.Reason = "the bytes sent to the DNS port are not a query"
		s.Recorder.Record(e)
		return nil
	}
	reply := new(dns.Msg).SetReply(&query)
	reply.RecursionAvailable, reply.Compress = true, true
	reply.Rcode, reply.Answer = s.judge(&query, e)
	if !s.Recorder.Record(e) {
		reply.Rcode, reply.Answer = dns.RcodeServerFailure, nil
	}
	if query.IsEdns0() != nil {
		reply.SetEdns0(ednsSize, false)
	}
	out, err := reply.Pack()
	if err != nil {
		return nil
	}
	return out
}

// judge fills in e, which starts out as a denial. No refusal carries an SOA record,
// so none may be cached (RFC 2308, section 5) and a new rule takes effect at once.
func (s *Server) judge(query *dns.Msg, e *event.Event) (rcode int, answer []dns.RR) {
	if len(query.Question) == 0 {
		e.Reason = "the query has no question"
		return dns.RcodeFormatError, nil
	}
	q := query.Question[0]
	e.DNS.Name, e.DNS.Type = strings.TrimSuffix(q.Name, "."), dns.Type(q.Qtype).String()
	if query.Opcode != dns.OpcodeQuery || len(query.Question) > 1 || q.Qclass != dns.ClassINET {
		e.Reason = "only plain queries with one question in class IN are answered"
		return dns.RcodeRefused, nil
	}
	name, err := policy.NormalizeHost(q.Name)
	if err != nil {
		e.Reason = err.Error()
		return dns.RcodeNameError, nil
	}
	if _, err := netip.ParseAddr(name); err == nil {
		e.Reason = "an address is not a name"
		return dns.RcodeNameError, nil
	}
	if bound, ok := s.Names.Lookup(reversed(name)); ok && q.Qtype == dns.TypePTR {
		e.Verdict, e.Reason, e.DNS.Answer = event.Allow, "the sandbox got this address for this name", bound
		return dns.RcodeSuccess, []dns.RR{&dns.PTR{Hdr: answerTo(q), Ptr: dns.Fqdn(bound)}}
	}
	if member := cmp.Or(s.Members.Named(name), s.Members.At(reversed(name))); member != nil {
		e.DNS.Name = name
		return s.judgeMember(q, member, e)
	}
	d := s.Rules.Current().DecideName(name)
	e.DNS.Name, e.Rule, e.Reason = name, d.Rule, d.Reason
	if !d.Allowed {
		return dns.RcodeNameError, nil
	}
	if q.Qtype == dns.TypeA || q.Qtype == dns.TypeAAAA {
		addr, ok := s.Names.Bind(name)
		if !ok {
			e.Rule, e.Reason = record.RuleLimit, fmt.Sprintf("the sandbox has looked up %d names", MaxNames)
			return dns.RcodeServerFailure, nil
		}
		answer = []dns.RR{&dns.A{Hdr: answerTo(q), A: addr.AsSlice()}}
		if q.Qtype == dns.TypeAAAA {
			addr = twin(addr)
			answer[0] = &dns.AAAA{Hdr: answerTo(q), AAAA: addr.AsSlice()}
		}
		e.DNS.Answer = addr.String()
	}
	e.Verdict = event.Allow
	return dns.RcodeSuccess, answer
}

// judgeMember answers for the name or the address of a member, which has no IPv6.
func (s *Server) judgeMember(q dns.Question, member *policy.Peer, e *event.Event) (rcode int, answer []dns.RR) {
	d := policy.Decision{Allowed: true, Rule: record.RuleDNS, Reason: "that is the sandbox itself"}
	if member != s.Members.Self {
		d = s.Rules.Current().DecidePeerName(member)
	}
	if e.DNS.Member, e.Rule, e.Reason = member.Service, d.Rule, d.Reason; !d.Allowed {
		return dns.RcodeNameError, nil
	}
	switch backwards := reversed(e.DNS.Name).IsValid(); {
	case q.Qtype == dns.TypeA && !backwards:
		e.DNS.Answer, answer = member.Addr.String(), []dns.RR{&dns.A{Hdr: answerTo(q), A: member.Addr.AsSlice()}}
	case q.Qtype == dns.TypePTR && backwards:
		e.DNS.Answer, answer = member.Service, []dns.RR{&dns.PTR{Hdr: answerTo(q), Ptr: dns.Fqdn(member.Service)}}
	}
	e.Verdict = event.Allow
	return dns.RcodeSuccess, answer
}

func answerTo(q dns.Question) dns.RR_Header {
	return dns.RR_Header{Name: q.Name, Rrtype: q.Qtype, Class: dns.ClassINET, Ttl: ttl}
}

// ServeStream answers queries over TCP until the client stops, or sends something else.
func (s *Server) ServeStream(conn net.Conn, process *event.Process) {
	for conn.SetDeadline(time.Now().Add(idleTimeout)) == nil {
		var size uint16
		if binary.Read(conn, binary.BigEndian, &size) != nil {
			return
		}
		var packet []byte
		if size <= maxQuery {
			packet = make([]byte, size)
			n, _ := io.ReadFull(conn, packet) // Answer records a short one as malformed
			packet = packet[:n]
		}
		reply := s.Answer(packet, process)
		if reply == nil {
			return
		}
		if _, err := conn.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(reply))), reply...)); err != nil {
			return
		}
	}
}
