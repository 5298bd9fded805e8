// Command bench measures Zariba beside stock runsc, built from the same gVisor module.
// The contenders take turns, so that a noisy machine treats them alike.
// Run it with "make bench"; arguments pick measurements by the start of their names.
package main

import (
	"fmt"
	"log"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/zariba-sandbox/zariba/internal/testnet"
)

// measurement compares Zariba with one or more baselines.
type measurement struct {
	name, unit string
	rounds     int
	fresh      bool          // each round starts anew, so none is needed to warm up
	tail       bool          // Zariba is judged by its 99th percentile, not its median
	needs      []string      // programs; a measurement that has any also takes root
	anyUser    bool          // unless this is set
	remark     func() string // what else was measured; may be nil
	prepare    func() error  // may be nil
	zariba     func() (float64, error)
	baselines  []baseline
}

type baseline struct {
	name string
	run  func() (float64, error)
	// The target for Zariba's median over the baseline's; at most one is set.
	atMost, atLeast float64
}

func main() {
	log.SetFlags(0)
	if os.Getenv(toolsVar) != "" {
		os.Exit(testnet.Run(measureAll))
	}
	// Building may need the network, which the measurements do without.
	dir, err := buildTools()
	status := 1
	if err == nil {
		status = testnet.Run(measureAll)
	} else {
		log.Print(err)
	}
	_ = os.RemoveAll(dir) // it is in the temporary folder
	os.Exit(status)
}

func measureAll() int {
	r, err := newRig()
	if err != nil {
		log.Print(err)
		return 1
	}
	defer func() {
		for _, server := range r.servers {
			end(server)
		}
		for _, cleanUp := range r.cleanUps {
			cleanUp()
		}
	}()
	fmt.Printf("%d cores, %s; medians, with the quartiles in brackets\n\n", runtime.NumCPU(), runtime.Version())
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	var remarks string
	defer func() {
		_ = table.Flush() // it goes to stdout
		fmt.Print(remarks)
	}()
	fmt.Fprintln(table, "Work\tZariba\tBaseline\t\tRatio\tTarget")
	for _, m := range r.measurements() {
		wanted := func(prefix string) bool { return strings.HasPrefix(m.name, prefix) }
		if len(os.Args) > 1 && !slices.ContainsFunc(os.Args[1:], wanted) {
			continue
		}
		if missing := m.missing(); len(missing) > 0 {
			log.Printf("%s: left out, as it needs %s", m.name, strings.Join(missing, ", "))
			continue
		}
		samples, err := m.sample()
		if err != nil {
			log.Printf("%s: %v", m.name, err)
			return 1
		}
		for i, b := range m.baselines {
			ratio, ours := quantile(samples[0], 2)/quantile(samples[i+1], 2), m.describe(samples[0])
			if m.tail {
				ratio, ours = p99(samples[0])/quantile(samples[i+1], 2), fmt.Sprintf("p99 %.0f %s, median %s", p99(samples[0]), m.unit, ours)
			}
			fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%.2f×\t%s\n", m.name, ours, b.name, m.describe(samples[i+1]), ratio, b.judge(ratio))
		}
		if m.remark != nil {
			remarks += fmt.Sprintf("\n%s: %s\n", m.name, m.remark())
		}
	}
	return 0
}

func (m *measurement) missing() []string {
	missing := slices.DeleteFunc(slices.Clone(m.needs), func(program string) bool {
		_, err := exec.LookPath(program)
		return err == nil
	})
	if len(m.needs) > 0 && !m.anyUser && os.Geteuid() != 0 {
		missing = append(missing, "root")
	}
	return missing
}

// sample returns Zariba's results, then each baseline's. The first round only warms up.
func (m *measurement) sample() ([][]float64, error) {
	if m.prepare != nil {
		if err := m.prepare(); err != nil {
			return nil, err
		}
	}
	contenders := []func() (float64, error){m.zariba}
	for _, b := range m.baselines {
		contenders = append(contenders, b.run)
	}
	samples := make([][]float64, len(contenders))
	for round := range m.rounds + 1 {
		if round == 0 && m.fresh {
			continue
		}
		for i, run := range contenders {
			value, err := run()
			if err != nil {
				return nil, err
			}
			if round > 0 {
				samples[i] = append(samples[i], value)
			}
		}
	}
	return samples, nil
}

func quantile(values []float64, quarters int) float64 {
	return slices.Sorted(slices.Values(values))[(len(values)-1)*quarters/4]
}

// p99 goes by the nearest rank.
func p99(values []float64) float64 {
	return slices.Sorted(slices.Values(values))[(len(values)*99+99)/100-1]
}

func (m *measurement) describe(values []float64) string {
	return fmt.Sprintf("%.0f %s (%.0f–%.0f)", quantile(values, 2), m.unit, quantile(values, 1), quantile(values, 3))
}

func (b *baseline) judge(ratio float64) string {
	if b.atMost == 0 && b.atLeast == 0 {
		return "none"
	}
	target, met := fmt.Sprintf("at least %g×", b.atLeast), ratio >= b.atLeast
	if b.atMost > 0 {
		target, met = fmt.Sprintf("at most %g×", b.atMost), ratio <= b.atMost
	}
	if met {
		return target + ": met"
	}
	return target + ": MISSED"
}
