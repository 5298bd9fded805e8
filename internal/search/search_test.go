package search

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"math/rand/v2"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/evidence"
	"github.com/zariba-sandbox/zariba/internal/export/exporttest"
	"github.com/zariba-sandbox/zariba/internal/query"
)

var epoch = time.Unix(1_700_000_000, 0).UTC()

// fakeLog is a log in memory, whose positions count blocks.
type fakeLog struct {
	id     string
	blocks [][]*event.Event
	events uint64
	now    time.Time
	open   bool
	broken error // after the last block
	reads  int   // of blocks
	index  Index
}

// grow adds blocks whose times often tie, and sometimes step back.
func (f *fakeLog) grow(r *rand.Rand, blocks int) {
	for range blocks {
		var block []*event.Event
		for range 1 + r.IntN(6) {
			f.now, f.events = f.now.Add(time.Duration(r.IntN(3))*time.Second), f.events+1
			e := &event.Event{Seq: f.events, Sandbox: f.id, Time: f.now, Kind: event.FileOpen, File: &event.File{Path: "/f"}}
			if r.IntN(10) == 0 {
				e.Time = e.Time.Add(-7 * time.Second)
			}
			if r.IntN(4) == 0 {
				e.Kind, e.File, e.Net = event.NetClose, nil, &event.Net{Host: fmt.Sprint("h", r.IntN(5)), Sent: r.Uint64N(100)}
			}
			block = append(block, e)
		}
		f.blocks = append(f.blocks, block)
	}
}

func (f *fakeLog) read(from evidence.Position, visit func(Block) error) (bool, error) {
	for i, block := range f.blocks[from.Size:] {
		f.reads++
		if err := visit(Block{block, evidence.Position{Size: from.Size + int64(i) + 1, Events: block[len(block)-1].Seq}, 100}); err != nil {
			return false, err
		}
	}
	return f.open, f.broken
}

type fakeFleet []*fakeLog

func newFleet(r *rand.Rand, logs, blocks int) (all fakeFleet) {
	for i := range logs {
		f := &fakeLog{id: fmt.Sprint("s", i), now: epoch.Add(time.Duration(r.IntN(300)) * time.Second)}
		f.grow(r, r.IntN(blocks))
		all = append(all, f)
	}
	return all
}

// logs describes them as a hub does, or with nothing known.
func (all fakeFleet) logs(hub bool) (logs []*Log) {
	for _, f := range all {
		l := &Log{Origin: &event.Origin{ID: f.id, Name: "n" + f.id, Labels: map[string]string{"team": "web"}}, Read: f.read}
		if hub {
			l.Index, l.Counted, l.Events, l.Open = &f.index, true, f.events, f.open
			if events := slices.Concat(f.blocks...); len(events) > 0 {
				byTime := func(a, b *event.Event) int { return a.Time.Compare(b.Time) }
				l.First, l.Last = slices.MinFunc(events, byTime).Time, slices.MaxFunc(events, byTime).Time
			}
		}
		logs = append(logs, l)
	}
	return logs
}

func (all fakeFleet) reads() (n int) {
	for _, f := range all {
		n, f.reads = n+f.reads, 0
	}
	return n
}

// asked is a query, with its meaning in Go.
type asked struct {
	where        []string
	since, until time.Time
}

func randomQuestion(r *rand.Rand) (a asked) {
	if r.IntN(2) == 0 {
		a.where = []string{`kind == "net.close"`}
	}
	if r.IntN(2) == 0 {
		a.since = epoch.Add(time.Duration(r.IntN(300)) * time.Second)
	}
	if r.IntN(2) == 0 {
		a.until = epoch.Add(time.Duration(300+r.IntN(300)) * time.Second)
	}
	return a
}

func (a asked) query(t testing.TB) *Query {
	t.Helper()
	q, err := NewQuery(a.where, a.since, a.until)
	if err != nil {
		t.Fatal(err)
	}
	return q
}

func (a asked) want(all fakeFleet) (found []Found) {
	for _, f := range all {
		at := int64(math.MinInt64)
		for _, e := range slices.Concat(f.blocks...) {
			at = max(at, e.Time.UnixNano())
			if (a.where == nil || e.Net != nil) && !e.Time.Before(a.since) && (a.until.IsZero() || e.Time.Before(a.until)) {
				found = append(found, Found{Event: e, key: Key{at, f.id, e.Seq}})
			}
		}
	}
	slices.SortFunc(found, func(a, b Found) int { return a.key.compare(b.key) })
	return found
}

func same(t *testing.T, what any, got, want []Found) {
	t.Helper()
	for i := range min(len(got), len(want)) {
		if !reflect.DeepEqual(got[i].Event, want[i].Event) {
			t.Fatalf("%v: event %d is %+v, want %+v", what, i, got[i].Event, want[i].Event)
		}
	}
	if len(got) != len(want) {
		t.Fatalf("%v: %d events, want %d", what, len(got), len(want))
	}
}

