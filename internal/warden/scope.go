package warden

import (
	"net/netip"
	"slices"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// noteScope says in e whether it is aimed at a target. It goes by where a socket leads, never by a program's arguments.
func (w *warden) noteScope(e *event.Event) {
	if w.scopes == nil && len(w.Policy.Scope) == 0 {
		return
	}
	switch p := w.rules.Load().Policy; {
	case e.HTTP != nil:
		e.InScope = p.InScope(e.HTTP.Host, e.HTTP.Port)
	case e.DNS != nil && e.DNS.Member != "":
		e.InScope = w.scopes.Joins(w.Member.Service, e.DNS.Member)
	case e.DNS != nil:
		e.InScope = p.NameInScope(e.DNS.Name)
	case e.Net != nil:
		e.InScope = w.flowInScope(p, e.Net)
		if m := e.Net.Member; m != nil && m.Sandbox != "" && e.Kind == event.NetConnect && !e.InScope {
			w.scopes.Stray(m.Service, e.Net.Port)
		}
	case e.Kind != event.ProcessExec:
	case e.Process.StdioSocket:
		remotes := e.Process.StdioRemotes
		e.Enclosed = w.enclosed(p)
		e.InScope = len(remotes) > 0 && !slices.ContainsFunc(remotes, func(remote string) bool { return !w.remoteInScope(p, remote) })
	default:
		e.Enclosed = w.enclosed(p)
		e.InScope = e.Enclosed
	}
}

func (w *warden) flowInScope(p *policy.Policy, n *event.Net) bool {
	addr, _ := netip.ParseAddr(n.Addr) // or else it is a path
	switch {
	case n.Member != nil && n.Peer != "":
		return w.scopes.Covers(n.Member.Service, w.Member.Service, n.Port)
	case n.Member != nil:
		return w.scopes.Covers(w.Member.Service, n.Member.Service, n.Port)
	case n.Conn == 0:
		return (addr.IsLoopback() || w.members.At(addr) != nil) && w.enclosed(p)
	case w.members.Has(addr):
		return w.scopes.Covers(w.Member.Service, policy.AnyPeer, n.Port)
	}
	return n.Peer == "" && p.InScope(n.Host, n.Port)
}

// remoteInScope is about the other end of one of the sandbox's sockets.
func (w *warden) remoteInScope(p *policy.Policy, text string) bool {
	remote, err := netip.ParseAddrPort(text)
	switch member := w.members.At(remote.Addr()); {
	case err != nil: // it leads nowhere, as when a scan has hung up before the server's program starts
		return text == "" && w.enclosed(p)
	case remote.Addr().IsLoopback() || member != nil && member == w.members.Self: // anything may relay it from there
		return w.enclosed(p)
	case member != nil:
		return w.scopes.Joins(w.Member.Service, member.Service) && !w.scopes.Strayed(member.Service, remote.Port())
	}
	host, ok := w.gateway.HostOf(remote.Addr())
	return ok && p.InScope(host, remote.Port())
}

// enclosed reports whether the sandbox is a target that can reach nothing outside the scope, so that whatever it starts stays within.
func (w *warden) enclosed(p *policy.Policy) bool {
	return w.scopes != nil && len(w.Publish) == 0 && p.Network.OnlyPeers() &&
		w.scopes.Encloses(w.members.All, func(member *policy.Peer) bool { return p.Network.DecidePeerName(member).Allowed })
}
