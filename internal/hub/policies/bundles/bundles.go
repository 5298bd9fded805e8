// Package bundles fetches Rego from the OPA bundle servers that a hub's operator has configured, and keeps the last good bundle of each.
package bundles

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/hub/db"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/state"
)

const (
	maxSources   = 64
	defaultEvery = time.Minute
	minEvery     = 100 * time.Millisecond
	// firstRetry is the most that a source without a good bundle waits.
	firstRetry = 5 * time.Second
	maxError   = 2048
)

// Source is an entry of policies.bundles in the hub's configuration.
type Source struct {
	URL string `json:"url"`
	// TokenFile holds a bearer token. It is read for each request.
	TokenFile string `json:"token_file"`
	// CAFile holds the roots for the server's certificate, in place of the system's.
	CAFile string `json:"ca_file"`
	// KeyFile holds the public key, or the secret, that must have signed the bundle, with Algorithm (RS256 by default) and Scope.
	KeyFile   string `json:"key_file"`
	Algorithm string `json:"algorithm"`
	Scope     string `json:"scope"`
	// Every is the time between two polls.
	Every time.Duration `json:"every"`
	// Tenants may use it, as the organisation's baseline always may. "*" stands for all.
	Tenants []string `json:"tenants"`
}

// kept is the last good bundle of a source. It does not change.
type kept struct {
	// Terms is the hash of where it came from and how it was verified. Under other terms it is not good.
	Terms     string            `json:"terms"`
	ETag      string            `json:"etag"`
	Revision  string            `json:"revision"`
	Modules   map[string][]byte `json:"modules"`
	Confirmed time.Time         `json:"confirmed"`
}

var table = db.NewTable[kept]("policy-bundles") // by name

type feed struct {
	*server
	name string

	mu      sync.Mutex
	good    kept
	failure string
}

// Set holds the configured sources.
type Set struct {
	db      *db.DB
	feeds   map[string]*feed
	changed func(name, revision string)
}

// Open checks the sources and reads their last good bundles. Run calls changed after each new one.
func Open(sources map[string]Source, d *db.DB, changed func(name, revision string)) (*Set, error) {
	if len(sources) > maxSources {
		return nil, fmt.Errorf("policies.bundles: more than %d bundles", maxSources)
	}
	s := &Set{d, map[string]*feed{}, changed}
	for name, source := range sources {
		server, err := newServer(source)
		if !state.IsWord(name) {
			err = errors.New("a bundle's name has up to 63 letters, digits and ._-")
		}
		if err != nil {
			return nil, fmt.Errorf("policies.bundles.%s: %w", name, err)
		}
		f := &feed{server: server, name: name}
		f.good.Terms = fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%q", []string{source.URL, server.key, source.Algorithm, source.Scope})))
		err = d.View(func(tx *db.Tx) error {
			last, err := table.Get(tx, name)
			if last != nil && last.Terms == f.good.Terms {
				f.good = *last
			}
			return err
		})
		if s.feeds[name] = f; err != nil {
			return nil, err
		}
	}
	return s, nil
}

// Allows reports whether a tenant may use a bundle. The empty tenant is the organisation.
func (s *Set) Allows(tenant, name string) bool {
	f := s.feeds[name]
	return f != nil && (tenant == "" || slices.Contains(f.Tenants, tenant) || slices.Contains(f.Tenants, "*"))
}

// Get returns the last good bundle. It has no modules if there is none, or the tenant may not use it.
func (s *Set) Get(tenant, name string) *zaribav1.RegoBundle {
	if !s.Allows(tenant, name) {
		return &zaribav1.RegoBundle{Name: name}
	}
	good, _ := s.feeds[name].state()
	return &zaribav1.RegoBundle{Name: name, Revision: good.Revision, Modules: good.Modules}
}

// Status describes the bundles that a tenant may use, or with root all. Only then does it tell of the operator's servers and files.
func (s *Set) Status(tenant string, root bool) (list []*zaribav1.BundleStatus) {
	for _, name := range slices.Sorted(maps.Keys(s.feeds)) {
		if !root && !s.Allows(tenant, name) {
			continue
		}
		good, failure := s.feeds[name].state()
		status := &zaribav1.BundleStatus{Name: name, Revision: good.Revision, Error: failure}
		if failure != "" && !root {
			status.Error = "the last attempt has failed; a root token shows why"
		}
		if list = append(list, status); !good.Confirmed.IsZero() {
			status.Confirmed = timestamppb.New(good.Confirmed)
		}
	}
	return list
}

func (f *feed) state() (good kept, failure string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.good, f.failure
}

// Run polls each source until ctx ends.
func (s *Set) Run(ctx context.Context) {
	var polling sync.WaitGroup
	defer polling.Wait()
	for _, f := range s.feeds {
		polling.Go(func() {
			defer f.client.CloseIdleConnections()
			for {
				wait := cmp.Or(f.Every, defaultEvery)
				if !s.poll(ctx, f) {
					wait = min(wait, firstRetry)
				}
				select {
				case <-time.After(wait):
				case <-ctx.Done():
					return
				}
			}
		})
	}
}

// poll reports whether the source has a good bundle afterwards.
func (s *Set) poll(ctx context.Context, f *feed) bool {
	last, _ := f.state()
	next := last
	archive, etag, err := f.fetch(ctx, last.ETag)
	if next.Confirmed = time.Now(); err == nil && archive != nil {
		if next.Revision, next.Modules, err = f.unpack(archive); err == nil {
			next.ETag = etag
		}
	}
	isNew := next.Revision != last.Revision
	if err == nil && (isNew || next.ETag != last.ETag) {
		err = s.db.Update(func(tx *db.Tx) error { return table.Put(tx, f.name, &next) })
	}
	f.mu.Lock()
	if f.failure = ""; err == nil {
		f.good = next
	} else {
		f.failure = plain.Valid(fmt.Sprintf("%.*s", maxError, err.Error()))
	}
	f.mu.Unlock()
	if err == nil && isNew {
		s.changed(f.name, next.Revision)
	}
	return err == nil || last.Modules != nil
}
