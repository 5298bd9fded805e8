package budget

import (
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"
)

const (
	// MaxHolders is how many sandboxes can run under one budget.
	MaxHolders = 10_000

	// A slice of egress doubles with what its holder has sent, between these.
	firstBytes, mostBytes = 16 << 10, 4 << 20
	// No slice is more than this part of an even share of what is left.
	sliceDivisor = 4
	leastTime    = 200 * time.Millisecond
	reportEvery  = 5 * time.Second
	// perHolder lengthens reports and slices of time, so that a crowd makes no more work than a few dozen.
	perHolder = 50 * time.Millisecond
)

// Ledger is the state of one budget. What is used and what is held never add up to more egress than its limit,
// unless that is lowered. It is not safe for concurrent use, and is stored as JSON.
type Ledger struct {
	ID     string `json:"id"`
	Name   string `json:"name"`
	Family bool   `json:"family,omitempty"` // it denies, and ends nothing
	Limits Limits `json:"limits"`

	Used    Amounts `json:"used"`
	Started int     `json:"started"`
	// Short marks what a sandbox has needed and could not get, although a remainder may be left.
	Short   [Sandboxes]bool   `json:"short"`
	Holders map[string]Holder `json:"holders,omitempty"` // by the sandbox's id
}

// Holder is one sandbox in a ledger. Its amounts count from when it joined, so a request that is repeated changes nothing.
type Holder struct {
	Seq     uint64  `json:"seq"`
	Charged Amounts `json:"charged"`
	// Ceiling is how far its use may go before it must ask again. What lies between the two is held.
	Ceiling Amounts `json:"ceiling"`
	Counted bool    `json:"counted,omitempty"`
	Running bool    `json:"running,omitempty"` // its clock is
	Left    bool    `json:"left,omitempty"`
}

func (h Holder) held(k Kind) int64 { return h.Ceiling[k] - h.Charged[k] }

// Step is how far a sandbox has come.
type Step int

// The steps.
const (
	Waiting   Step = iota // it does not count as a start yet
	Starting              // it counts, if there is room
	Started               // it counts in any case
	Ended                 // it gives back what it holds
	Withdrawn             // likewise, and its start, which never happened
)

// Request is a sandbox's report to a ledger, and what it needs.
type Request struct {
	Seq  uint64 // rises with each
	Step Step
	// Used is all that it has used since it joined. Keep is the ceiling that it may still be counting on; the rest comes back.
	Used, Keep Amounts
	// Tokens are to be set aside for a call, and Bytes are to be written.
	Tokens, Bytes int64
	Running       bool
	// Insist says that it has waited long enough for the slices of others, which are then taken as used:
	// those of egress if it asks for Bytes, and otherwise those of time.
	Insist bool
}

// Reply is a ledger's answer.
type Reply struct {
	Name    string
	Family  bool
	Limits  Limits
	Ceiling Amounts
	Spent   [Sandboxes]bool
	// Full says why a sandbox that is Starting is one too many.
	Full string
	// Wait marks what is needed, but held by others, who may give it back.
	Wait [Sandboxes]bool
	// Every is the longest time until the next request.
	Every time.Duration
	// Idle says that the sandbox only waits, and that the ledger need not be stored for it.
	Idle bool
}

// New returns a ledger of which nothing is used.
func New(name string, limits Limits) *Ledger {
	return &Ledger{ID: rand.Text(), Name: name, Limits: limits}
}

// Clone returns a copy that shares nothing with l.
func (l *Ledger) Clone() *Ledger {
	c := *l
	c.Holders = maps.Clone(l.Holders)
	return &c
}

// Spent reports what has run out. Egress that fits exactly has not, so that the last request gets its answer.
func (l *Ledger) Spent() (out [Sandboxes]bool) {
	for k, limit := range l.Limits.amounts() {
		out[k] = limit > 0 && (l.Short[k] || l.Used[k] > limit || l.Used[k] == limit && Kind(k) != Egress)
	}
	return out
}

// Held returns what is leased out or set aside.
func (l *Ledger) Held() (sum Amounts) {
	for _, h := range l.Holders {
		for k := range Sandboxes {
			sum[k] = bounded(sum[k] + h.held(k))
		}
	}
	return sum
}

// Running returns how many sandboxes have started and not ended.
func (l *Ledger) Running() (n int) {
	for _, h := range l.Holders {
		if h.Counted && !h.Left {
			n++
		}
	}
	return n
}

