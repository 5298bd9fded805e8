package budget

import (
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"time"
)

func idOf(i int) string { return fmt.Sprintf("%012x", i) }

// The wardens here keep to the rules, but their requests and replies are lost and overtaken, and they are given up for dead.
func TestEgressIsNeverOverdrawnWhateverIsLost(t *testing.T) {
	type warden struct {
		seq           uint64
		sent, ceiling int64
	}
	type late struct {
		id string
		Request
	}
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 0))
		limit := 1 + random.Int64N(4<<20)
		l, wardens := New("k=v", Limits{Egress: limit}), make([]warden, 1+random.IntN(8))
		var delayed []late
		var sent int64
		for step := 0; step < 3000 && !l.Spent()[Egress]; step++ {
			i, n := random.IntN(len(wardens)), 1+random.Int64N(64<<10)
			w := &wardens[i]
			switch fate := random.IntN(20); {
			case fate == 0:
				l.Forfeit(idOf(i))
			case fate == 1 && len(delayed) > 0:
				old := delayed[random.IntN(len(delayed))]
				_, _, _ = l.Draw(old.id, old.Request, time.Second) // it may be stale
			case fate > 8 && w.sent+n <= w.ceiling:
				w.sent, sent = w.sent+n, sent+n
			default:
				w.seq++
				r := Request{Seq: w.seq, Step: Started, Insist: fate == 2}
				if fate%2 == 0 {
					w.ceiling, r.Bytes = w.sent, n
				}
				r.Used[Egress], r.Keep[Egress] = w.sent, w.ceiling
				if delayed = append(delayed, late{idOf(i), r}); random.IntN(8) == 0 {
					break
				}
				if reply, _, err := l.Draw(idOf(i), r, time.Second); err != nil {
					t.Fatal(seed, err)
				} else if random.IntN(8) > 0 {
					w.ceiling = reply.Ceiling[Egress]
				}
			}
			var may int64
			for _, w := range wardens {
				may += w.ceiling
			}
			if booked := l.Used[Egress] + l.Held()[Egress]; may > booked || booked > limit || !l.sound() {
				t.Fatalf("seed %d: the wardens may send %d, and %d of %d are booked", seed, may, booked, limit)
			}
		}
		for i := range wardens {
			l.Drop(idOf(i))
		}
		if !l.Spent()[Egress] || l.Used[Egress] < sent || l.Started > len(wardens) {
			t.Fatalf("seed %d: %d bytes were sent, and the ledger is %+v", seed, sent, l)
		}
	}
}

func TestAbsurdRequestsOverflowNothing(t *testing.T) {
	l := New("k=v", Limits{Tokens: 10, Egress: 10, Time: 10})
	for i, n := range []int64{math.MinInt64, -1, math.MaxInt64, math.MaxInt64, math.MaxInt64, math.MaxInt64, math.MaxInt64} {
		all := Amounts{n, n, n}
		for seq, r := range []Request{{Keep: all, Tokens: n, Bytes: n, Running: true}, {Used: all, Insist: true}} {
			r.Seq = uint64(seq + 1)
			if reply, _, err := l.Draw(idOf(i), r, time.Second); err != nil || !l.sound() || seq == 0 && reply.Ceiling[Egress] > 10 {
				t.Fatalf("%d: %v, %+v, %+v", n, err, reply, l)
			}
		}
	}
	if l.Spent() != [Sandboxes]bool{true, true, true} {
		t.Fatalf("got %+v", l)
	}
}

func FuzzDecode(f *testing.F) {
	s, l := Share{Dir: f.TempDir()}, New("k=v", Limits{Tokens: 5, Egress: 5, Time: 5, Sandboxes: 5})
	if _, _, err := l.Draw(idOf(1), Request{Seq: 1, Step: Starting, Tokens: 2, Bytes: 2}, time.Second); err != nil {
		f.Fatal(err)
	}
	inner, _ := json.Marshal(l)
	f.Add(inner)
	f.Fuzz(func(t *testing.T, text []byte) {
		_, _ = decode(text) // it must not panic
		// The checksum would keep the rest from being reached.
		var l Ledger
		if json.Unmarshal(text, &l) != nil || s.write(&l, false) != nil {
			return
		}
		file, _ := os.ReadFile(filepath.Join(s.Dir, ledgerFile))
		if read, err := decode(file); err == nil {
			_, _, _ = read.Draw(idOf(2), Request{Seq: 1, Step: Starting, Tokens: 9, Bytes: 9, Running: true, Insist: true}, time.Second)
			if read.Describe(); !read.sound() {
				t.Fatalf("got %+v", read)
			}
		}
	})
}
