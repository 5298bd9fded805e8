// Package search answers questions about the events of many logs: it merges them by time, gives
// them in pages and counts them. The command line and the hub both use it. It holds no log open,
// and its memory does not grow with the number of events.
//
// Events are ordered by Key. An event's place is the latest time in its log up to it, so that
// the events of one log always keep their order.
package search

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/evidence"
	"github.com/zariba-sandbox/zariba/internal/query"
)

// Block is the events of a block of a log.
type Block struct {
	Events []*event.Event // the slice is used again
	End    evidence.Position
	Bytes  int // that their strings keep in memory
}

// Source reads a log from a position, until visit returns an error, which it returns. Otherwise
// it reports whether the log may still grow. An fs.ErrNotExist means that the log has been removed.
type Source func(from evidence.Position, visit func(Block) error) (open bool, err error)

// Blocks returns a function that is to be given each event of r as it is read, and that calls visit for each block.
func Blocks(r *evidence.Reader, visit func(Block) error) func(*event.Event) error {
	var events []*event.Event
	return func(e *event.Event) error {
		if events = append(events, e); !r.Between() {
			return nil
		}
		block := Block{events, r.Position(), r.Unpacked()}
		events = events[:0]
		return visit(block)
	}
}

// errEnough stops a Source.
var errEnough = errors.New("enough has been read")

// Log is a log as it is when a question is asked.
type Log struct {
	*event.Origin
	Read Source
	// No event is earlier than First or later than Last. A zero time is no bound.
	First, Last time.Time
	// Events is how many the log has, if Counted; Open then says whether more may come.
	Events        uint64
	Counted, Open bool
	// Index is kept from one question to the next. Page and Cache need it.
	Index *Index
}

// nanos gives a time that is too far off as the earliest or the latest, and a zero one as otherwise.
func nanos(t time.Time, otherwise int64) int64 {
	if t.IsZero() {
		return otherwise
	}
	return int64(t.Sub(time.Unix(0, 0)))
}

func (l *Log) first() int64 { return nanos(l.First, math.MinInt64) }
func (l *Log) last() int64  { return nanos(l.Last, math.MaxInt64) }

// Key is an event's place among those of all logs.
type Key struct {
	Time    int64
	Sandbox string
	Seq     uint64
}

func (k Key) compare(other Key) int {
	if k.Time != other.Time {
		return cmp.Compare(k.Time, other.Time)
	}
	return cmp.Or(cmp.Compare(k.Sandbox, other.Sandbox), cmp.Compare(k.Seq, other.Seq))
}

// Found is an event that has been chosen.
type Found struct {
	Origin *event.Origin
	Event  *event.Event

	key   Key
	bytes int
}

// kinds is a set of kinds of event. Its last bit stands for those of a later release.
type kinds uint64

var kindBits = sync.OnceValue(func() map[event.Kind]kinds {
	bits := map[event.Kind]kinds{}
	for i, kind := range event.Kinds {
		bits[kind] = 1 << min(i, 63)
	}
	return bits
})

const otherKinds kinds = 1 << 63

// MaxConditions bounds the conditions of a query.
const MaxConditions = 32

// Query chooses events. It notes its trouble, and so serves one question.
type Query struct {
	Trouble Trouble

	where        []string
	filters      []*query.Filter
	kinds        kinds // that can meet the filters
	since, until int64
}

// Trouble says why an answer may lack events.
type Trouble struct {
	Undecided    uint64 // events on which an expression failed
	FirstFailure error
	// Unreadable has the first few of the logs that could not be read to their end.
	Unreadable     []*LogError
	UnreadableLogs uint64
}

// LogError says why a log could not be read.
type LogError struct {
	Sandbox string // empty if Err names it
	Err     error
}

// Error implements error.
func (e *LogError) Error() string {
	if e.Sandbox == "" {
		return e.Err.Error()
	}
	return fmt.Sprintf("the log of sandbox %s is not intact: %v", e.Sandbox, e.Err)
}

