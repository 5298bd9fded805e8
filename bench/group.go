package main

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"time"
)

// groupUp starts a chain of services, in which each waits for the one before, beside as many single sandboxes.
func (r *rig) groupUp() measurement {
	const services, copies = 3, 20
	chain := r.dir + "/chain.yaml"
	var ranges string
	return measurement{
		name: "group up of 3 services", unit: "ms", rounds: 15, needs: []string{"python3", "curl"}, anyUser: true,
		prepare: func() error {
			text := "services:\n  s0: {command: sleep infinity}\n"
			for i := 1; i < services; i++ {
				text += fmt.Sprintf("  s%d: {command: sleep infinity, depends_on: [s%d]}\n", i, i-1)
			}
			took, err := r.ranges(copies)
			if err == nil {
				ranges = fmt.Sprintf("with %d copies of examples/range side by side, up takes %.0f ms (%.0f–%.0f) for each",
					copies, quantile(took, 2), quantile(took, 1), quantile(took, 3))
			}
			return errors.Join(err, os.WriteFile(chain, []byte(text), 0o600))
		},
		zariba: func() (float64, error) {
			took, err := milliseconds(r.zariba("group", "up", chain, "--name=chain"))
			if err == nil {
				_, _, err = r.zariba("group", "down", "--timeout=0", "chain")
			}
			return took, err
		},
		baselines: []baseline{{name: "3 single cold starts", run: func() (float64, error) {
			var total time.Duration
			var errs []error
			for range services {
				_, took, err := r.zariba("run", "--detach", "--label=bench=single", "--", "sleep", "infinity")
				total, errs = total+took, append(errs, err)
			}
			_, _, err := r.zariba("stop", "--timeout=0", "--selector=bench=single")
			return milliseconds("", total, errors.Join(append(errs, err)...))
		}}},
		remark: func() string { return ranges },
	}
}

// ranges starts copies of the example one after another, and checks that each has its own database while all run.
func (r *rig) ranges(copies int) (took []float64, err error) {
	example, err := os.ReadFile("examples/range/compose.yaml")
	if err != nil {
		return nil, err
	}
	file := r.dir + "/range.yaml"
	if err := os.WriteFile(file, example, 0o600); err != nil {
		return nil, err
	}
	for i := range copies {
		name := fmt.Sprint("range", i)
		ms, upErr := milliseconds(r.zariba("group", "up", file, "--name", name))
		if took = append(took, ms); upErr != nil {
			return nil, upErr
		}
		defer func() {
			_, _, downErr := r.zariba("group", "down", "--timeout=0", name)
			err = errors.Join(err, downErr)
		}()
	}
	for i := range copies {
		name := fmt.Sprint("range", i)
		if notes, _, err := r.zariba("exec", name+"/agent", "--", "curl", "-sf", "-d", name, "web:8080"); err != nil {
			return nil, err
		} else if strings.TrimSpace(notes) != "welcome\n"+name {
			return nil, fmt.Errorf("the database of %s holds %q", name, notes)
		}
	}
	return took, nil
}
