package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
)

const (
	manifestTypes = "application/vnd.oci.image.index.v1+json,application/vnd.oci.image.manifest.v1+json," +
		"application/vnd.docker.distribution.manifest.list.v2+json,application/vnd.docker.distribution.manifest.v2+json"
	// patience is how long a registry may stay silent.
	patience = time.Minute
)

// registry is one repository of a registry.
type registry struct {
	client *http.Client
	base   string
}

func parseReference(text string) (name.Reference, error) {
	ref, err := name.ParseReference(text)
	if err != nil {
		return nil, errors.New("it is not a registry reference; start a path with ./")
	}
	if isLoopback(&url.URL{Host: ref.Context().RegistryStr()}) {
		return name.ParseReference(text, name.Insecure)
	}
	return ref, nil
}

func isLoopback(u *url.URL) bool {
	addr, err := netip.ParseAddr(u.Hostname())
	return u.Hostname() == "localhost" || err == nil && addr.IsLoopback()
}

func findInRegistry(ctx context.Context, ref name.Reference) (*found, error) {
	repo := ref.Context()
	auth, err := authn.Resolve(ctx, authn.DefaultKeychain, repo)
	if err != nil {
		return nil, fmt.Errorf("reading Docker's credentials: %w", err)
	}
	base := &url.URL{Scheme: repo.Scheme(), Host: repo.RegistryStr(), Path: "/v2/" + repo.RepositoryStr()}
	secure := tlsOnly{base, &http.Transport{Proxy: http.ProxyFromEnvironment, DialContext: dial, DisableCompression: true, IdleConnTimeout: patience / 2}}
	authorised, err := transport.NewWithContext(ctx, repo.Registry, auth, transport.NewRetry(secure), []string{repo.Scope(transport.PullScope)})
	if err != nil {
		return nil, explain(err)
	}
	r := &registry{&http.Client{Transport: authorised}, base.String()}
	var document []byte
	if _, pinned := ref.(name.Digest); pinned {
		document, err = readVerified(r, descriptor{Digest: ref.Identifier()}, true)
	} else {
		document, err = readAll(r.get("/manifests/"+ref.Identifier(), manifestTypes))
	}
	if err != nil {
		return nil, err
	}
	return descend(r, document)
}

func (r *registry) open(d descriptor, isManifest bool) (io.ReadCloser, error) {
	if isManifest {
		return r.get("/manifests/"+d.Digest, manifestTypes)
	}
	return r.get("/blobs/"+d.Digest, "*/*")
}

func (r *registry) get(p, accept string) (io.ReadCloser, error) {
	request, err := http.NewRequest(http.MethodGet, r.base+p, nil)
	if err != nil {
		return nil, err
	}
	request.Header.Set("Accept", accept)
	response, err := r.client.Do(request)
	if failed := new(url.Error); errors.As(err, &failed) {
		err = failed.Err // the address of a redirect may hold a token
	}
	if err != nil {
		return nil, explain(err)
	}
	if err := transport.CheckError(response, http.StatusOK); err != nil {
		response.Body.Close()
		return nil, explain(err)
	}
	return response.Body, nil
}

func explain(err error) error {
	if refusal := new(transport.Error); errors.As(err, &refusal) && (refusal.StatusCode == http.StatusUnauthorized || refusal.StatusCode == http.StatusForbidden) {
		return fmt.Errorf("the registry refused access; check the name, or use 'docker login': %w", err)
	}
	return err
}

// tlsOnly sees every request, for tokens and after redirects too. Left alone, the
// library would also use plain HTTP for private addresses.
type tlsOnly struct {
	registry *url.URL
	next     http.RoundTripper
}

func (t tlsOnly) allows(u *url.URL) bool {
	return u.Scheme == "https" || isLoopback(t.registry) && isLoopback(u)
}

func (t tlsOnly) RoundTrip(r *http.Request) (*http.Response, error) {
	if !t.allows(r.URL) {
		return nil, errors.New("plain HTTP is only for a registry on loopback")
	}
	return t.next.RoundTrip(r)
}

func dial(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := (&net.Dialer{Timeout: patience / 2}).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return impatient{conn}, nil
}

// impatient fails a read that stalls, which would hold up every run that waits for the image.
type impatient struct{ net.Conn }

func (c impatient) Read(b []byte) (int, error) {
	if err := c.SetReadDeadline(time.Now().Add(patience)); err != nil {
		return 0, err
	}
	return c.Conn.Read(b)
}
