// Package doctor tries each host feature that a sandbox needs, and says how to get
// the missing ones.
package doctor

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/plain"
)

// State is what a probe found out.
type State int

// The zero State is Undetermined, which counts against running a sandbox.
const (
	Undetermined State = iota
	Absent
	Present
)

func (s State) String() string {
	switch s {
	case Present:
		return "present"
	case Absent:
		return "absent"
	default:
		return "undetermined"
	}
}

// Result is the outcome of a probe.
type Result struct {
	State  State
	Detail string // what was found, or what went wrong
	Fix    string // one line; for any State but Present
}

// Check is one host feature.
type Check struct {
	Name string
	// OnlyFor names what needs an optional feature. Without it, every sandbox does.
	OnlyFor string
	// After names earlier checks that must be present for Probe to mean anything.
	After []string
	Probe func(context.Context) Result
}

// Required returns the names of the checks that every sandbox needs.
func Required(checks []Check) (names []string) {
	for _, c := range checks {
		if c.OnlyFor == "" {
			names = append(names, c.Name)
		}
	}
	return names
}

// run probes, unless a check that c comes after is not among those present.
func (c Check) run(ctx context.Context, present []string) Result {
	for _, name := range c.After {
		if !slices.Contains(present, name) {
			return Result{Detail: "not tried without " + name, Fix: "fix that first"}
		}
	}
	return c.Probe(ctx)
}

// Run probes in order, prints each result to w, and reports whether every required
// feature is present.
func Run(ctx context.Context, w io.Writer, checks []Check) bool {
	width := 0
	for _, c := range checks {
		width = max(width, len(c.Name))
	}
	var present, lacking, forgone []string
	for _, c := range checks {
		r := c.run(ctx, present)
		line := fmt.Sprintf("%-12s  %-*s  %s", r.State, width, c.Name, plain.Text(r.Detail))
		fmt.Fprintln(w, strings.TrimSpace(line))
		switch {
		case r.State == Present:
			present = append(present, c.Name)
			continue
		case c.OnlyFor == "":
			lacking = append(lacking, c.Name)
		default:
			forgone = append(forgone, c.OnlyFor)
			fmt.Fprintf(w, "%14soptional: only %s needs it\n", "", c.OnlyFor)
		}
		fmt.Fprintf(w, "%14sfix: %s\n", "", plain.Text(r.Fix))
	}
	switch {
	case len(lacking) > 0:
		fmt.Fprintf(w, "\nA sandbox cannot run here. Not present: %s.\n", strings.Join(lacking, ", "))
	case len(forgone) > 0:
		fmt.Fprintf(w, "\nA sandbox can run here, but not with %s.\n", strings.Join(forgone, " or "))
	default:
		fmt.Fprintln(w, "\nA sandbox can run here.")
	}
	return len(lacking) == 0
}

// Hint returns one line on the first required feature that is not present, with its
// fix, or "" if all are. It tries no optional feature.
func Hint(ctx context.Context, checks []Check) string {
	var present []string
	for _, c := range checks {
		if c.OnlyFor != "" {
			continue
		}
		if r := c.run(ctx, present); r.State != Present {
			return fmt.Sprintf("%s: %s (%s); %s", c.Name, r.State, r.Detail, r.Fix)
		}
		present = append(present, c.Name)
	}
	return ""
}
