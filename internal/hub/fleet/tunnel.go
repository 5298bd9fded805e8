package fleet

import (
	"context"
	"crypto/ed25519"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	"connectrpc.com/connect"

	"github.com/zariba-sandbox/zariba/api/zariba/v1/zaribav1connect"
	"github.com/zariba-sandbox/zariba/internal/hub/access"
	"github.com/zariba-sandbox/zariba/internal/link"
)

// WardenURL is the base of the requests that Box.RoundTrip carries.
const WardenURL = "http://warden"

// tunnel is a warden's connection, on which the hub is the client.
type tunnel struct {
	conn   *http.ClientConn
	orders zaribav1connect.OrderServiceClient
}

func (t *tunnel) close() { _ = t.conn.Close() }

// WardenOptions are those of every client of a warden, whose node may be hostile.
func WardenOptions() connect.ClientOption {
	return connect.WithClientOptions(connect.WithReadMaxBytes(access.MaxRequestBytes), connect.WithAcceptCompression("gzip", nil, nil))
}

type doer func(*http.Request) (*http.Response, error)

func (d doer) Do(r *http.Request) (*http.Response, error) { return d(r) }

// Warden returns a client whose calls fail as unavailable unless the warden is connected. They are logged as those of the context's caller.
func (b *Box) Warden() zaribav1connect.WardenServiceClient {
	return zaribav1connect.NewWardenServiceClient(b, WardenURL, WardenOptions())
}

// Do sends a request to the sandbox's warden. It makes a Box a connect.HTTPClient.
func (b *Box) Do(r *http.Request) (*http.Response, error) {
	b.mu.Lock()
	t, state := b.tunnel, b.state()
	b.mu.Unlock()
	if t == nil {
		if r.Body != nil {
			r.Body.Close()
		}
		return nil, connect.NewError(connect.CodeUnavailable, fmt.Errorf("sandbox %s is not connected to the hub; its state is %s", b.ID, state))
	}
	r.Header.Set(link.CallerHeader, access.From(r.Context()).Name)
	return t.conn.RoundTrip(r)
}

// upgrade takes over the connection of a warden's request, or answers it with an error and returns nil.
func (f *Fleet) upgrade(w http.ResponseWriter, r *http.Request) (*Box, *link.Conn) {
	b, nonce := f.Get(access.From(r.Context()).Sandbox), r.Header.Get(link.NonceHeader)
	if b == nil || r.Header.Get("Upgrade") != link.Protocol || nonce == "" || !r.ProtoAtLeast(1, 1) || r.ProtoMajor != 1 {
		http.Error(w, "this route needs HTTP/1.1, a nonce and Upgrade: "+link.Protocol, http.StatusBadRequest)
		return nil, nil
	}
	conn, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return nil, nil
	}
	proof := base64.StdEncoding.EncodeToString(ed25519.Sign(f.Key, link.ProofMessage(b.ID, nonce)))
	_, err = fmt.Fprintf(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: %s\r\n%s: %s\r\n\r\n", link.Protocol, link.ProofHeader, proof)
	if errors.Join(err, conn.SetDeadline(time.Time{})) != nil {
		conn.Close()
		return nil, nil
	}
	return b, link.NewConn(conn, buffered.Reader)
}

// ServeTunnel serves link.TunnelRoute until the warden leaves. A newer connection takes the place of an older one.
func (f *Fleet) ServeTunnel(w http.ResponseWriter, r *http.Request) {
	b, conn := f.upgrade(w, r)
	if conn == nil {
		return
	}
	defer conn.Close()
	protocols, config := link.TunnelSettings()
	transport := &http.Transport{
		Protocols: protocols, HTTP2: config, DisableCompression: true,
		DialContext: func(context.Context, string, string) (net.Conn, error) { return conn, nil },
	}
	client, err := transport.NewClientConn(f.life, "http", "warden:80")
	if err != nil {
		return
	}
	t := &tunnel{client, zaribav1connect.NewOrderServiceClient(doer(client.RoundTrip), WardenURL, WardenOptions())}
	defer t.close()
	b.mu.Lock()
	old := b.tunnel
	b.tunnel = t
	b.mu.Unlock()
	if old != nil {
		old.close()
	}
	for _, topic := range f.topics {
		topic.want(b)
	}
	b.announce()
	select {
	case <-conn.Closed():
	case <-f.life.Done():
	}
	b.mu.Lock()
	if b.tunnel == t {
		b.tunnel = nil
		for i := range b.deliveries {
			b.deliveries[i].last, b.deliveries[i].via = nil, nil
		}
	}
	b.mu.Unlock()
	b.announce()
}

// ServeNATS serves link.NATSRoute, by joining the warden to a connection from dial.
func (f *Fleet) ServeNATS(dial func() (net.Conn, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		server, err := dial()
		if err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		defer server.Close()
		_, conn := f.upgrade(w, r)
		if conn == nil {
			return
		}
		defer context.AfterFunc(f.life, func() { conn.Close() })()
		copied := make(chan struct{})
		go func() {
			defer close(copied)
			defer conn.Close()
			_, _ = io.CopyBuffer(conn, server, make([]byte, 2<<10)) // only acknowledgements go this way
		}()
		_, _ = io.Copy(server, conn) // however it ends, the warden connects again
		server.Close()
		<-copied
	}
}
