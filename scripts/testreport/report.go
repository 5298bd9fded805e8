package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
)

// event is a line of go test -json.
type event struct{ Action, Package, Test, Output string }

type reporter struct {
	w       io.Writer
	pending map[string]map[string][]string // output by package and test; "" is the package's own
	skips   []string
	results []string
}

// report turns go test's events into text. If strict, it fails on a skipped test.
func report(w io.Writer, events io.Reader, strict bool) error {
	r := reporter{w: w, pending: map[string]map[string][]string{}}
	for in := bufio.NewReader(events); ; {
		line, err := in.ReadBytes('\n')
		var e event
		if json.Unmarshal(line, &e) == nil {
			r.take(e)
		} else {
			fmt.Fprintf(w, "%s", line)
		}
		if err == io.EOF {
			break
		} else if err != nil {
			return err
		}
	}
	if len(r.skips) > 0 {
		fmt.Fprintf(w, "\nLeft out on this machine:\n%s", strings.Join(r.skips, ""))
	}
	fmt.Fprintf(w, "\n%s", strings.Join(r.results, ""))
	if strict && len(r.skips) > 0 {
		return fmt.Errorf("CI=true allows no skip, and there are %d", len(r.skips))
	}
	return nil
}

func (r *reporter) take(e event) {
	if r.pending[e.Package] == nil {
		r.pending[e.Package] = map[string][]string{}
	}
	output := r.pending[e.Package]
	switch e.Action {
	case "build-output":
		fmt.Fprint(r.w, e.Output)
	case "output":
		if !strings.HasPrefix(e.Output, "=== ") {
			output[e.Test] = append(output[e.Test], e.Output)
		}
	case "pass", "fail", "skip":
		if e.Test == "" {
			r.endPackage(e, output)
			return
		}
		switch e.Action {
		case "fail":
			fmt.Fprint(r.w, strings.Join(output[e.Test], ""))
		case "skip":
			r.skips = append(r.skips, fmt.Sprintf("  %s %s: %s\n", e.Package, e.Test, reason(output[e.Test])))
		}
		delete(output, e.Test)
	}
}

func (r *reporter) endPackage(e event, output map[string][]string) {
	own := output[""]
	if e.Action == "skip" || len(own) == 0 { // it has no test files
		return
	}
	r.results = append(r.results, own[len(own)-1])
	output[""] = own[:len(own)-1]
	if e.Action == "fail" { // a crash or a timeout leaves tests without an end
		for _, test := range slices.Sorted(maps.Keys(output)) {
			fmt.Fprint(r.w, strings.Join(output[test], ""))
		}
	}
	fmt.Fprintln(r.w, "tested", e.Package)
}

// reason finds a skipped test's last words.
func reason(output []string) string {
	for _, line := range slices.Backward(output) {
		line = strings.TrimSpace(line)
		if _, words, ok := strings.Cut(line, ": "); ok && strings.Contains(line, ".go:") {
			line = words
		}
		if line != "" && !strings.HasPrefix(line, "--- SKIP") {
			return line
		}
	}
	return "no reason given"
}
