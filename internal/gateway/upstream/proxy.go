package upstream

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/net/http/httpproxy"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

const (
	maxProxyAnswer = 16 << 10
	// localLookupTimeout bounds a look-up that the proxy could do instead, since
	// the host's resolvers may never answer for outside names.
	localLookupTimeout = 2 * time.Second
)

// proxyFor returns the proxy for t, or nil if it goes direct whatever its address turns out to be.
func (p *pools) proxyFor(t policy.Target, plainHTTP bool) (*url.URL, error) {
	settings := p.network.Proxy
	proxy := settings.HTTPS
	if plainHTTP {
		proxy = settings.HTTP
	}
	_, pinned := p.network.Hosts[t.Host]
	addr, err := netip.ParseAddr(t.Host)
	if proxy == nil && settings.Err == nil || t.Transport != policy.ProtocolTCP || pinned || err == nil && !policy.IsPublic(addr) {
		return nil, nil
	}
	choose := (&httpproxy.Config{HTTPSProxy: "http://proxy", NoProxy: settings.NoProxy}).ProxyFunc()
	if chosen, err := choose(&url.URL{Scheme: "https", Host: authority(t.Host, t.Port)}); chosen == nil && err == nil {
		return nil, nil
	}
	if proxy == nil {
		return nil, failure(settings.Err.Error())
	}
	return proxy, nil
}

func authority(host string, port uint16) string {
	return net.JoinHostPort(host, strconv.Itoa(int(port)))
}

// openBehind connects where there is a proxy. It asks the proxy for a vetted address if it can,
// and gives it the name only if the policy can do without the address.
func (c *Client) openBehind(ctx context.Context, pools *pools, proxy *url.URL, r route) (net.Conn, *conn, error) {
	byName := pools.network.DecideUnresolved(r.target, r.verified)
	patience := connectTimeout
	if byName.Allowed {
		patience = localLookupTimeout
	}
	lookup, cancel := context.WithTimeout(ctx, patience)
	found, err := c.addrsOf(lookup, pools.network, r.target.Host)
	cancel()
	if err != nil {
		if ours, ok := errors.AsType[*Error](err); !ok || ours.Denied {
			return nil, nil, err
		}
		return c.tunnelByName(ctx, pools, proxy, r, byName, err.Error())
	}
	addrs, clean, err := c.choose(pools.network, r.target, found)
	if err != nil {
		return nil, nil, err
	}
	if private := slices.DeleteFunc(slices.Clone(addrs), policy.IsPublic); len(private) > 0 {
		socket, err := c.dialDirect(ctx, pools.network, r, private)
		return socket, socket, err
	}
	var first error
	for _, r.addr = range addrs {
		stream, socket, status, err := c.tunnel(ctx, pools, proxy, r)
		switch {
		case err == nil || status == 0 || status == http.StatusProxyAuthRequired:
			return stream, socket, err
		// A 5xx says that the address is down, which whoever owns the name can arrange.
		case status/100 == 4 && clean && r.addr.String() != r.target.Host:
			return c.tunnelByName(ctx, pools, proxy, r, byName, err.Error())
		case first == nil:
			first = err
		}
	}
	return nil, nil, first
}

func (c *Client) tunnelByName(ctx context.Context, pools *pools, proxy *url.URL, r route, d policy.Decision, why string) (net.Conn, *conn, error) {
	if !d.Allowed {
		d.Reason = why + ", and the proxy is not given the name: " + d.Reason
		return nil, nil, denial(d)
	}
	r.addr = netip.Addr{}
	stream, socket, _, err := c.tunnel(ctx, pools, proxy, r)
	return stream, socket, err
}

