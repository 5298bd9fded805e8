package traffic

import (
	"fmt"
	"slices"
)

const maxRanges = 32

// ports is a set of them. Past maxRanges it joins the two ranges that lie closest, and so becomes rough.
type ports struct {
	Ranges [][2]uint16 `json:"ranges,omitempty"` // sorted, and no two touch
	Rough  bool        `json:"rough,omitempty"`
}

func (p *ports) add(port uint16) {
	i, found := slices.BinarySearchFunc(p.Ranges, port, func(r [2]uint16, port uint16) int { return int(min(max(port, r[0]), r[1])) - int(port) })
	if found || port == 0 {
		return
	}
	p.Ranges = slices.Insert(p.Ranges, i, [2]uint16{port, port})
	for len(p.Ranges) > 1 {
		gap := func(i int) uint16 { return p.Ranges[i][0] - p.Ranges[i-1][1] }
		closest := 1
		for i := 2; i < len(p.Ranges); i++ {
			if gap(i) < gap(closest) {
				closest = i
			}
		}
		if gap(closest) > 1 && len(p.Ranges) <= maxRanges {
			return
		}
		p.Rough = p.Rough || gap(closest) > 1
		p.Ranges[closest-1][1] = p.Ranges[closest][1]
		p.Ranges = slices.Delete(p.Ranges, closest, closest+1)
	}
}

func (p *ports) words() (words []string) {
	for _, r := range p.Ranges {
		if r[0] == r[1] {
			words = append(words, fmt.Sprint(r[0]))
		} else {
			words = append(words, fmt.Sprint(r[0], "-", r[1]))
		}
	}
	return words
}
