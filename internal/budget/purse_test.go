package budget

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/zariba-sandbox/zariba/internal/state"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t testing.TB, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func refused(t *testing.T, err error, kind Kind, rule string) {
	t.Helper()
	if r, ok := errors.AsType[*Refusal](err); !ok || r.Kind != kind || r.Rule() != rule {
		t.Fatalf("want a refusal of %v by %s, got %v", kind, rule, err)
	}
}

func under(t testing.TB, shares ...Share) *Purse {
	p, id := NewPurse(0, 0), state.NewID()
	for _, s := range shares {
		check(t, p.Add(s.Dir, s.Name, false, s.Join(id)))
	}
	t.Cleanup(func() { _ = p.Close(true) }) // the ledger may be gone
	return p
}

func started(t testing.TB, shares ...Share) *Purse {
	p := under(t, shares...)
	check(t, p.Admit())
	return p
}

// kill leaves what a warden does that gets SIGKILL.
func kill(p *Purse) {
	p.Stop()
	p.workers.Wait()
	for _, a := range p.all() {
		a.close()
	}
}

func everything(string) bool { return true }

func ends(t *testing.T, p *Purse) error {
	t.Helper()
	select {
	case <-p.Ended():
	case <-time.After(time.Minute):
		t.Fatal("the sandbox does not end")
	}
	return p.Err()
}

func TestManyWardensSendExactlyTheBudget(t *testing.T) {
	for seed := range uint64(6) {
		random := rand.New(rand.NewPCG(seed, 1))
		limit := 1<<20 + random.Int64N(8<<20)
		tight, wide := must(Create(t.TempDir(), "tight", Limits{Egress: limit})), must(Create(t.TempDir(), "wide", Limits{Egress: 2 * limit}))
		idle, dead := started(t, tight), started(t, tight)
		var sent atomic.Int64
		sent.Add(int64(must(idle.Take(1, false))))
		forfeited := int64(0)
		if seed%2 == 1 {
			sent.Add(int64(must(dead.Take(1, false))))
			forfeited = firstBytes - 1
			kill(dead)
		}
		var purses []*Purse
		for i := range 8 {
			purses = append(purses, started(t, [][]Share{{tight}, {tight, wide}, {wide, tight}}[i%3]...))
		}
		var writers sync.WaitGroup
		for i := range 24 {
			random, p := rand.New(rand.NewPCG(seed, uint64(i))), purses[i%len(purses)]
			writers.Go(func() {
				for range limit {
					n, err := p.Take(1+random.IntN(32<<10), false)
					if sent.Add(int64(n)); err != nil {
						return
					}
				}
			})
		}
		writers.Wait()
		for _, p := range append(purses, idle) {
			refused(t, ends(t, p), Egress, "budget:tight")
			check(t, p.Close(true))
		}
		// The last write may find its other budget's slice too short for the remainder.
		if l, got := must(tight.Read()), sent.Load(); got > limit || got < limit-forfeited-32<<10 || l.Used[Egress] != got+forfeited {
			t.Fatalf("seed %d: %d bytes of %d were sent, and the ledger is %+v", seed, got, limit, l)
		}
	}
}

func TestCallsAtOnceOverrunByOneAtMost(t *testing.T) {
	const limit, most = 5000, 300
	s := must(Create(t.TempDir(), "g", Limits{Tokens: limit}))
	var used atomic.Int64
	var callers sync.WaitGroup
	purses := []*Purse{started(t, s), started(t, s), started(t, s), started(t, s)}
	for i := range 32 {
		random, p := rand.New(rand.NewPCG(7, uint64(i))), purses[i%len(purses)]
		callers.Go(func() {
			for p.Reserve(t.Context(), most) == nil {
				n := 1 + random.Int64N(most)
				used.Add(n)
				p.Settle(most, uint64(n))
			}
		})
	}
	callers.Wait()
	for _, p := range purses {
		refused(t, ends(t, p), Tokens, "budget:g")
		check(t, p.Close(true))
	}
	if got := used.Load(); got < limit || got >= limit+most || must(s.Read()).Used[Tokens] != got {
		t.Fatalf("%d tokens were used, and the ledger is %+v", got, must(s.Read()))
	}
}

