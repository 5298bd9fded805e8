package loop

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/hub/access"
	"github.com/zariba-sandbox/zariba/internal/hub/db"
	"github.com/zariba-sandbox/zariba/internal/hub/fleet"
	"github.com/zariba-sandbox/zariba/internal/hub/loop/blocklist"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// A tenant, and the operator, may each have maxLists that take maxListBytes in all. Every warden holds those bytes.
const (
	maxLists     = 32
	maxListBytes = 24 << 20
	upload       = "upload"
	// retryAfter is the longest wait after a refresh that has failed.
	retryAfter = time.Minute
)

var (
	listTable = db.NewTable[zaribav1.Blocklist]("loop.lists")
	setTable  = db.NewTable[zaribav1.Blocklists_Entry]("loop.sets")
)

// list is replaced, never changed.
type list struct {
	owner   string   // a tenant, or everyone for the operator
	tenants []string // those that the operator's is for, if not all
	info    *zaribav1.Blocklist
	data    []byte
	set     *policy.HostSet // reads data
}

// source is one of the operator's. Only its own goroutine uses it.
type source struct {
	blocklist.Source
	tag string
	due time.Duration // until the next read
}

type lists struct {
	sources []*source
	// changing lets one list at a time be stored, and parsing one upload at a time be read.
	changing sync.Mutex
	parsing  chan struct{}

	mu  sync.RWMutex
	all []*list
}

func (ls *lists) where(match func(*list) bool) []*list {
	ls.mu.RLock()
	defer ls.mu.RUnlock()
	return slices.DeleteFunc(slices.Clone(ls.all), func(l *list) bool { return !match(l) })
}

// of returns the lists that hold for a tenant.
func (ls *lists) of(tenant string) []*list {
	return ls.where(func(l *list) bool {
		return l.owner == tenant || l.owner == everyone && (len(l.tenants) == 0 || slices.Contains(l.tenants, tenant))
	})
}

func (ls *lists) find(owner, name string) *list {
	if found := ls.where(func(l *list) bool { return l.owner == owner && l.info.Name == name }); len(found) > 0 {
		return found[0]
	}
	return nil
}

// replace takes nil for no list.
func (ls *lists) replace(old, next *list) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if ls.all = slices.DeleteFunc(ls.all, func(l *list) bool { return l == old }); next != nil {
		ls.all = append(ls.all, next)
		slices.SortStableFunc(ls.all, func(a, b *list) int { return strings.Compare(a.info.Name, b.info.Name) })
	}
}

func (l *Loop) openLists(ctx context.Context, config Config) error {
	l.lists.parsing = make(chan struct{}, 1)
	sources := map[string]*source{}
	for _, given := range config {
		if err := given.Check(); err != nil {
			return err
		} else if sources[given.Name] != nil {
			return fmt.Errorf("two blocklists have the name %s", given.Name)
		}
		sources[given.Name] = &source{Source: given}
		l.lists.sources = append(l.lists.sources, sources[given.Name])
	}
	var gone []string
	err := l.fleet.DB.View(func(tx *db.Tx) error {
		return listTable.Scan(tx, "", func(key string, info *zaribav1.Blocklist) error {
			next := &list{owner: l.tenantOfKey(key).name, info: info}
			if s := sources[info.Name]; next.owner == everyone && s == nil {
				gone = append(gone, key)
				return nil
			} else if next.owner == everyone {
				next.tenants = s.Tenants
			}
			entry, err := setTable.Get(tx, key)
			if next.data = entry.GetSet(); err == nil {
				next.set, err = policy.OpenHostSet(next.data)
			}
			if err != nil {
				return fmt.Errorf("the stored blocklist %s: %w", info.Name, err)
			}
			l.lists.replace(nil, next)
			return nil
		})
	})
	for _, key := range gone {
		err = errors.Join(err, l.deleteList(key))
	}
	if err != nil {
		return err
	}
	for _, s := range l.lists.sources {
		// A server that is down must not hold up a hub that has its list.
		if known := l.lists.find(everyone, s.Name) != nil; !known || s.File != "" {
			if _, err := l.refresh(ctx, s); err != nil && !known {
				return fmt.Errorf("the blocklist %s: %w", s.Name, err)
			}
		}
	}
	return nil
}

func (l *Loop) deleteList(key string) error {
	return l.fleet.DB.Update(func(tx *db.Tx) error { return errors.Join(listTable.Delete(tx, key), setTable.Delete(tx, key)) })
}