func collect(ctx context.Context, q *Query, logs []*Log) (got []Found, err error) {
	err = q.Stream(ctx, Stream{Logs: func() ([]*Log, error) { return logs, nil }, Emit: func(f Found) error {
		got = append(got, f)
		return nil
	}})
	return got, err
}

func TestStreamMergesInAnyMemory(t *testing.T) {
	defer func(before int) { mergeBytes = before }(mergeBytes)
	for seed := range uint64(30) {
		r := rand.New(rand.NewPCG(seed, 1))
		all, a := newFleet(r, 6, 120), randomQuestion(r)
		mergeBytes = []int{1, 2 << 10, 16 << 10, 64 << 10, 32 << 20}[seed%5]
		got, err := collect(t.Context(), a.query(t), all.logs(seed%2 == 0))
		if err != nil {
			t.Fatal(err)
		}
		same(t, seed, got, a.want(all))
	}
}

// Without a bound, the first block of each of these logs would take 500 MB together.
func TestStreamOfManyBusyLogsStaysSmall(t *testing.T) {
	var logs []*Log
	for i := range 2000 {
		id := fmt.Sprint("s", i)
		logs = append(logs, &Log{Origin: &event.Origin{ID: id}, Read: func(from evidence.Position, visit func(Block) error) (bool, error) {
			if from.Size > 0 {
				return false, nil
			}
			block, events := string(make([]byte, 256<<10)), make([]*event.Event, 3)
			for j := range events {
				events[j] = &event.Event{Seq: uint64(j + 1), Time: epoch.Add(time.Duration(j)), Reason: block[j:][:8]}
			}
			return false, visit(Block{events, evidence.Position{Size: 1, Events: 3}, len(block)})
		}})
	}
	var memory runtime.MemStats
	n := 0
	err := asked{}.query(t).Stream(t.Context(), Stream{Logs: func() ([]*Log, error) { return logs, nil }, Emit: func(Found) error {
		if n++; n == 1 {
			runtime.GC()
			runtime.ReadMemStats(&memory)
		}
		return nil
	}})
	if err != nil || n != 6000 || memory.HeapAlloc > 64<<20 {
		t.Errorf("%d events in %d MB: %v", n, memory.HeapAlloc>>20, err)
	}
}

func TestFollowGivesEachEventOnce(t *testing.T) {
	for _, hub := range []bool{false, true} {
		r := rand.New(rand.NewPCG(1, 2))
		all, rounds := newFleet(r, 3, 9), 0
		for _, f := range all {
			f.open = true
		}
		var got []Found
		err := asked{}.query(t).Stream(t.Context(), Stream{
			Fixed: true, Logs: func() ([]*Log, error) { return all.logs(hub), nil },
			Emit: func(f Found) error { got = append(got, f); return nil },
			Follow: func(context.Context) error {
				if rounds++; rounds == 3 {
					all = append(all, &fakeLog{id: "late", now: epoch, open: true})
				} else if rounds > 20 {
					return errors.New("it goes on after every log has ended")
				}
				for _, f := range all {
					if f.open {
						f.grow(r, r.IntN(3))
						f.open = rounds < 8
					}
				}
				return nil
			},
		})
		if err != nil {
			t.Fatal(err)
		}
		slices.SortStableFunc(got, func(a, b Found) int { return a.key.compare(b.key) })
		same(t, hub, got, asked{}.want(all))
	}
}

func TestPagesHaveEachEventOnce(t *testing.T) {
	for seed := range uint64(24) {
		r := rand.New(rand.NewPCG(seed, 3))
		all, a := newFleet(r, 4, 260), randomQuestion(r)
		page, want := Page{Size: 20 + r.IntN(200), NewestFirst: seed%2 == 0}, a.want(all)
		if page.NewestFirst {
			slices.Reverse(want)
		}
		if seed%3 == 0 {
			page.Deadline = epoch // every page is out of time
		}
		var got []Found
		for pages := 0; pages == 0 || page.Token != ""; pages++ {
			found, next, err := a.query(t).Page(t.Context(), all.logs(true), page)
			if err != nil || len(found) > page.Size || pages > 2000 || page.Deadline.IsZero() && next != "" && len(found) < page.Size {
				t.Fatalf("seed %d: page %d has %d of %d events: %v", seed, pages, len(found), page.Size, err)
			}
			got, page.Token = append(got, found...), next
		}
		same(t, seed, got, want)
	}
}

