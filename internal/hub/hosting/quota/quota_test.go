package quota

import (
	"context"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
)

func refused(t *testing.T, l *Ledger, use Use, wait bool, want string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	if _, err := l.Take(ctx, "a", use, wait); err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want %q", err, want)
	}
}

func TestTheQueueIsFairAndBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := New(&zaribav1.Quota{Cpu: new(0.3), Queue: new(uint32(2))})
		first, second := l.Grant("a", Sandbox(0.1, 0)), l.Grant("a", Sandbox(0.1, 0))
		served := make(chan float64, 2)
		for _, cpu := range []float64{0.3, 0.1} { // the second would fit, but must not overtake
			go func() {
				if ticket, err := l.Take(t.Context(), "a", Sandbox(cpu, 0), true); err == nil {
					served <- cpu
					ticket.Release()
				}
			}()
			synctest.Wait()
		}
		refused(t, l, Sandbox(0.1, 0), true, "its queue of 2 is full")
		refused(t, l, Sandbox(0.1, 0), false, "quota of 0.3 cores is used up")
		refused(t, l, Sandbox(0.4, 0), true, "alone would exceed")
		if _, err := l.Take(t.Context(), "b", Sandbox(0.3, 0), false); err != nil {
			t.Errorf("another tenant: %v", err)
		}
		first.Release()
		first.Release()
		if synctest.Wait(); len(served) > 0 {
			t.Fatalf("%v was served too early", <-served)
		}
		second.Release()
		if order := []float64{<-served, <-served}; !slices.Equal(order, []float64{0.3, 0.1}) {
			t.Errorf("served %v", order)
		}
		synctest.Wait()
		if _, used, waiting := l.Get("a"); used != (Use{}) || waiting != 0 {
			t.Errorf("%+v is left, and %d wait", used, waiting)
		}
	})
}

func TestThoseWhoWaitHearOfChanges(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := New(nil)
		l.Set("a", &zaribav1.Quota{Sandboxes: new(uint32(1))})
		l.Grant("a", Sandbox(0, 0))
		refused(t, l, Sandbox(0, 0), true, "the wait is over")
		go refused(t, l, Sandbox(0, 2<<20), true, "alone would exceed the tenant's quota of 1 MiB")
		synctest.Wait()
		go func() {
			if _, err := l.Take(t.Context(), "a", Sandbox(0, 1<<20), true); err != nil {
				t.Error(err)
			}
		}()
		synctest.Wait()
		l.Set("a", &zaribav1.Quota{Memory: new(int64(1 << 20))})
		synctest.Wait()
		if _, used, waiting := l.Get("a"); used != (Use{Sandboxes: 2, Memory: 1 << 20}) || waiting != 0 {
			t.Errorf("%+v is used, and %d wait", used, waiting)
		}
	})
}

func TestAGroupKeepsItsPlaceWhileItsMembersAreReplaced(t *testing.T) {
	l, one := New(&zaribav1.Quota{Sandboxes: new(uint32(3)), Cpu: new(2.0)}), Sandbox(1, 0)
	both := one.Plus(one)
	whole, err := l.Take(t.Context(), "a", both, false)
	if err != nil {
		t.Fatal(err)
	}
	first, second := whole.Split(one), whole.Split(one)
	whole.Release()
	next, err := l.Renew("a", both, both)
	if err != nil {
		t.Fatal(err)
	}
	first.Release()
	second.Release()
	if _, err := l.Take(t.Context(), "a", one, false); err == nil {
		t.Error("another has taken the group's place")
	}
	if _, err := l.Renew("a", one, both); err == nil {
		t.Error("a member that had ended came back beyond the quota")
	}
	next.Release()
	if _, used, _ := l.Get("a"); used != (Use{}) {
		t.Errorf("%+v is still in use", used)
	}
}
