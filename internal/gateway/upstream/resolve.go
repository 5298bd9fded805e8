package upstream

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"time"
)

const resolverTimeout = 5 * time.Second // for each of network.resolvers but the last

// resolve asks the policy's resolvers in turn, or else the host's.
func (c *Client) resolve(ctx context.Context, name string) (addrs []netip.Addr, err error) {
	if c.config.Resolve != nil {
		return c.config.Resolve(ctx, name)
	}
	servers := c.config.Rules.Current().Resolvers
	if len(servers) == 0 {
		return lookup(ctx, name, "")
	}
	for _, server := range servers[:len(servers)-1] {
		attempt, cancel := context.WithTimeout(ctx, resolverTimeout)
		addrs, err = lookup(attempt, name, server.String())
		cancel()
		if dnsErr, ok := errors.AsType[*net.DNSError](err); err == nil || ok && dnsErr.IsNotFound {
			return addrs, err
		}
	}
	return lookup(ctx, name, servers[len(servers)-1].String())
}

// lookup asks server, or the host's resolvers if that is empty.
func lookup(ctx context.Context, name, server string) ([]netip.Addr, error) {
	resolver := net.Resolver{
		PreferGo: true,
		Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
			if server != "" {
				address = server
			}
			conn, err := new(net.Dialer).DialContext(ctx, network, address)
			if err == nil {
				// The resolver would go on waiting for an answer that nobody wants.
				context.AfterFunc(ctx, func() { _ = conn.Close() })
			}
			return conn, err
		},
	}
	return resolver.LookupNetIP(ctx, "ip", name+".") // the dot rules out search domains
}

// describe leaves out the server that a DNSError names, which may not be the one asked.
func describe(err error) string {
	if dnsErr, ok := errors.AsType[*net.DNSError](err); ok {
		return dnsErr.Err
	}
	return err.Error()
}