// Refuses says why no further sandbox may start, or returns nil.
func (l *Ledger) Refuses() *Refusal {
	if l.Family {
		return nil
	}
	out := l.Spent()
	for k, limit := range l.Limits.amounts() {
		if out[k] || limit > 0 && l.Used[k] >= limit {
			return spent(l.Name, false, Kind(k), limit)
		}
	}
	full := &Refusal{Budget: l.Name, Kind: Sandboxes}
	switch limits := l.Limits; {
	case limits.Sandboxes > 0 && l.Started >= limits.Sandboxes:
		full.Reason = fmt.Sprintf("the budget %s has started all of its sandboxes, %d", l.Name, limits.Sandboxes)
	case limits.AtOnce > 0 && l.Running() >= limits.AtOnce:
		full.Reason = fmt.Sprintf("the budget %s has as many sandboxes running as it allows at once, %d", l.Name, limits.AtOnce)
	default:
		return nil
	}
	return full
}

// SetLimits keeps what has been used. The caller rings every holder.
func (l *Ledger) SetLimits(limits Limits) {
	was := l.Limits.amounts()
	for k, limit := range limits.amounts() {
		l.Short[k] = l.Short[k] && limit > 0 && limit <= was[k]
	}
	l.Limits = limits
}

// Reset forgets what has been used. The caller rings every holder.
func (l *Ledger) Reset() { l.Used, l.Started, l.Short = Amounts{}, 0, [Sandboxes]bool{} }

// Everyone returns the holders that have not left.
func (l *Ledger) Everyone() []string { return l.holders(func(Holder) bool { return true }) }

func (l *Ledger) holders(match func(Holder) bool) (ids []string) {
	for id, h := range l.Holders {
		if !h.Left && match(h) {
			ids = append(ids, id)
		}
	}
	return ids
}

// Forfeit takes all that a sandbox holds as used, since it may have been. It is not charged again if it reports later.
func (l *Ledger) Forfeit(id string) {
	for k := range Sandboxes {
		l.forfeit(id, k)
	}
}

func (l *Ledger) forfeit(id string, k Kind) {
	if h := l.Holders[id]; h.held(k) > 0 {
		// A call's bound on its answer can be any number.
		l.Used[k] = max(l.Used[k], min(l.Used[k]+h.held(k), l.Limits.amounts()[k]))
		h.Charged[k] = h.Ceiling[k]
		l.Holders[id] = h
	}
}

// Drop forgets a sandbox that will make no more requests. What it still holds is forfeited.
func (l *Ledger) Drop(id string) {
	l.Forfeit(id)
	delete(l.Holders, id)
}

var errStale = errors.New("a later request of the sandbox has overtaken this one")

// Draw answers a request of the sandbox id. A slice of time is about timeSlice long at most.
// Ring names the sandboxes that must now report, and give back what they can spare.
func (l *Ledger) Draw(id string, r Request, timeSlice time.Duration) (reply Reply, ring []string, _ error) {
	h, known := l.Holders[id]
	if r.Seq <= h.Seq || h.Left {
		return Reply{}, nil, errStale
	} else if !known && len(l.Holders) >= MaxHolders {
		return Reply{}, nil, fmt.Errorf("%d sandboxes are under it, which is all that a budget can have", MaxHolders)
	} else if l.Holders == nil {
		l.Holders = map[string]Holder{}
	}
	was, wasSpent := h, l.Spent()
	l.charge(&h, r)
	refusal := l.count(&h, r.Step)
	l.Holders[id] = h
	reply.Ceiling = h.Ceiling
	if refusal == nil && !h.Left {
		d := &drawing{Ledger: l, id: id, Request: r, reply: &reply}
		d.tokens()
		d.egress()
		d.time(timeSlice)
		ring = d.ring
	}
	reply.Name, reply.Family, reply.Limits, reply.Spent = l.Name, l.Family, l.Limits, l.Spent()
	if reply.Every = reportEvery + perHolder*time.Duration(len(l.Holders)); reply.Spent != wasSpent {
		ring = l.Everyone()
	}
	reply.Idle = known && reply.Wait[Tokens] && reply.Spent == wasSpent && l.onlyOlder(was, l.Holders[id])
	if refusal != nil && refusal.Kind == Sandboxes {
		reply.Full = refusal.Reason
	} else if refusal != nil {
		reply.Spent[refusal.Kind] = true
	}
	return reply, slices.DeleteFunc(ring, func(other string) bool { return other == id }), nil
}

// onlyOlder reports whether nothing but time has passed for a holder, which its next request tells again.
func (l *Ledger) onlyOlder(was, now Holder) bool {
	if now.Seq, now.Charged[Time] = was.Seq, was.Charged[Time]; l.Limits.Time == 0 {
		now.Ceiling[Time] = was.Ceiling[Time]
	}
	return now == was
}

