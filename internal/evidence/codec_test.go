package evidence

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// fill gives every field below v a random value that is not zero.
func fill(t testing.TB, rng *rand.Rand, v reflect.Value) {
	switch {
	case v.Type() == reflect.TypeFor[time.Time]():
		v.Set(reflect.ValueOf(time.Unix(0, int64(rng.Uint64())).UTC()))
	case v.Kind() == reflect.String:
		v.SetString(fmt.Sprint("\xff\x00é", rng.IntN(500), strings.Repeat("x", rng.IntN(3)*61)))
	case v.Kind() == reflect.Bool:
		v.SetBool(true)
	case v.CanInt():
		v.SetInt(int64(rng.Uint64() | 1))
	case v.CanUint():
		v.SetUint(rng.Uint64() | 1)
	case v.Kind() == reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		fill(t, rng, v.Elem())
	case v.Kind() == reflect.Struct:
		for i := range v.NumField() {
			fill(t, rng, v.Field(i))
		}
	case v.Kind() == reflect.Slice: // with an empty item in the middle
		v.Set(reflect.MakeSlice(v.Type(), 3, 3))
		fill(t, rng, v.Index(0))
		fill(t, rng, v.Index(2))
	case v.Kind() == reflect.Map:
		key, value := reflect.New(v.Type().Key()).Elem(), reflect.New(v.Type().Elem()).Elem()
		fill(t, rng, key)
		fill(t, rng, value)
		v.Set(reflect.MakeMap(v.Type()))
		v.SetMapIndex(key, value)
	default:
		t.Fatalf("the test cannot fill a %s", v.Type())
	}
}

func fullEvent(t testing.TB, rng *rand.Rand) *event.Event {
	e := &event.Event{}
	fill(t, rng, reflect.ValueOf(e).Elem())
	return e
}

// This fails when a field is added to the event and not to encode.go and decode.go.
func TestEveryFieldRoundTrips(t *testing.T) {
	l := newLog(t)
	w, err := Create(l)
	must(t, err)
	rng := rand.New(rand.NewPCG(1, 2))
	want := []*event.Event{
		{Time: epoch},
		{Time: epoch, Process: &event.Process{Argv: []string{}, Status: new(0)}, Run: &event.Run{Status: new(0)}, File: &event.File{}},
	}
	for i := range 3000 { // several blocks
		e := fullEvent(t, rng)
		if i%3 > 0 {
			old := want[max(2, len(want)-1-rng.IntN(9))]
			e.Process, e.Kind = old.Process, old.Kind
		}
		want = append(want, e)
	}
	for _, e := range want {
		must(t, w.Append(e))
	}
	must(t, w.Close())
	got := read(t, l)
	if got.err != nil || got.ending != Closed || len(got.events) != len(want) {
		t.Fatalf("read %d of %d events, ending %d: %v", len(got.events), len(want), got.ending, got.err)
	}
	for i, e := range got.events {
		if !reflect.DeepEqual(e, want[i]) || e.Seq != uint64(i+1) || e.Sandbox != l.ID {
			a, _ := json.Marshal(e)
			b, _ := json.Marshal(want[i])
			t.Fatalf("event %d came back as\n%s\nnot\n%s", i+1, a, b)
		}
	}
}

func TestFieldsOfLaterReleasesAreSkipped(t *testing.T) {
	unknown := func(b []byte) []byte {
		b = appendNumber(b, 900, 7)
		b = appendText(b, 901, "new\x00")
		b = append(appendTag(b, 902, wireRepeat), 3)
		b = appendTag(appendTag(b, 903, wireObject), 1, wireObject)
		return append(appendText(append(b, 0), 2, "inner"), 0)
	}
	b := unknown(appendTag(unknown(nil), 1, wireObject))
	b = appendText(b, 2, "model.call")
	b = appendText(unknown(appendTag(b, 9, wireObject)), 1, "/a")
	d := decoder{scanner: scanner{block: string(unknown(append(b, 0, 0)))}}
	if e := d.event(); e == nil || e.Kind != "model.call" || e.File.Path != "/a" || d.event() != nil || d.err != nil {
		t.Fatalf("got %+v, %v", e, d.err)
	}
}

func TestEncodingDoesNotAllocate(t *testing.T) {
	events := mix(2000)
	var c encoder
	if n := testing.AllocsPerRun(5, func() {
		c.reset(c.buf)
		for _, e := range events {
			c.add(e)
		}
	}); n > 0 {
		t.Errorf("%v allocations for a block", n)
	}
}

// A block is decoded only once its signature holds, but a signer may be hostile too.
func FuzzDecode(f *testing.F) {
	var c encoder
	e := fullEvent(f, rand.New(rand.NewPCG(3, 4)))
	c.add(e)
	c.add(e)
	f.Add(c.buf)
	f.Add([]byte{6, 9, 1, 'x', 0, 6, 11, 2, 0})
	f.Fuzz(func(t *testing.T, block []byte) {
		d := decoder{scanner: scanner{block: string(block)}}
		for e := d.event(); e != nil; e = d.event() {
			var c encoder
			c.add(e)
			again := decoder{scanner: scanner{block: string(c.buf)}}
			if got := again.event(); !reflect.DeepEqual(got, e) {
				t.Fatalf("%+v came back as %+v, %v", e, got, again.err)
			}
		}
	})
}