// putList stores a list, with what info says of its origin. Its caller tells the sandboxes.
func (l *Loop) putList(next *list, parsed *blocklist.List) (changed bool, err error) {
	l.lists.changing.Lock()
	defer l.lists.changing.Unlock()
	info, old := next.info, l.lists.find(next.owner, next.info.Name)
	others, size := l.lists.where(func(other *list) bool { return other.owner == next.owner && other != old }), len(parsed.Set)
	for _, other := range others {
		size += len(other.data)
	}
	if len(others) >= maxLists || size > maxListBytes {
		return false, connect.NewError(connect.CodeResourceExhausted, fmt.Errorf("there may be up to %d blocklists, of %d MiB in all once they are compiled", maxLists, maxListBytes>>20))
	}
	info.Entries, info.Skipped, info.Digest, info.Checked = uint32(parsed.Entries), uint32(parsed.Skipped), parsed.Digest, stamp(time.Now())
	for _, example := range parsed.Examples {
		info.SkippedExamples = append(info.SkippedExamples, plain.Valid(example))
	}
	changed, info.Changed, next.data = old == nil || old.info.Digest != info.Digest, info.Checked, parsed.Set
	if !changed {
		info.Changed, next.data = old.info.Changed, old.data
	}
	if next.set, err = policy.OpenHostSet(next.data); err != nil {
		return false, err
	}
	err = l.fleet.DB.Update(func(tx *db.Tx) error {
		key := db.Key(next.owner, info.Name)
		if err := listTable.Put(tx, key, info); err != nil || !changed {
			return err
		}
		return setTable.Put(tx, key, &zaribav1.Blocklists_Entry{Set: next.data})
	})
	if err == nil {
		l.lists.replace(old, next)
	}
	return changed && err == nil, err
}

// refresh leaves the last good list in force if it fails.
func (l *Loop) refresh(ctx context.Context, s *source) (changed bool, _ error) {
	parsed, tag, err := s.Read(ctx, s.tag)
	if parsed != nil && err == nil {
		changed, err = l.putList(&list{owner: everyone, tenants: s.Tenants, info: &zaribav1.Blocklist{Name: s.Name, Source: s.Kind(), Subdomains: s.Subdomains, By: operator}}, parsed)
	}
	if s.tag, s.due = tag, s.Every(); err != nil {
		s.tag, s.due = "", min(s.due, retryAfter)
	}
	if old := l.lists.find(everyone, s.Name); old != nil && ctx.Err() == nil {
		next := *old
		if next.info = proto.CloneOf(old.info); err == nil {
			next.info.Error, next.info.Checked = "", stamp(time.Now())
		} else if next.info.Error = text(err.Error()); next.info.Error != old.info.Error {
			l.log.Warn("cannot refresh a blocklist; its last good version stays in force", "list", s.Name, "error", err)
		}
		l.lists.replace(old, &next)
	}
	if changed {
		info := l.lists.find(everyone, s.Name).info
		l.record(auditEntry{access.DefaultTenant, "blocklist", "", fmt.Sprintf("%s has %d entries: %s", s.Name, info.Entries, info.Digest)})
	}
	return changed, err
}

func (l *Loop) keepFresh(ctx context.Context, s *source) {
	for {
		select {
		case <-time.After(s.due):
		case <-ctx.Done():
			return
		}
		if changed, _ := l.refresh(ctx, s); changed { // it has logged any error
			l.listOrders.Send(l.boxesOf(l.all))
		}
	}
}

func (l *Loop) listsOf(b *fleet.Box) *zaribav1.Order {
	t := l.tenant(b.Tenant)
	l.with(t, func(time.Time) { t.sandbox(b.ID, b) }) // from here on, a change of the lists finds it
	lists, order := l.lists.of(b.Tenant), new(zaribav1.Blocklists)
	t.mu.Lock()
	defer t.mu.Unlock()
	s := t.sandbox(b.ID, b)
	for _, list := range lists {
		entry := &zaribav1.Blocklists_Entry{Name: list.info.Name, Digest: list.info.Digest}
		if order.Entries = append(order.Entries, entry); !slices.Contains(s.lists, entry.Digest) {
			entry.Set = list.data
		}
	}
	if s.enrolling { // it does not start without them
		s.lists, s.enrolling = digestsOf(order), false
	}
	if s.mayHaveLists = s.mayHaveLists || len(lists) > 0; !s.mayHaveLists {
		return nil
	}
	return &zaribav1.Order{Order: &zaribav1.Order_Blocklists{Blocklists: order}}
}

