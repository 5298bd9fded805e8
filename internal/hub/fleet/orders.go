package fleet

import (
	"context"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/link"
)

const (
	orderTimeout = time.Minute
	orderRetry   = time.Second
)

// Topic is one kind of order. A sandbox gets the orders of a topic one at a time, and always the latest.
type Topic struct {
	fleet    *Fleet
	index    int
	source   func(*Box) *zaribav1.Order
	answered func(*Box, *zaribav1.Order, *zaribav1.ObeyResponse)
}

// delivery is how far one sandbox has come with one topic.
type delivery struct {
	wanted, done uint64 // pushes
	running      bool   // a goroutine is on it
	// The warden has answered last on the connection via.
	last *zaribav1.Order
	via  *tunnel
}

// Topic adds a kind of order. Source says how things are to be in a sandbox, or returns nil if there is nothing to say;
// it must not change an order that it has returned. Answered may be nil. Both run concurrently for different sandboxes.
func (f *Fleet) Topic(source func(*Box) *zaribav1.Order, answered func(*Box, *zaribav1.Order, *zaribav1.ObeyResponse)) *Topic {
	t := &Topic{f, len(f.topics), source, answered}
	f.topics = append(f.topics, t)
	return t
}

// Send has each of the sandboxes given its order, unless that is the one that it has. It does not wait.
func (t *Topic) Send(boxes []*Box) {
	for _, b := range boxes {
		t.want(b)
	}
}

// Push is Send, but waits. It returns the live sandboxes that are not connected, or have not answered when ctx ends. They get the order later.
func (t *Topic) Push(ctx context.Context, boxes []*Box) (pending []*Box) {
	wanted := make([]uint64, len(boxes))
	for i, b := range boxes {
		wanted[i] = t.want(b)
	}
	for i, b := range boxes {
		if !t.await(ctx, b, wanted[i]) && b.Live() {
			pending = append(pending, b)
		}
	}
	return pending
}

// of needs b.mu.
func (t *Topic) of(b *Box) *delivery {
	if b.deliveries == nil {
		b.deliveries = make([]delivery, len(t.fleet.topics))
	}
	return &b.deliveries[t.index]
}

// want returns 0 if the warden is not connected. It gets every order when it connects.
func (t *Topic) want(b *Box) uint64 {
	t.fleet.mu.RLock()
	defer t.fleet.mu.RUnlock()
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.tunnel == nil || t.fleet.life.Err() != nil {
		return 0
	}
	d := t.of(b)
	if d.wanted++; !d.running {
		d.running = true
		t.fleet.workers.Go(func() {
			for t.deliver(b) {
				b.news.raise()
			}
		})
	}
	return d.wanted
}

func (t *Topic) await(ctx context.Context, b *Box, wanted uint64) (done bool) {
	b.Await(ctx, func() bool {
		b.mu.Lock()
		defer b.mu.Unlock()
		done = wanted != 0 && t.of(b).done >= wanted
		return done || wanted == 0 || b.tunnel == nil
	})
	return done
}

// deliver makes one try, and reports whether it is to be called again.
func (t *Topic) deliver(b *Box) bool {
	life := t.fleet.life
	b.mu.Lock()
	d, via := t.of(b), b.tunnel
	d.running = d.done < d.wanted && via != nil && life.Err() == nil
	was := *d
	b.mu.Unlock()
	if !was.running {
		return false
	}
	order := t.source(b)
	if order != nil && (was.via != via || order != was.last && !proto.Equal(order, was.last)) {
		ctx, cancel := context.WithTimeout(life, orderTimeout)
		defer cancel()
		response, err := via.orders.Obey(ctx, &zaribav1.ObeyRequest{Order: order})
		if err != nil {
			b.mu.Lock()
			d.last, d.via = nil, nil // it may have taken effect
			b.mu.Unlock()
			link.Pause(life, orderRetry)
			return true
		}
		if t.answered != nil {
			t.answered(b, order, response)
		}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if d.done = was.wanted; via == b.tunnel {
		d.last, d.via = order, via
	}
	return true
}

// ordered reports whether the warden has answered every topic on its present connection. It needs mu.
func (b *Box) ordered() bool {
	return b.tunnel != nil && b.deliveries != nil && !slices.ContainsFunc(b.deliveries, func(d delivery) bool { return d.via != b.tunnel })
}