// NewQuery chooses the events from since and before until that meet all the CEL conditions. A zero time is no bound.
func NewQuery(where []string, since, until time.Time) (*Query, error) {
	q := &Query{where: where, kinds: ^kinds(0), since: nanos(since, math.MinInt64), until: nanos(until, math.MaxInt64)}
	if len(where) > MaxConditions {
		return nil, fmt.Errorf("there are %d conditions, and the most is %d; join some with &&", len(where), MaxConditions)
	}
	if !since.IsZero() && !until.IsZero() && !since.Before(until) {
		return nil, fmt.Errorf("the range of time is empty: %s is not before %s", since.Format(time.RFC3339), until.Format(time.RFC3339))
	}
	for _, expression := range where {
		filter, err := query.Compile(expression)
		if err != nil {
			return nil, err
		}
		q.filters = append(q.filters, filter)
		for kind, bit := range kindBits() {
			if bit != otherKinds && !filter.Admits(kind) {
				q.kinds &^= bit
			}
		}
	}
	return q, nil
}

// Admits reports whether an event of this kind may be chosen.
func (q *Query) Admits(kind event.Kind) bool {
	return q.kinds&cmp.Or(kindBits()[kind], otherKinds) != 0
}

// overlaps reports whether the query wants some of the time from first to last.
func (q *Query) overlaps(first, last int64) bool { return last >= q.since && first < q.until }

// wants reports whether a log may have something for the query now.
func (q *Query) wants(l *Log) bool {
	return q.overlaps(l.first(), l.last()) && (!l.Counted || l.Events > 0)
}

// Match reports whether e is chosen, and notes in t if that cannot be told. An error ends the question.
func (q *Query) Match(ctx context.Context, e *event.Event, t *Trouble) (bool, error) {
	if at := e.Time.UnixNano(); !q.overlaps(at, at) {
		return false, nil
	}
	for _, filter := range q.filters {
		if err := ctx.Err(); err != nil { // a filter can take long
			return false, err
		}
		if met, err := filter.Match(e); !met {
			return false, t.failed(e, err)
		}
	}
	return true, nil
}

// failed notes that an expression has failed on e. It returns the error if that is too grave to go on.
func (t *Trouble) failed(e *event.Event, err error) error {
	switch {
	case err == nil:
	case errors.Is(err, query.ErrTooCostly):
		return fmt.Errorf("at event %d of sandbox %s: %w", e.Seq, e.Sandbox, err)
	default:
		if t.Undecided++; t.FirstFailure == nil {
			t.FirstFailure = fmt.Errorf("event %d of sandbox %s: %w", e.Seq, e.Sandbox, err)
		}
	}
	return nil
}

// maxUnreadable is how many such logs are named.
const maxUnreadable = 20

// read calls l.Read. It notes a log that cannot be read as trouble, so that one does not hide
// the others. Its errors are those of ctx and of visit, but for errEnough.
func (t *Trouble) read(ctx context.Context, l *Log, from evidence.Position, visit func(Block) error) (state readState, err error) {
	open, readErr := l.Read(from, func(b Block) error {
		if err = ctx.Err(); err == nil {
			err = visit(b)
		}
		return err
	})
	switch {
	case errors.Is(err, errEnough):
		return stopped, nil
	case err != nil:
		return stopped, err
	case readErr != nil && ctx.Err() != nil:
		return stopped, ctx.Err()
	case readErr == nil && open:
		return caughtUp, nil
	case readErr == nil, errors.Is(readErr, fs.ErrNotExist):
	case !slices.ContainsFunc(t.Unreadable, func(e *LogError) bool { return e.Sandbox == l.ID }):
		if t.UnreadableLogs++; len(t.Unreadable) < maxUnreadable {
			t.Unreadable = append(t.Unreadable, &LogError{l.ID, readErr})
		}
	}
	return ended, nil
}

// readState says how a reading has ended.
type readState int

const (
	stopped  readState = iota // by its visitor
	caughtUp                  // more may be written
	ended                     // nothing more can be read
)