func TestPagesOfLargeEventsAreShort(t *testing.T) {
	all := newFleet(rand.New(rand.NewPCG(1, 4)), 3, 30)
	for i, f := range (asked{}).want(all) {
		f.Event.Reason = strings.Repeat("x", i%3*(pageBytes/5))
	}
	var got []Found
	for page := (Page{Size: 1000}); got == nil || page.Token != ""; {
		found, next, err := asked{}.query(t).Page(t.Context(), all.logs(true), page)
		if err != nil || len(found) == 0 || len(found) > 7 {
			t.Fatalf("%d events: %v", len(found), err)
		}
		got, page.Token = append(got, found...), next
	}
	same(t, "large", got, asked{}.want(all))
}

func TestTheIndexSparesReading(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 5))
	all := newFleet(r, 1, 1)
	all[0].grow(r, 20*segmentBlocks)
	for _, c := range []struct {
		asked
		most int
	}{{asked{}, 22 * segmentBlocks}, {asked{}, segmentBlocks}, {asked{where: []string{`kind == "finding"`}}, 0}} {
		if _, _, err := c.query(t).Page(t.Context(), all.logs(true), Page{Size: 10, NewestFirst: true}); err != nil {
			t.Fatal(err)
		}
		if n := all.reads(); n > c.most {
			t.Errorf("%v read %d blocks, want %d at most", c.where, n, c.most)
		}
	}
	late := asked{since: all[0].now.Add(-10 * time.Second)}
	got, err := collect(t.Context(), late.query(t), all.logs(true))
	if same(t, "late", got, late.want(all)); err != nil || all.reads() > segmentBlocks {
		t.Errorf("a stream of the last seconds read too much: %v", err)
	}
}

func FuzzPageToken(f *testing.F) {
	f.Add(new(Page).token(Key{5, "s1", 7}), false)
	f.Add("AAAA", true)
	all := newFleet(rand.New(rand.NewPCG(1, 6)), 2, 9)
	f.Fuzz(func(t *testing.T, token string, newest bool) {
		if _, _, err := (asked{}).query(t).Page(t.Context(), all.logs(true), Page{Size: 3, Token: token, NewestFirst: newest}); err != nil && !errors.Is(err, ErrToken) {
			t.Error(err)
		}
	})
}

func tally(t *testing.T, a asked, g Grouping) *Tally {
	t.Helper()
	g.MaxBytes = cmp.Or(g.MaxBytes, 1<<20)
	made, err := a.query(t).Tally(g, epoch.Add(1500*time.Second))
	if err != nil {
		t.Fatal(err)
	}
	return made
}

func TestCountsAreExactWhileLogsGrowAndTheRangeMoves(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 7))
	all, cache := newFleet(r, 5, 150), new(Cache)
	for round := range 80 {
		all[r.IntN(len(all))].grow(r, r.IntN(9))
		a, g := randomQuestion(r), Grouping{By: []string{"net.host"}, Sum: "net.sent", Top: 3}
		if round%2 == 0 && !a.since.IsZero() {
			g.Step, a.since = 10*time.Second, a.since.Truncate(10*time.Second)
		}
		want, inFirstStep := map[string]amount{}, uint64(0)
		for _, f := range a.want(all) {
			if n := f.Event.Net; n != nil {
				if want[n.Host] = want[n.Host].plus(amount{1, int64(n.Sent)}); f.Event.Time.Sub(a.since) < g.Step {
					inFirstStep++
				}
			}
		}
		direct, err := tally(t, a, g).Count(t.Context(), all.logs(false))
		cached, cacheErr := cache.Count(t.Context(), tally(t, a, g), all.logs(true), time.Time{})
		if err != nil || cacheErr != nil || !reflect.DeepEqual(direct, cached) || direct.All != len(want) || len(direct.Groups) != min(3, len(want)) {
			t.Fatalf("round %d: %v, %v\n%+v\n%+v\n%v", round, err, cacheErr, direct, cached, want)
		}
		for _, group := range direct.Groups {
			if (amount{group.Count, group.Sum}) != want[group.Keys[0]] {
				t.Fatalf("round %d: got %+v, want %v", round, group, want)
			}
			delete(want, group.Keys[0])
		}
		for _, rest := range want {
			if rest.sum > direct.Groups[2].Sum {
				t.Fatalf("round %d: %v is not in the top", round, rest)
			}
		}
		if g.Step != 0 && (direct.Total.Counts[0] != inFirstStep || !direct.Start.Equal(a.since)) {
			t.Fatalf("round %d: %d in the first step from %v, want %d", round, direct.Total.Counts[0], direct.Start, inFirstStep)
		}
	}
}

