package policy

import (
	"strconv"
	"strings"
)

// maxCount bounds a threshold's count. Memory does not grow with it.
const maxCount = 1_000_000_000

func readThreshold(f field) *Threshold {
	t, faults := new(Threshold), len(f.doc.loader.errs)
	f.object(readers{
		"by":       key(&t.By),
		"distinct": into(&t.Distinct),
		"sum":      into(&t.Sum),
		"within":   func(f field) { t.Within = f.window() },
		"regular":  func(f field) { t.Regular = f.percent() },
		"count": func(f field) {
			n, _ := f.integer(1, maxCount)
			t.AtLeast = int64(n)
		},
		"total": func(f field) {
			if f.kind != kindNumber {
				t.AtLeast, _ = f.bytes(1)
			} else if n, ok := f.integer(1, maxSize); ok {
				t.AtLeast = int64(n)
			}
		},
		"ignore_after": func(f field) {
			f.object(readers{"when": into(&t.IgnoreAfter), "key": into(&t.Key)})
			f.needs("when", "key")
		},
	})
	switch sums := f.has("sum"); {
	case len(f.doc.loader.errs) > faults:
	case sums && f.has("count") || !sums && f.has("total"):
		f.failf("write count, alone or with distinct, or else sum with total", "count and total are mixed up")
	case sums && f.has("distinct") || f.has("regular") && (sums || f.has("distinct")):
		f.failf("keep one of them", "distinct, sum and regular exclude each other")
	case sums:
		f.needs("total", "within")
	case f.has("regular") && t.AtLeast < 3:
		f.failf("give a count of at least 3", "it takes three events to compare two intervals")
	default:
		f.needs("count", "within")
	}
	return t
}

func (f field) percent() int {
	digits, isPercent := strings.CutSuffix(f.text, "%")
	n, err := strconv.Atoi(strings.TrimSpace(digits))
	if !isPercent || err != nil || n < 1 || n > 90 {
		f.failf("write how far an interval may be off their mean, from 1% to 90%", "%q is not such a percentage", f.text)
	}
	return n
}

func readSequence(f field) *Sequence {
	s, faults := new(Sequence), len(f.doc.loader.errs)
	width := -1 // of the keys, which never match unless it is the same for all
	steps := func(to *[]Step, keys ...string) func(field) {
		return eachOfSome(func(f field) {
			var step Step
			known := readers{"when": into(&step.When), keys[0]: key(&step.By)}
			if len(keys) > 1 {
				known[keys[1]] = key(&step.To)
				f.needs(keys...)
			}
			f.object(known)
			f.needs("when")
			if width < 0 {
				width = len(step.By)
			}
			if len(step.By) != width || step.To != nil && len(step.To) != width {
				f.failf("give every entry a key of as many values", "this key does not have %d values, as the first has", width)
			}
			if *to = append(*to, step); len(*to) == maxSteps+1 {
				f.failf("use fewer", "more than %d entries", maxSteps)
			}
		})
	}
	f.object(readers{
		"steps":  steps(&s.Steps, "by"),
		"follow": steps(&s.Follow, "from", "to"),
		"forget": steps(&s.Forget, "by"),
		"within": func(f field) { s.Within = f.window() },
	})
	if len(f.doc.loader.errs) == faults {
		if f.needs("steps", "within"); len(s.Steps) == 1 {
			f.failf("add a step, or write the condition under when", "a sequence has at least two steps")
		}
	}
	return s
}
