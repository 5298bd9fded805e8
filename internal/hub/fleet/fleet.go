// Package fleet is the core of a hub: which sandboxes there are, its verified copies of their
// logs, and the connections on which their wardens take orders.
//
// The lock order is: the database's write lock, Fleet.ingest, Fleet.mu, Box.mu.
package fleet

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"connectrpc.com/connect"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/hub/access"
	"github.com/zariba-sandbox/zariba/internal/hub/db"
	"github.com/zariba-sandbox/zariba/internal/state"
)

// Config is what a Fleet needs.
type Config struct {
	DB          *db.DB
	Dir         string // holds the copies of the logs
	Key         ed25519.PrivateKey
	TrustDomain string
	Socket      string // on which wardens that the hub starts reach it
	// Transport says how the warden of a sandbox is to reach NATS.
	Transport func(id string) (*zaribav1.Transport, error)
	Log       *slog.Logger
}

// Watcher follows the fleet. Any of its functions may be nil. No two run at once, they must not wait, and
// nobody may wait for the database while holding a lock that they take.
type Watcher struct {
	// Events gets each sandbox's events once and in order, a block at a time. Their strings keep the block
	// in memory, so a watcher clones those that it keeps.
	Events func(*Box, []*event.Event)
	// Save runs in the transaction that records how far Events has come. After a crash, Events goes on from
	// the last Save. An error stops the hub.
	Save func(*db.Tx) error
	// Removed runs in the transaction that forgets a sandbox.
	Removed func(*db.Tx, *Box) error
	// Alarm is told what is wrong with a sandbox's log. The rule is one of the Alarm constants.
	Alarm func(box *Box, rule, message string)
}

// Fleet is every sandbox of every tenant. Watch, Topic and Admit may be called only before Run.
type Fleet struct {
	Config
	// Enrolled, unless it is nil, is told of each sandbox before its admissions are done. It is set before Run.
	Enrolled func(*zaribav1.EnrolRequest, *Box)

	watchers   []Watcher
	topics     []*Topic
	admissions []Admission
	opened     time.Time
	saveDue    chan struct{}
	waiting    atomic.Uint64 // batches in the stream, when the last one came
	news       signal
	turns      turns
	// life ends when Run does. It bounds the deliveries of orders, which workers counts.
	life    context.Context
	end     context.CancelFunc
	workers sync.WaitGroup

	// ingest is held while a block is verified, and while a watcher runs.
	ingest sync.Mutex
	block  []*event.Event

	mu      sync.RWMutex
	boxes   map[string]*Box
	tenants map[string][]*Box // oldest first
	dirty   map[*Box]struct{} // those that have changed since they were saved
	serial  uint64
}

// Open loads the sandboxes, and cuts each log back to what was countersigned.
func Open(config Config) (*Fleet, error) {
	f := &Fleet{
		Config: config, opened: time.Now(), saveDue: make(chan struct{}, 1), turns: turns{due: make(chan struct{}, 1)},
		boxes: map[string]*Box{}, tenants: map[string][]*Box{}, dirty: map[*Box]struct{}{},
	}
	f.life, f.end = context.WithCancel(context.Background())
	if err := os.MkdirAll(f.Dir, 0o700); err != nil {
		return nil, err
	}
	if err := f.load(); err != nil {
		return nil, err
	}
	f.Topic(assignment, nil)
	return f, nil
}

// Watch adds a watcher.
func (f *Fleet) Watch(w Watcher) { f.watchers = append(f.watchers, w) }

// Secret derives a key of 32 bytes for one purpose from the hub's own.
func Secret(key ed25519.PrivateKey, purpose string) []byte {
	secret, _ := hkdf.Key(sha256.New, key.Seed(), nil, "zariba hub "+purpose, 32) // fails only for other lengths
	return secret
}

// Get returns the sandbox with this id, whatever its tenant, or nil.
func (f *Fleet) Get(id string) *Box {
	f.mu.RLock()
	defer f.mu.RUnlock()
	return f.boxes[id]
}

