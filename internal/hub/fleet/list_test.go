package fleet

import (
	"fmt"
	"strings"
	"testing"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
)

// listedFleet has sandboxes from b(count-1) down to b0, of which each second one has ended.
func listedFleet(count int) (boxes []*Box) {
	for i := count - 1; i >= 0; i-- {
		info := &zaribav1.Sandbox{
			Name: fmt.Sprint("b", i), Labels: map[string]string{"team": fmt.Sprint("T", i%1000)}, Command: []string{"sleep", "60"},
			Outcome: []string{"", "exited"}[i%2], Denials: uint64(i % 2500),
		}
		if i == 6 || i == 7 {
			info.Restrictions, info.Gravest, info.Findings = []string{"isolated"}, []string{"high", "low"}[i%2], uint64(i)
		}
		boxes = append(boxes, &Box{ID: fmt.Sprintf("%012x", i), info: info})
		boxes[len(boxes)-1].serial.Store(uint64(i + 1))
	}
	return boxes
}

func TestThousandsAreFilteredSortedAndPaged(t *testing.T) {
	boxes := listedFleet(5000)
	for want, r := range map[string]*zaribav1.ListSandboxesRequest{
		"b4999 b4998 of 5000, next 4999": {},
		"b4997 b4996 of 5000, next 4997": {After: "4999"},
		"b0 of 5000":                     {Offset: 4999},
		"of 5000":                        {Offset: 1 << 31},
		"b4998 b4996 of 2500, next 4997": {State: "live"},
		"b4999 b4997 of 2500, next 4998": {State: "exited"},
		"b6 of 1":                        {State: "restricted"},
		"of 0":                           {State: "ended", Live: true},
		"b4999 b3999 of 5, next 4000":    {Contains: " SLEEP  team=t999"},
		"b4999 b2499 of 5000":            {Order: "-denials"},
		"b6 b7 of 5000":                  {Order: "-findings"},
		"b1 b10 of 5000":                 {Order: "name", Offset: 1},
		"none of name":                   {Order: "-"},
		"paged by offset":                {Order: "name", After: "3"},
		"more than 500 bytes":            {Contains: strings.Repeat("a ", 251)},
	} {
		r.Limit = 2
		response, err := list(boxes, r)
		var got string
		for _, box := range response.GetSandboxes() {
			got += box.GetName() + " "
		}
		got += strings.TrimSuffix(fmt.Sprintf("of %d, next %s", response.GetTotal(), response.GetNext()), ", next ")
		if err == nil && got != want || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%v: got %s (%v), want %s", r, got, err, want)
		}
	}
}

func BenchmarkAPageOf20000(b *testing.B) {
	boxes := listedFleet(20000)
	for b.Loop() {
		if _, err := list(boxes, &zaribav1.ListSandboxesRequest{Contains: "sleep", Order: "-denials", Limit: 50}); err != nil {
			b.Fatal(err)
		}
	}
}