func (l *Ledger) charge(h *Holder, r Request) {
	h.Seq, h.Running, h.Left = r.Seq, r.Running, r.Step >= Ended
	for k, limit := range l.Limits.amounts() {
		used, keep := max(bounded(r.Used[k]), h.Charged[k]), bounded(r.Keep[k])
		if limit == 0 || h.Left {
			keep = 0
		} else if Kind(k) != Tokens { // a call may have been in flight before there was a limit
			keep = min(keep, h.Ceiling[k])
		}
		l.Used[k] = bounded(l.Used[k] + used - h.Charged[k])
		h.Charged[k], h.Ceiling[k] = used, max(keep, used)
	}
}

func (l *Ledger) count(h *Holder, step Step) *Refusal {
	switch {
	case step == Withdrawn && h.Counted:
		h.Counted, l.Started = false, max(l.Started-1, 0)
	case step == Withdrawn, step == Waiting, h.Counted:
	default:
		if step == Starting {
			if refusal := l.Refuses(); refusal != nil {
				return refusal
			}
		}
		h.Counted = true
		l.Started++
	}
	return nil
}

// drawing is the part of a Draw that leases.
type drawing struct {
	*Ledger
	Request
	id    string
	reply *Reply
	ring  []string
}

// free returns what is neither used nor held.
func (d *drawing) free(k Kind) int64 { return d.Limits.amounts()[k] - d.Ledger.Used[k] - d.Held()[k] }

func (d *drawing) grant(k Kind, n int64) {
	h := d.Holders[d.id]
	h.Ceiling[k] = bounded(h.Ceiling[k] + bounded(n))
	d.Holders[d.id], d.reply.Ceiling[k] = h, h.Ceiling[k]
}

// recall waits for the others that match, and reports whether there are any. Otherwise k has run out.
func (d *drawing) recall(k Kind, match func(Holder) bool) bool {
	others := slices.DeleteFunc(d.holders(match), func(id string) bool { return id == d.id })
	if insists := d.Insist && (k == Egress) == (d.Bytes > 0); len(others) > 0 && !insists {
		d.ring, d.reply.Wait[k] = append(d.ring, others...), true
		return true
	}
	for _, id := range others {
		d.forfeit(id, k)
	}
	d.Short[k] = true
	return false
}

// tokens admits a call while any are free, so all calls together overrun the limit by no more than one of them.
func (d *drawing) tokens() {
	switch {
	case d.Tokens <= 0 || d.Limits.Tokens == 0 || d.Spent()[Tokens]:
	case d.free(Tokens) > 0:
		d.grant(Tokens, d.Tokens)
	default:
		d.reply.Wait[Tokens] = true
	}
}

func (d *drawing) egress() {
	h := d.Holders[d.id]
	// It may have been charged for more than it has sent.
	need := bounded(d.Request.Used[Egress]) + bounded(d.Bytes) - h.Ceiling[Egress]
	if d.Bytes <= 0 || need <= 0 || d.Limits.Egress == 0 || d.Spent()[Egress] {
		return
	}
	if free := d.free(Egress); free >= need {
		share := free / int64(sliceDivisor*len(d.Holders))
		d.grant(Egress, max(need, min(share, max(h.Charged[Egress], firstBytes), mostBytes)))
	} else if !d.recall(Egress, func(other Holder) bool { return other.held(Egress) > 0 }) {
		d.grant(Egress, free)
	}
}

func (d *drawing) time(most time.Duration) {
	if !d.Request.Running && d.Step != Starting || d.Limits.Time == 0 || d.Spent()[Time] {
		return
	}
	crowd := perHolder * time.Duration(len(d.Holders))
	share := (d.Limits.Time - time.Duration(d.Ledger.Used[Time])) / time.Duration(sliceDivisor*len(d.Holders))
	fair := int64(max(min(share, most+2*crowd), leastTime+crowd/5))
	h, free := d.Holders[d.id], d.free(Time)
	hoards := func(other Holder) bool { return other.held(Time) > 2*fair || !other.Running && other.held(Time) > 0 }
	switch {
	case h.held(Time) > 2*fair: // it stays held until the sandbox has said that it keeps less
		d.reply.Ceiling[Time] = h.Charged[Time] + fair
	case free <= 0 && h.held(Time) == 0 && d.Request.Running:
		d.recall(Time, hoards)
	case h.held(Time) < fair*3/4:
		if d.grant(Time, min(fair-h.held(Time), free)); free < 2*fair {
			d.ring = append(d.ring, d.holders(hoards)...)
		}
	}
}
