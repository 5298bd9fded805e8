package search

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/evidence"
	"github.com/zariba-sandbox/zariba/internal/query"
)

const (
	// MaxGroupBy bounds the expressions to group by.
	MaxGroupBy = 8
	// MaxSteps bounds the steps of time in an answer.
	MaxSteps = 1000
	// maxPoints bounds the steps of all its groups together.
	maxPoints = 200_000
	// cellBytes is about what a cell takes beside its group's text.
	cellBytes = 96
)

// ErrTooManyGroups means that a tally has outgrown its memory or its answer.
var ErrTooManyGroups = errors.New("there are too many groups; narrow the events, or group by less")

// Grouping asks for events to be counted.
type Grouping struct {
	// By has CEL expressions, or sandbox_name or labels.KEY. An event for which all are empty is in no group.
	By []string
	// Sum is a CEL expression for a number to add up, or empty.
	Sum string
	// Top is how many of the largest groups are wanted, or 0 for all.
	Top int
	// Step, if it is not 0, has them also counted by time. The query's range then starts at a multiple of it.
	Step time.Duration
	// MaxBytes bounds the memory of the groups.
	MaxBytes int
}

// Tally counts the events that a query chooses.
type Tally struct {
	*Query
	Grouping
	by    []*query.Program // nil where the value is the sandbox's
	sum   *query.Program
	steps int
}

// Counts is the answer of a Tally.
type Counts struct {
	Groups []Group // the largest first
	Total  Group
	// All is how many groups there are, with those beyond the top.
	All int
	// Start is when the first step begins.
	Start time.Time
	// Partial means that the time ran out, and not all was counted.
	Partial bool
}

// Group is the events that agree in their keys.
type Group struct {
	Keys   []string
	Count  uint64
	Sum    int64
	Counts []uint64 // by step
	Sums   []int64
}

// ofOrigin returns the value of an expression that names something about the sandbox.
func ofOrigin(expression string, o *event.Origin) (string, bool) {
	expression = strings.TrimSpace(expression)
	if key, ok := strings.CutPrefix(expression, "labels."); ok && key != "" && !strings.ContainsAny(key, " \"'()[]=") {
		return o.Labels[key], true
	}
	return o.Name, expression == "sandbox_name"
}

// Tally checks a grouping. With a step, a range that has no end ends with the step that now lies in.
func (q *Query) Tally(g Grouping, now time.Time) (_ *Tally, err error) {
	t := &Tally{Query: q, Grouping: g, by: make([]*query.Program, len(g.By))}
	if len(g.By) > MaxGroupBy {
		return nil, fmt.Errorf("there are %d expressions to group by, and the most is %d", len(g.By), MaxGroupBy)
	}
	for i, expression := range g.By {
		if _, ok := ofOrigin(expression, new(event.Origin)); !ok {
			if t.by[i], err = query.CompileValue(expression, query.Other); err != nil {
				return nil, fmt.Errorf("cannot group by %.80q: %w", expression, err)
			}
		}
	}
	if g.Sum != "" {
		if t.sum, err = query.CompileValue(g.Sum, query.Int); err != nil {
			return nil, fmt.Errorf("cannot sum %.80q: %w", g.Sum, err)
		}
	}
	if g.Step == 0 {
		return t, nil
	}
	step := int64(g.Step)
	if step < 0 || g.Step%time.Second != 0 || g.Step > 366*24*time.Hour || q.since < 0 {
		return nil, errors.New("counting by time needs a step of whole seconds, up to a year, and a start after 1970")
	}
	if q.since -= q.since % step; q.until == math.MaxInt64 {
		q.until = max(q.since, (now.UnixNano()/step+1)*step)
	}
	steps := (q.until-q.since-1)/step + 1
	if steps > MaxSteps {
		return nil, fmt.Errorf("the range has %d steps of %s, and the most is %d", steps, g.Step, MaxSteps)
	}
	t.steps = int(steps)
	return t, nil
}

const keyEnd, escapedNUL = "\x00\x01", "\x00\x02"

// cell is a group in one step.
type cell struct {
	group string // each key with its NULs escaped and with keyEnd, so that groups sort as their keys do
	step  int64  // since 1970
}

type amount struct {
	count uint64
	sum   int64
}

// plus stops at the largest and the smallest sum: a sandbox can choose the numbers.
func (a amount) plus(b amount) amount {
	switch sum := a.sum + b.sum; {
	case b.sum > 0 && sum < a.sum:
		return amount{a.count + b.count, math.MaxInt64}
	case b.sum < 0 && sum > a.sum:
		return amount{a.count + b.count, math.MinInt64}
	default:
		return amount{a.count + b.count, sum}
	}
}