// Find returns the tenant's sandbox that name means: an id, "last", or the newest with that name.
func (f *Fleet) Find(tenant, name string) (*Box, error) {
	if b := f.Get(name); b != nil && b.Tenant == tenant {
		return b, nil
	}
	f.mu.RLock()
	defer f.mu.RUnlock()
	for _, b := range slices.Backward(f.tenants[tenant]) {
		if name == state.Last && !b.Waiting() || name != "" && b.Name() == name {
			return b, nil
		}
	}
	return nil, connect.NewError(connect.CodeNotFound, fmt.Errorf("the hub has no sandbox %.80q", name))
}

// Lookup is Find in the caller's tenant. It tells the audit trail which sandbox the call is about.
func (f *Fleet) Lookup(ctx context.Context, name string) (*Box, error) {
	b, err := f.Find(access.From(ctx).Tenant, name)
	if err == nil {
		access.About(ctx, b.ID)
	}
	return b, err
}

// Select returns the tenant's sandboxes that have all of the labels, newest first.
func (f *Fleet) Select(tenant string, labels map[string]string) (boxes []*Box) {
	f.mu.RLock()
	defer f.mu.RUnlock()
	for _, b := range slices.Backward(f.tenants[tenant]) {
		if b.Matches(labels) {
			boxes = append(boxes, b)
		}
	}
	return boxes
}

// InGroup returns the tenant's sandboxes in one start of a group, newest first.
func (f *Fleet) InGroup(tenant, start string) (boxes []*Box) {
	f.mu.RLock()
	defer f.mu.RUnlock()
	for _, b := range slices.Backward(f.tenants[tenant]) {
		if b.Group == start && start != "" {
			boxes = append(boxes, b)
		}
	}
	return boxes
}

// All returns the sandboxes of every tenant, newest first.
func (f *Fleet) All() (boxes []*Box) {
	f.mu.RLock()
	for _, own := range f.tenants {
		boxes = append(boxes, own...)
	}
	f.mu.RUnlock()
	slices.SortFunc(boxes, func(a, b *Box) int { return cmp.Compare(b.serial.Load(), a.serial.Load()) })
	return boxes
}

// Changed returns a channel that closes at the next news of any sandbox.
func (f *Fleet) Changed() <-chan struct{} { return f.news.wait() }

func (f *Fleet) logPath(id string) string { return filepath.Join(f.Dir, id+".zlog") }

// Remove forgets a sandbox, with its log. Its credential ends with it.
func (f *Fleet) Remove(b *Box) error {
	err := f.DB.Update(func(tx *db.Tx) error {
		f.ingest.Lock()
		defer f.ingest.Unlock()
		if f.Get(b.ID) != b {
			return nil
		}
		errs := []error{boxTable.Delete(tx, b.ID)}
		for _, w := range f.watchers {
			if w.Removed != nil {
				errs = append(errs, w.Removed(tx, b))
			}
		}
		if err := errors.Join(errs...); err != nil {
			return err
		}
		f.forget(b)
		return nil
	})
	if err != nil {
		return err
	}
	b.writing.Lock()
	defer b.writing.Unlock()
	if err := os.Remove(f.logPath(b.ID)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func (f *Fleet) forget(b *Box) {
	f.mu.Lock()
	delete(f.boxes, b.ID)
	delete(f.dirty, b)
	f.tenants[b.Tenant] = slices.DeleteFunc(f.tenants[b.Tenant], func(other *Box) bool { return other == b })
	f.mu.Unlock()
	b.mu.Lock()
	b.removed = true
	tunnel := b.tunnel
	b.mu.Unlock()
	if tunnel != nil {
		tunnel.close()
	}
	b.announce()
}

// signal wakes all who wait for it.
type signal struct {
	mu   sync.Mutex
	next chan struct{} // nil while nobody waits
}

func (s *signal) wait() <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.next == nil {
		s.next = make(chan struct{})
	}
	return s.next
}

func (s *signal) raise() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.next != nil {
		close(s.next)
		s.next = nil
	}
}