// tunnel asks the proxy for the route's address or name. Status is that of a refusal, or 0.
func (c *Client) tunnel(ctx context.Context, pools *pools, proxy *url.URL, r route) (stream net.Conn, socket *conn, status int, err error) {
	raw, peer, err := c.dialProxy(ctx, pools.network, proxy)
	if err != nil {
		return nil, nil, 0, wrap(err, peer, "cannot connect to the proxy "+proxy.Host)
	}
	destination := authority(r.target.Host, r.target.Port)
	if r.addr.IsValid() {
		peer = netip.AddrPortFrom(r.addr, r.target.Port)
		destination = peer.String()
	}
	socket = &conn{Conn: raw, route: r, client: c, peer: peer}
	if err := c.track(socket, pools.network, nil); err != nil {
		return nil, nil, 0, err
	}
	stream = socket
	if proxy.Scheme == "https" {
		if stream, err = c.handshake(ctx, pools, socket, socket, proxy.Hostname(), nil); err != nil {
			return nil, nil, 0, err
		}
		stream = secureTunnel{stream.(*tls.Conn), socket}
	}
	stop := context.AfterFunc(ctx, func() { _ = socket.Close() }) // to end the wait
	status, err = askForTunnel(stream, proxy.User, destination)
	if !stop() {
		err = ctx.Err()
	}
	if err == nil && status/100 == 2 {
		return stream, socket, 0, nil
	}
	_ = socket.Close() // it is of no more use
	if err != nil {
		return nil, nil, 0, wrap(err, peer, "no tunnel from the proxy "+proxy.Host)
	}
	// The proxy's own words are left out: they may quote the credentials.
	refusal := failure(fmt.Sprintf("the proxy %s refused %s with status %d", proxy.Host, destination, status))
	if status == http.StatusProxyAuthRequired {
		refusal.Reason += "; it wants a valid user and password in its URL, sent as Basic credentials"
	}
	return nil, nil, status, refusal
}

// secureTunnel is a tunnel within TLS to the proxy. It closes without TLS's farewell, which would wait for the gate.
type secureTunnel struct {
	*tls.Conn
	socket *conn
}

func (t secureTunnel) Close() error { return t.socket.Close() }

func (t secureTunnel) SetLinger(seconds int) error { return t.socket.SetLinger(seconds) }

// dialProxy does not vet the proxy's address: the user chose it, and it is usually private.
func (c *Client) dialProxy(ctx context.Context, network *policy.Network, proxy *url.URL) (net.Conn, netip.AddrPort, error) {
	port, err := strconv.ParseUint(proxy.Port(), 10, 16)
	if err != nil {
		return nil, netip.AddrPort{}, err
	}
	host := proxy.Hostname()
	addrs := []netip.Addr{fixedAddr(network, host)}
	switch {
	case addrs[0].IsValid():
	case c.config.Resolve != nil:
		addrs, err = c.config.Resolve(ctx, host)
	default: // as the host's other programs find it, with search domains
		addrs, err = c.lookup(ctx, host, "")
	}
	if err != nil || len(addrs) == 0 {
		return nil, netip.AddrPort{}, unresolved("the proxy "+host, err)
	}
	return c.dialAny(ctx, policy.ProtocolTCP, inOrder(addrs), uint16(port))
}

// askForTunnel sends CONNECT and returns the status of the answer.
func askForTunnel(stream io.ReadWriter, user *url.Userinfo, destination string) (int, error) {
	request := "CONNECT " + destination + " HTTP/1.1\r\nHost: " + destination + "\r\n"
	if user != nil {
		password, _ := user.Password()
		request += "Proxy-Authorization: Basic " + base64.StdEncoding.EncodeToString([]byte(user.Username()+":"+password)) + "\r\n"
	}
	if _, err := io.WriteString(stream, request+"\r\n"); err != nil {
		return 0, err
	}
	// It reads a byte at a time, since what follows the answer belongs to the tunnel.
	var head []byte
	next := make([]byte, 1)
	for !bytes.HasSuffix(head, []byte("\n\r\n")) && !bytes.HasSuffix(head, []byte("\n\n")) {
		if len(head) == maxProxyAnswer {
			return 0, errors.New("its answer is too long")
		}
		if _, err := io.ReadFull(stream, next); err != nil {
			return 0, err
		}
		head = append(head, next[0])
	}
	line, _, _ := strings.Cut(string(head), "\n")
	if words := strings.Fields(line); len(words) > 1 && strings.HasPrefix(line, "HTTP/1.") && len(words[1]) == 3 {
		if status, err := strconv.Atoi(words[1]); err == nil && status >= 200 {
			return status, nil
		}
	}
	return 0, errors.New("its answer is not HTTP")
}