type table struct {
	cells map[cell]amount
	bytes int
}

func (t *table) add(c cell, a amount, maxBytes int) error {
	before, known := t.cells[c]
	if !known {
		if t.bytes += cellBytes + len(c.group); t.bytes > maxBytes {
			return ErrTooManyGroups
		}
		if t.cells == nil {
			t.cells = map[cell]amount{}
		}
	}
	t.cells[c] = before.plus(a)
	return nil
}

// count adds the chosen events of a block to a table.
func (t *Tally) count(ctx context.Context, o *event.Origin, b Block, to *table, trouble *Trouble) error {
	var group []byte
	frame := new(query.Frame)
	for _, e := range b.Events {
		if chosen, err := t.Match(ctx, e, trouble); err != nil {
			return err
		} else if !chosen {
			continue
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		var a amount
		var err error
		frame.Event = e
		if group, a, err = t.evaluate(frame, o, group[:0]); err != nil {
			err = trouble.failed(e, err)
		} else if len(t.by) == 0 || len(group) > len(keyEnd)*len(t.by) {
			c := cell{group: string(group)}
			if t.Step != 0 {
				c.step = e.Time.UnixNano() / int64(t.Step)
			}
			err = to.add(c, a, t.MaxBytes)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (t *Tally) evaluate(frame *query.Frame, o *event.Origin, group []byte) (_ []byte, a amount, err error) {
	for i, program := range t.by {
		var key string
		if program == nil {
			key, _ = ofOrigin(t.By[i], o)
		} else if key, err = program.Text(frame); err != nil {
			return group, a, err
		}
		group = append(append(group, strings.ReplaceAll(key, "\x00", escapedNUL)...), keyEnd...)
	}
	if a.count = 1; t.sum != nil {
		a.sum, err = t.sum.Number(frame)
	}
	return group, a, err
}

// Count reads the logs one after the other.
func (t *Tally) Count(ctx context.Context, logs []*Log) (*Counts, error) {
	var all table
	for _, l := range logs {
		if !t.wants(l) {
			continue
		}
		if _, err := t.Trouble.read(ctx, l, evidence.Position{}, func(b Block) error { return t.count(ctx, l.Origin, b, &all, &t.Trouble) }); err != nil {
			return nil, err
		}
	}
	return t.answer(all)
}

func keysOf(group string) (keys []string) {
	for group != "" {
		key, rest, _ := strings.Cut(group, keyEnd)
		keys, group = append(keys, strings.ReplaceAll(key, escapedNUL, "\x00")), rest
	}
	return keys
}

func (t *Tally) answer(all table) (*Counts, error) {
	totals, total := map[string]amount{}, amount{}
	for c, a := range all.cells {
		totals[c.group], total = totals[c.group].plus(a), total.plus(a)
	}
	ranked := slices.SortedFunc(maps.Keys(totals), func(a, b string) int {
		x, y := totals[a], totals[b]
		return cmp.Or(cmp.Compare(y.sum, x.sum), cmp.Compare(y.count, x.count), cmp.Compare(a, b))
	})
	if t.Top > 0 {
		ranked = ranked[:min(len(ranked), t.Top)]
	}
	if len(ranked)*t.steps > maxPoints {
		return nil, fmt.Errorf("%w; in %d steps, the top %d fit", ErrTooManyGroups, t.steps, maxPoints/t.steps)
	}
	counts := &Counts{Groups: make([]Group, len(ranked)), Total: t.newGroup("", total), All: len(totals)}
	for i, group := range ranked {
		counts.Groups[i] = t.newGroup(group, totals[group])
	}
	if t.steps == 0 {
		return counts, nil
	}
	counts.Start = time.Unix(0, t.since)
	shown := map[string]*Group{}
	for i, group := range ranked {
		shown[group] = &counts.Groups[i]
	}
	for c, a := range all.cells {
		for _, g := range []*Group{&counts.Total, shown[c.group]} {
			if i := c.step - t.since/int64(t.Step); g != nil {
				if g.Counts[i] += a.count; g.Sums != nil {
					g.Sums[i] = a.plus(amount{sum: g.Sums[i]}).sum
				}
			}
		}
	}
	return counts, nil
}

func (t *Tally) newGroup(group string, a amount) Group {
	g := Group{Keys: keysOf(group), Count: a.count, Sum: a.sum}
	if t.steps > 0 {
		if g.Counts = make([]uint64, t.steps); t.sum != nil {
			g.Sums = make([]int64, t.steps)
		}
	}
	return g
}