func TestAKilledWardenIsChargedWhatItHeld(t *testing.T) {
	s := must(Create(t.TempDir(), "g", Limits{Tokens: 1000, AtOnce: 2}))
	first, second := started(t, s), started(t, s)
	refused(t, under(t, s).Admit(), Sandboxes, "budget:g")
	check(t, first.Reserve(t.Context(), 600), second.Reserve(t.Context(), 600))
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	refused(t, second.Reserve(ctx, 1), Tokens, "budget:g")
	second.Settle(600, 100)
	kill(first)
	check(t, second.Refresh(everything), started(t, s).Reserve(t.Context(), 1))
	if l := must(s.Read()); l.Used[Tokens] != 700 || l.Held()[Tokens] != 1 || l.Started != 3 || l.Running() != 2 {
		t.Fatalf("got %+v", l)
	}
}

func TestARefusedStartCountsNowhere(t *testing.T) {
	wide, one := must(Create(t.TempDir(), "wide", Limits{Sandboxes: 9})), must(Create(t.TempDir(), "one", Limits{Sandboxes: 1}))
	first, second := started(t, wide, one), under(t, wide, one)
	refused(t, second.Admit(), Sandboxes, "budget:one")
	check(t, second.Close(false), first.Refresh(everything), first.Err())
	if l := must(wide.Read()); l.Started != 1 {
		t.Fatalf("got %+v", l)
	}
}

func TestAFamilysPoolDeniesAndEndsNothing(t *testing.T) {
	parent := NewPurse(0, 100)
	defer parent.Close(true)
	check(t, parent.Admit(), parent.Reserve(t.Context(), 50))
	must(parent.Take(300, false))
	s := must(CreateFamily(t.TempDir(), "p", Limits{Tokens: 50, Egress: 1000}))
	check(t, parent.Add(s.Dir, s.Name, true, s.Join(idOf(1))), parent.Refresh(everything))
	child, denials := under(t, s), 0
	child.OnDenied = func(*Refusal) { denials++ }
	check(t, child.Admit())
	if held := must(s.Read()).Held(); held[Tokens] != 50 {
		t.Fatalf("the call in flight holds %v", held)
	}
	parent.Settle(50, 50)
	refused(t, child.Reserve(t.Context(), 1), Tokens, "limits.tokens")
	for _, want := range []int{600, 0} {
		n, err := child.Take(700, false)
		if refused(t, err, Egress, "limits.egress"); n != want {
			t.Fatalf("%d bytes may leave, want %d", n, want)
		}
	}
	check(t, s.Edit(func(l *Ledger) error {
		l.SetLimits(Limits{Egress: 1700})
		return nil
	}), child.Refresh(everything), child.Reserve(t.Context(), 1), child.Err(), parent.Err())
	if must(child.Take(700, true)) != 700 || denials != 2 {
		t.Fatalf("%d denials were announced", denials)
	}
}

func TestALostLedgerFailsClosedAndARemovedOneFrees(t *testing.T) {
	edit := func(old, now string) func(Labels, Share) error {
		return func(_ Labels, s Share) error {
			path := filepath.Join(s.Dir, ledgerFile)
			return os.WriteFile(path, bytes.Replace(must(os.ReadFile(path)), []byte(old), []byte(now), 1), 0o600)
		}
	}
	for _, c := range []struct {
		harm func(Labels, Share) error
		want string
	}{
		{edit(`"egress":1`, `"egress":9`), "it is damaged"},
		{edit(`"version":1`, `"version":2`), "a later release"},
		{func(_ Labels, s Share) error { return os.Truncate(filepath.Join(s.Dir, ledgerFile), 0) }, "it is damaged"},
		{func(_ Labels, s Share) error { return os.Remove(filepath.Join(s.Dir, ledgerFile)) }, "no such file"},
		{func(b Labels, _ Share) error { return os.RemoveAll(b.dir) }, "no such file"},
		{Labels.Remove, ""},
	} {
		labels := LabelsIn(t.TempDir())
		check(t, labels.Set("k=v", func(l *Limits) error {
			l.Egress = 1
			return nil
		}))
		s := must(labels.List())[0]
		p := started(t, s)
		check(t, c.harm(labels, s))
		n, err := p.Take(5, false)
		if c.want == "" && (n != 5 || err != nil || p.Err() != nil || len(must(labels.List())) > 0) {
			t.Fatalf("after the removal: %d, %v, %v", n, err, p.Err())
		} else if c.want != "" && (n != 0 || !strings.Contains(fmt.Sprint(err), c.want) || !strings.Contains(ends(t, p).Error(), c.want)) {
			t.Fatalf("want %q, got %d, %v", c.want, n, err)
		}
	}
}

