package story

import (
	"cmp"
	"maps"
	"slices"

	"github.com/zariba-sandbox/zariba/internal/event"
)

const (
	maxFindings = 500  // that a report tells one by one
	maxRules    = 1024 // of each severity
	maxDenials  = 100  // different ones, of each area
)

// RuleCount is how often a rule raised a finding of one severity.
type RuleCount struct {
	Rule     string `json:"rule"`
	Severity string `json:"severity"`
	Count    uint64 `json:"count"`

	first []uint64 // the Seq of each of the first ones
}

// findingGroups counts findings. Each severity has room of its own.
type findingGroups struct {
	rules [6]map[string]*RuleCount // by Rank, plus one
	total [6]uint64
}

func (g *findingGroups) add(e *event.Event) {
	f := e.Finding
	rank := f.Severity.Rank() + 1
	if g.total[rank]++; g.rules[rank] == nil {
		g.rules[rank] = map[string]*RuleCount{}
	}
	rule := name(f.Rule)
	count := g.rules[rank][rule]
	if count == nil {
		if len(g.rules[rank]) == maxRules {
			return
		}
		count = &RuleCount{Rule: rule, Severity: name(string(f.Severity))}
		g.rules[rank][rule] = count
	}
	if count.Count++; len(count.first) < maxFindings {
		count.first = append(count.first, e.Seq)
	}
}

// choose returns the rules, the gravest first, and the findings to tell. The graver go first; rules
// of one severity take turns; and a flood leaves some room for the first finding of each milder rule.
func (g *findingGroups) choose() (rules []*RuleCount, chosen []uint64) {
	var bySeverity [][]*RuleCount
	for _, group := range slices.Backward(g.rules[:]) {
		sorted := slices.SortedFunc(maps.Values(group), func(a, b *RuleCount) int { return cmp.Compare(a.first[0], b.first[0]) })
		rules, bySeverity = append(rules, sorted...), append(bySeverity, sorted)
	}
	for _, rule := range rules[:min(len(rules), maxFindings)] {
		chosen = append(chosen, rule.first[0])
	}
	for _, group := range bySeverity {
		for turn := 1; turn < maxFindings; turn++ {
			for _, rule := range group {
				if turn < len(rule.first) && len(chosen) < maxFindings {
					chosen = append(chosen, rule.first[turn])
				}
			}
		}
	}
	return rules, chosen
}

// Denial is an action that was denied, once or several times.
type Denial struct {
	Step         // the first time
	Count uint64 `json:"count"`
	Chain *Chain `json:"chain,omitempty"`
}

type denialKey struct {
	kind                event.Kind
	rule, what, program string
}

// denialGroups counts denials. The network, files and the rest each have room of their own.
type denialGroups struct {
	areas [3]map[denialKey]*Denial
	total uint64
}

func (g *denialGroups) add(e *event.Event) {
	g.total++
	key, area := denialKey{kind: e.Kind, rule: e.Rule}, 0
	if e.Process != nil {
		key.program = e.Process.Exe
	}
	switch host, port := destination(e); {
	case e.File != nil:
		key.what, area = e.File.Path, 1
	case e.HTTP != nil:
		key.what = e.HTTP.Method + " " + address(host, port) + e.HTTP.Path
	case host != "":
		key.what = address(host, port)
	case e.Tool != nil:
		key.what, area = e.Tool.Name, 2
	default:
		key.what, area = object(e), 2
	}
	key = denialKey{event.Kind(clip(string(key.kind), maxName)), clip(key.rule, maxName), clip(key.what, maxText), clip(key.program, maxName)}
	d := g.areas[area][key]
	if d == nil {
		if len(g.areas[area]) == maxDenials {
			return
		} else if g.areas[area] == nil {
			g.areas[area] = map[denialKey]*Denial{}
		}
		d = &Denial{Step: stepOf(e)}
		g.areas[area][key] = d
	}
	d.Count++
}

func (g *denialGroups) sorted() (denials []*Denial) {
	for _, area := range g.areas {
		denials = slices.AppendSeq(denials, maps.Values(area))
	}
	slices.SortFunc(denials, func(a, b *Denial) int { return cmp.Compare(a.Seq, b.Seq) })
	return denials
}
