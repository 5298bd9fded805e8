package learn

import (
	"net/netip"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

// The kinds of thing that a policy names.
const (
	kindHost    = "host"
	kindProgram = "program"
	kindModel   = "model"
	kindTool    = "MCP tool"
)

// subject is what a finding leaves out as a whole.
type subject struct{ kind, name string }

// action is one thing that the run did, or tried. With only a host it is a look-up or a connection.
type action struct {
	subject
	port                  uint16
	protocol              string // as a rule names it
	method, path, upgrade string
	asks                  bool // a person was asked about it
}

// offLimits reports whether a is of a sort that learn mode denies, and so one that no denial teaches.
func (a action) offLimits() bool {
	addr, err := netip.ParseAddr(a.name)
	return a.kind == kindHost && (err == nil && !policy.IsPublic(addr) || a.protocol == policy.ProtocolUDP && (a.port == 80 || a.port == 443))
}

func (a action) request(caller policy.Caller) policy.Request {
	req := policy.Request{
		Target: policy.Target{Host: a.name, Port: a.port, Caller: caller},
		TLS:    a.protocol == policy.ProtocolHTTPS, Method: a.method, Path: a.path,
	}
	if a.protocol == policy.ProtocolUDP || a.protocol == policy.ProtocolICMP {
		req.Transport = a.protocol
	}
	if a.upgrade != "" {
		req.Upgrade = strings.Split(a.upgrade, ", ")
	}
	return req
}

func (a action) decide(n *policy.Network, req policy.Request) policy.Decision {
	switch a.protocol {
	case "":
		return n.DecideName(a.name)
	case policy.ProtocolHTTP, policy.ProtocolHTTPS:
		return n.DecideRequest(req)
	case policy.ProtocolTCP, policy.ProtocolUDP, policy.ProtocolICMP:
		return n.DecideStream(req.Target, "")
	}
	return n.DecideStream(req.Target, a.protocol)
}
