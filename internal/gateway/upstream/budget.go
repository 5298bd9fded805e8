package upstream

import (
	"errors"
	"fmt"
	"sync"

	shared "github.com/zariba-sandbox/zariba/internal/budget"
)

// RuleEgress is the Rule of a refusal by the egress budget.
const RuleEgress = "limits.egress"

// budget counts the bytes that are handed to the host's sockets. They are taken from it
// before they are written, so concurrent writes cannot overdraw it.
type budget struct {
	onLimit func(reason string)
	purse   *shared.Purse // nil for none

	mu    sync.Mutex
	limit int64 // 0 for none
	used  int64
	spent *Error // set by the first write that did not fit; from then on nothing does
}

// take returns how many of n bytes may leave, and an error if that is not all.
// Whole says that a part is of no use.
func (b *budget) take(n int, whole bool) (int, error) {
	own, refusal := b.takeOwn(n, whole)
	if b.purse == nil || own == 0 && refusal != nil {
		return own, refusal
	}
	granted, err := b.purse.Take(own, whole)
	if err == nil {
		return granted, refusal
	}
	b.giveBack(own - granted)
	return granted, sharedRefusal(err)
}

func sharedRefusal(err error) *Error {
	denied := &Error{Rule: RuleEgress, Reason: err.Error(), Denied: true}
	if refusal, ok := errors.AsType[*shared.Refusal](err); ok {
		denied.Rule = refusal.Rule()
	}
	return denied
}

func (b *budget) giveBack(n int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.used -= int64(n)
}

func (b *budget) takeOwn(n int, whole bool) (int, error) {
	b.mu.Lock()
	if spent := b.spent; spent != nil {
		b.mu.Unlock()
		return 0, spent
	}
	left := b.limit - b.used
	if b.limit == 0 || left > 0 && int64(n) <= left {
		b.used += int64(n)
		b.mu.Unlock()
		return n, nil
	}
	if whole || left < 0 {
		left = 0
	}
	spent := &Error{Rule: RuleEgress, Reason: fmt.Sprintf("the egress budget of %d bytes is used up", b.limit), Denied: true}
	b.used, b.spent = b.used+left, spent
	b.mu.Unlock()
	if b.onLimit != nil {
		b.onLimit(spent.Reason)
	}
	return int(left), spent
}

// write passes to send as much of p as may leave.
func (b *budget) write(p []byte, whole bool, send func([]byte) (int, error)) (int, error) {
	granted, refusal := b.take(len(p), whole)
	if granted == 0 && refusal != nil {
		return 0, refusal
	}
	n, err := send(p[:granted])
	if n < granted {
		if b.giveBack(granted - n); b.purse != nil {
			b.purse.Return(granted - n)
		}
	}
	if refusal != nil {
		return n, refusal
	}
	return n, err
}

func (b *budget) refusal() *Error {
	if b.purse != nil {
		if err := b.purse.Closed(); err != nil {
			return sharedRefusal(err)
		}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.spent
}

// SetEgress changes the budget; 0 lifts it. What has left so far counts against the new one.
// A budget that is raised after it ran out calls OnLimit again when it runs out again.
func (c *Client) SetEgress(limit int64) {
	b := &c.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	if limit == 0 || limit > max(b.limit, b.used) {
		b.spent = nil
	}
	b.limit = limit
}

// Sent returns how many bytes have left.
func (c *Client) Sent() int64 {
	c.budget.mu.Lock()
	defer c.budget.mu.Unlock()
	return c.budget.used
}

// CountSent counts bytes that left before a snapshot.
func (c *Client) CountSent(n int64) {
	c.budget.mu.Lock()
	defer c.budget.mu.Unlock()
	c.budget.used += n
}
