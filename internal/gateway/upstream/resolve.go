package upstream

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"time"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

const resolverTimeout = 5 * time.Second // for each of network.resolvers but the last

// fixedAddr returns the address of a host that needs no look-up, or the zero Addr.
func fixedAddr(network *policy.Network, host string) netip.Addr {
	addr, pinned := network.Hosts[host]
	if !pinned {
		addr, _ = netip.ParseAddr(host) // invalid for a name
	}
	return addr
}

// addrsOf returns the addresses of a host, not yet vetted.
func (c *Client) addrsOf(ctx context.Context, network *policy.Network, host string) ([]netip.Addr, error) {
	if addr := fixedAddr(network, host); addr.IsValid() {
		return []netip.Addr{addr}, nil
	}
	if err := c.passNew(); err != nil {
		return nil, err
	}
	addrs, err := c.resolve(ctx, network.Resolvers, host)
	if err == nil && len(addrs) > 0 {
		return addrs, nil
	}
	if spent := c.budget.refusal(); spent != nil {
		return nil, spent
	}
	return nil, unresolved(host, err)
}

// resolve asks the policy's resolvers in turn, or else the host's.
func (c *Client) resolve(ctx context.Context, servers []netip.AddrPort, name string) (addrs []netip.Addr, err error) {
	if c.config.Resolve != nil {
		return c.config.Resolve(ctx, name)
	}
	name += "." // the dot rules out search domains
	if len(servers) == 0 {
		return c.lookup(ctx, name, "")
	}
	for _, server := range servers[:len(servers)-1] {
		attempt, cancel := context.WithTimeout(ctx, resolverTimeout)
		addrs, err = c.lookup(attempt, name, server.String())
		cancel()
		if dnsErr, ok := errors.AsType[*net.DNSError](err); err == nil || ok && dnsErr.IsNotFound {
			return addrs, err
		}
	}
	return c.lookup(ctx, name, servers[len(servers)-1].String())
}

// lookup asks server, or the host's resolvers if that is empty.
func (c *Client) lookup(ctx context.Context, name, server string) ([]netip.Addr, error) {
	resolver := net.Resolver{
		PreferGo: true,
		Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
			if server != "" {
				address = server
			}
			conn, err := new(net.Dialer).DialContext(ctx, network, address)
			if err != nil {
				return nil, err
			}
			// The resolver would go on waiting for an answer that nobody wants.
			context.AfterFunc(ctx, func() { _ = conn.Close() })
			if udp, ok := conn.(*net.UDPConn); ok {
				return countedUDP{udp, &c.budget}, nil
			}
			return countedTCP{conn, &c.budget}, nil
		},
	}
	return resolver.LookupNetIP(ctx, "ip", name)
}

// countedUDP and countedTCP charge queries to the budget. The resolver tells them apart by their methods.
type (
	countedUDP struct {
		*net.UDPConn
		budget *budget
	}
	countedTCP struct {
		net.Conn
		budget *budget
	}
)

func (c countedUDP) Write(p []byte) (int, error) { return c.budget.write(p, true, c.UDPConn.Write) }

func (c countedTCP) Write(p []byte) (int, error) { return c.budget.write(p, true, c.Conn.Write) }

// unresolved leaves out the server that a DNSError names, which may not be the one asked.
func unresolved(name string, err error) *Error {
	if err == nil {
		return failure(name + " has no address")
	}
	why := err.Error()
	if dnsErr, ok := errors.AsType[*net.DNSError](err); ok {
		why = dnsErr.Err
	}
	return failure("cannot resolve " + name + ": " + why)
}