func digestsOf(order *zaribav1.Blocklists) (digests []string) {
	for _, entry := range order.GetEntries() {
		digests = append(digests, entry.Digest)
	}
	return digests
}

// listsAnswered sends whole lists to a warden that turns out to lack one.
func (l *Loop) listsAnswered(b *fleet.Box, order *zaribav1.Order, response *zaribav1.ObeyResponse) {
	t, refused := l.tenant(b.Tenant), response.GetRefused() != ""
	l.with(t, func(time.Time) {
		s := t.sandbox(b.ID, b)
		if s.lists = nil; !refused {
			s.lists = digestsOf(order.GetBlocklists())
		}
	})
	if refused && slices.ContainsFunc(order.GetBlocklists().GetEntries(), func(e *zaribav1.Blocklists_Entry) bool { return e.Set == nil }) {
		l.listOrders.Send([]*fleet.Box{b})
	} else if refused {
		l.log.Error("a sandbox refuses the blocklists", "sandbox", b.ID, "reason", text(response.GetRefused()))
	}
}

// ListBlocklists implements LoopService.
func (l *Loop) ListBlocklists(ctx context.Context, _ *zaribav1.ListBlocklistsRequest) (*zaribav1.ListBlocklistsResponse, error) {
	caller, response := access.From(ctx), new(zaribav1.ListBlocklistsResponse)
	for _, list := range l.lists.of(caller.Tenant) {
		info := list.info
		if list.owner == everyone && !caller.Root { // those name the operator's files and servers, and quote them
			if info = proto.CloneOf(info); info.Error != "" {
				info.Error = "the hub cannot read it"
			}
			info.SkippedExamples = nil
		}
		response.Blocklists = append(response.Blocklists, info)
	}
	return response, nil
}

// ownList returns nil if the tenant has no such list, and refuses the name of one of the operator's.
func (l *Loop) ownList(tenant, name string) (*list, error) {
	if err := blocklist.CheckName(name); err != nil {
		return nil, invalid(err)
	}
	own := l.lists.find(tenant, name)
	if own == nil && slices.ContainsFunc(l.lists.of(tenant), func(l *list) bool { return l.info.Name == name }) {
		return nil, connect.NewError(connect.CodeFailedPrecondition, fmt.Errorf("the blocklist %s is set in the hub's configuration", name))
	}
	return own, nil
}

// PutBlocklist implements LoopService.
func (l *Loop) PutBlocklist(ctx context.Context, r *zaribav1.PutBlocklistRequest) (*zaribav1.PutBlocklistResponse, error) {
	caller := access.From(ctx)
	if _, err := l.ownList(caller.Tenant, r.GetName()); err != nil {
		return nil, err
	}
	select {
	case l.lists.parsing <- struct{}{}:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	parsed, err := blocklist.Parse(bytes.NewReader(r.GetText()), r.GetSubdomains())
	if <-l.lists.parsing; err != nil {
		return nil, invalid(errors.New(plain.Valid(err.Error())))
	}
	info := &zaribav1.Blocklist{Name: r.GetName(), Source: upload, Subdomains: r.GetSubdomains(), By: caller.Name}
	if _, err := l.putList(&list{owner: caller.Tenant, info: info}, parsed); err != nil {
		return nil, err
	}
	return &zaribav1.PutBlocklistResponse{Blocklist: info, Delivery: l.deliver(ctx, l.listOrders, l.tenant(caller.Tenant), r.GetWait())}, nil
}

// DeleteBlocklist implements LoopService.
func (l *Loop) DeleteBlocklist(ctx context.Context, r *zaribav1.DeleteBlocklistRequest) (*zaribav1.DeleteBlocklistResponse, error) {
	tenant := access.From(ctx).Tenant
	l.lists.changing.Lock()
	old, err := l.ownList(tenant, r.GetName())
	if old == nil {
		err = cmp.Or[error](err, connect.NewError(connect.CodeNotFound, fmt.Errorf("there is no blocklist %s", r.GetName())))
	} else if err = l.deleteList(db.Key(tenant, r.GetName())); err == nil {
		l.lists.replace(old, nil)
	}
	if l.lists.changing.Unlock(); err != nil {
		return nil, err
	}
	return &zaribav1.DeleteBlocklistResponse{Delivery: l.deliver(ctx, l.listOrders, l.tenant(tenant), r.GetWait())}, nil
}