// fakeHub keeps a ledger in memory, for tests with a clock of their own.
type fakeHub struct {
	mu sync.Mutex
	*Ledger
	rings map[string]func()
	away  map[string]bool
}

type fakeSeat struct {
	*fakeHub
	id string
}

func newFakeHub(limits Limits) *fakeHub {
	return &fakeHub{Ledger: New("k=v", limits), rings: map[string]func(){}, away: map[string]bool{}}
}

func (h *fakeHub) start(t *testing.T, i int) *Purse {
	p := NewPurse(0, 0)
	check(t, p.Add("hub", h.Name, false, func(ring func()) (Source, error) {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.rings[idOf(i)] = ring
		return fakeSeat{h, idOf(i)}, nil
	}), p.Admit())
	p.SetRunning(true)
	t.Cleanup(func() { _ = p.Close(true) }) // the hub may be away
	return p
}

func (h *fakeHub) cutOff(i int) {
	synctest.Wait()
	h.mu.Lock()
	defer h.mu.Unlock()
	h.away[idOf(i)] = true
}

func (fakeSeat) Close() {}

func (s fakeSeat) Draw(_ context.Context, r Request) (Reply, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.away[s.id] {
		return Reply{}, errors.New("no route")
	}
	reply, ring, err := s.Ledger.Draw(s.id, r, time.Minute)
	for _, id := range ring {
		if !s.away[id] {
			s.rings[id]()
		}
	}
	return reply, err
}

func TestTimeIsTheSumOfTheClocksThatRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newFakeHub(Limits{Time: 10 * time.Minute})
		paused := h.start(t, 0)
		time.Sleep(time.Minute)
		paused.SetRunning(false)
		time.Sleep(time.Hour)
		began, purses := time.Now(), []*Purse{paused}
		for i := range 9 {
			purses = append(purses, h.start(t, i+1))
		}
		for _, p := range purses {
			<-p.Ended()
			refused(t, p.Err(), Time, "budget:k=v")
			if took := time.Since(began); took < time.Minute-time.Second || took > time.Minute+time.Second/2 {
				t.Fatalf("nine sandboxes have used nine minutes in %v", took)
			}
		}
	})
}

func TestWithoutItsHubASandboxUsesWhatItHolds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newFakeHub(Limits{Tokens: 100, Egress: 1 << 20, Time: time.Hour})
		alone, other := h.start(t, 0), h.start(t, 1)
		must(alone.Take(1, true))
		h.cutOff(0)
		began := time.Now()
		must(alone.Take(firstBytes-1, true))
		if n, err := alone.Take(1, false); n != 0 || !strings.Contains(fmt.Sprint(err), "cannot be reached: no route") {
			t.Fatalf("got %d, %v", n, err)
		}
		refused(t, alone.Reserve(t.Context(), 1), Tokens, "budget:k=v")
		check(t, alone.Err())
		<-alone.Ended()
		if refused(t, alone.Err(), Time, "budget:k=v"); time.Since(began).Round(time.Second) != time.Minute {
			t.Fatalf("it ran on for %v", time.Since(began))
		}
		// What it has not reported is not given to another.
		if n, err := other.Take(1<<20, false); n != 1<<20-firstBytes || err == nil {
			t.Fatalf("got %d, %v", n, err)
		}
	})
}

func BenchmarkTake(b *testing.B) {
	for name, limits := range map[string][]Limits{"no budget": nil, "one budget": {{Egress: 1 << 60}}} {
		b.Run(name, func(b *testing.B) {
			var shares []Share
			for _, l := range limits {
				shares = append(shares, must(Create(b.TempDir(), "g", l)))
			}
			p := started(b, shares...)
			b.SetBytes(16 << 10)
			for b.Loop() {
				must(p.Take(16<<10, false))
			}
		})
	}
}