func TestAskingAgainReadsOnlyWhatIsNew(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 8))
	all, cache := newFleet(r, 5, 300), new(Cache)
	count := func(deadline time.Time) *Counts {
		counts, err := cache.Count(t.Context(), tally(t, asked{}, Grouping{By: []string{"labels.team", "sandbox_name"}}), all.logs(true), deadline)
		if err != nil {
			t.Fatal(err)
		}
		return counts
	}
	if late := count(epoch); !late.Partial || all.reads() > 0 {
		t.Errorf("past its deadline it says %+v", late)
	}
	first := count(time.Time{})
	if all.reads(); first.Partial || first.Groups[0].Keys[0] != "web" || !strings.HasPrefix(first.Groups[0].Keys[1], "ns") {
		t.Errorf("got %+v", first)
	}
	if again := count(epoch); !reflect.DeepEqual(first, again) || all.reads() > 0 {
		t.Errorf("asked again, it says %+v", again)
	}
	all[0].grow(r, 1)
	if grown := count(time.Time{}); grown.Total.Count <= first.Total.Count || all.reads() != 2 { // for the index, and for the count
		t.Errorf("after one more block it says %+v", grown)
	}
}

func TestLimitsAndBadQuestions(t *testing.T) {
	all := newFleet(rand.New(rand.NewPCG(1, 9)), 3, 90)
	if _, err := tally(t, asked{}, Grouping{By: []string{"seq"}, MaxBytes: 2000}).Count(t.Context(), all.logs(false)); !errors.Is(err, ErrTooManyGroups) {
		t.Errorf("too many groups give %v", err)
	}
	if counts, err := tally(t, asked{}, Grouping{Sum: "9223372036854775807"}).Count(t.Context(), all.logs(false)); err != nil || counts.Total.Sum != math.MaxInt64 {
		t.Errorf("a sum that overflows gives %+v, %v", counts, err)
	}
	for want, g := range map[string]Grouping{
		"cannot group by": {By: []string{"http"}}, "cannot sum": {Sum: "http.host"}, "the most is 8": {By: make([]string, 9)},
		"whole seconds": {Step: time.Millisecond}, "the most is 1000": {Step: time.Second},
	} {
		if _, err := (asked{since: epoch}).query(t).Tally(g, epoch.Add(time.Hour)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v gives %v, want %q", g, err, want)
		}
	}
	if _, _, err := (asked{}).query(t).Page(t.Context(), nil, Page{Token: new(Page).token(Key{}), NewestFirst: true}); !errors.Is(err, ErrToken) {
		t.Errorf("a token for the other order gives %v", err)
	}
	ten := "[0,1,2,3,4,5,6,7,8,9].all(x, "
	costly := asked{where: []string{strings.Repeat(ten, 7) + "seq > 0" + strings.Repeat(")", 7)}}
	if _, err := collect(t.Context(), costly.query(t), all.logs(false)); !errors.Is(err, query.ErrTooCostly) {
		t.Errorf("a costly filter gives %v", err)
	}
}

func TestTroubleIsNotedOnceAndHidesNothingElse(t *testing.T) {
	defer func(before int) { mergeBytes = before }(mergeBytes)
	mergeBytes = 1
	all := newFleet(rand.New(rand.NewPCG(1, 10)), 3, 40)
	all[0].broken, all[1].broken = errors.New("torn"), fs.ErrNotExist
	q := asked{where: []string{`[true][kind == "net.close" ? 0 : 1]`}}.query(t)
	got, err := collect(t.Context(), q, all.logs(false))
	same(t, "troubled", got, asked{where: []string{"net"}}.want(all))
	if left := len(asked{}.want(all)) - len(got); err != nil || q.Trouble.Undecided != uint64(left) || q.Trouble.UnreadableLogs != 1 || q.Trouble.Unreadable[0].Sandbox != "s0" {
		t.Errorf("%d are left out, and the trouble is %+v: %v", left, q.Trouble, err)
	}
}

func TestDetachCopiesEveryField(t *testing.T) {
	e := exporttest.Full()
	copied := Found{Event: e}.detach()
	if !reflect.DeepEqual(e, copied.Event) || copied.Event.Process == e.Process || &copied.Event.Process.Argv[0] == &e.Process.Argv[0] || copied.bytes < 1500 {
		t.Errorf("got %+v", copied)
	}
}

func BenchmarkCountAgain(b *testing.B) {
	all, cache := newFleet(rand.New(rand.NewPCG(1, 11)), 100, 2000), new(Cache)
	logs := all.logs(true)
	for b.Loop() {
		t, err := asked{since: epoch}.query(b).Tally(Grouping{By: []string{"kind"}, Step: time.Minute, MaxBytes: 32 << 20}, epoch.Add(3*time.Hour))
		if err == nil {
			_, err = cache.Count(b.Context(), t, logs, time.Time{})
		}
		if err != nil {
			b.Fatal(err)
		}
	}
}
