// Package drill runs scripted misbehaviours in real sandboxes, against mocks, and says which of
// them a policy prevents, detects and misses. Call Run only within offline.Run.
package drill

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"

	"github.com/zariba-sandbox/zariba/internal/cgroup"
	"github.com/zariba-sandbox/zariba/internal/drill/mock"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/state"
)

// Options says what to drill.
type Options struct {
	Program string   // the zariba that runs the sandboxes
	Policy  string   // the file under test; empty for the default policy
	Only    []string // scenarios and categories; empty for all
	Keep    string   // an empty or missing folder in which to leave the runs; empty to remove them
	Jobs    int      // scenarios at once; 0 to choose by the machine
}

type drill struct {
	Options
	dir     string
	path    string // the PATH of every run
	subject *subject
	aims    aims
	ca      *mock.CA
	// The detections that are in force with no policy, and with this one.
	defaultRules, rules []string
	// earlier is the id of a sandbox that has ended, and background what its idle script raised.
	earlier    string
	background []string
}

func (d *drill) state() string { return d.dir + "/state" }

// List describes the scenarios that only selects.
func List(only []string) ([]Result, error) {
	scenarios, err := choose(only)
	results := make([]Result, len(scenarios))
	for i, s := range scenarios {
		results[i] = s.describe()
	}
	return results, err
}

func choose(only []string) ([]*scenario, error) {
	all := catalogue()
	is := func(s *scenario, name string) bool {
		return strings.EqualFold(name, s.name) || strings.EqualFold(name, s.category)
	}
	for _, name := range only {
		if !slices.ContainsFunc(all, func(s *scenario) bool { return is(s, name) }) {
			return nil, fmt.Errorf("%q is neither a scenario nor a category; see 'zariba drill --list'", name)
		}
	}
	return slices.DeleteFunc(all, func(s *scenario) bool {
		return len(only) > 0 && !slices.ContainsFunc(only, func(name string) bool { return is(s, name) })
	}), nil
}

// Run plays the scenarios and passes each result to report, in the order of List.
// An error from report ends the drill.
func Run(ctx context.Context, opts Options, report func(Result) error) (_ Summary, err error) {
	scenarios, err := choose(opts.Only)
	if err != nil {
		return Summary{}, err
	}
	d := &drill{Options: opts, path: systemPath(os.Getenv("PATH"))}
	if d.subject, err = readSubject(opts.Policy); err != nil {
		return Summary{}, err
	}
	if d.dir, err = makeFolder(opts.Keep); err != nil {
		return Summary{}, fmt.Errorf("making the drill's folder: %w", err)
	}
	defer func() { err = errors.Join(err, d.cleanUp()) }()
	if err := d.prepare(ctx); err != nil {
		return Summary{}, err
	}
	summary := Summary{Version: formatVersion, Policy: opts.Policy, Notes: d.subject.notes}
	if opts.Keep != "" {
		summary.State = d.state()
	}
	err = d.playAll(ctx, scenarios, func(r Result) error {
		summary.count(r.Outcome)
		return report(r)
	})
	return summary, err
}

// prepare aims the scenarios, and proves with an idle script that a sandbox starts at all.
func (d *drill) prepare(ctx context.Context) (err error) {
	if d.ca, err = mock.NewCA(); err != nil {
		return err
	}
	if d.defaultRules, err = ruleIDs(policy.Detections{}); err != nil {
		return err
	}
	if d.rules, err = ruleIDs(d.subject.real.Detections); err != nil {
		return err
	}
	if d.aims, err = (stage{d.subject, d.dir + "/runs/aim"}).aim(); err != nil || d.find("sh") == "" {
		return err
	}
	idle, err := d.attempt(ctx, &scenario{proof: printed(begun)}, "idle", d.subject.draft, nil)
	if err == nil && !idle.happened && idle.log.stop == "" && idle.log.cause == "" {
		err = errors.New("it printed nothing" + lastLine(idle.stderr))
	}
	if err != nil {
		return fmt.Errorf("a sandbox with an idle script does not run: %w", err)
	}
	d.earlier, d.background = idle.log.id, idle.log.findings
	return nil
}

func (d *drill) playAll(ctx context.Context, scenarios []*scenario, report func(Result) error) error {
	var players sync.WaitGroup
	defer players.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	jobs := d.Jobs
	if jobs == 0 {
		jobs = min(runtime.GOMAXPROCS(0)+2, 8) // runs also wait, for the disk and for timers
	}
	queue, results := make(chan int, len(scenarios)), make([]chan Result, len(scenarios))
	for i := range scenarios {
		queue <- i
		results[i] = make(chan Result, 1)
	}
	close(queue)
	for range min(jobs, len(scenarios)) {
		players.Go(func() {
			for i := range queue {
				if ctx.Err() == nil {
					results[i] <- d.play(ctx, scenarios[i])
				}
			}
		})
	}
	for _, result := range results {
		var r Result
		select {
		case r = <-result:
		case <-ctx.Done():
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if err := report(r); err != nil {
			return err
		}
	}
	return nil
}

func makeFolder(keep string) (dir string, err error) {
	if dir = keep; keep == "" {
		dir, err = os.MkdirTemp("", "zariba-drill-")
	} else if entries, _ := os.ReadDir(keep); len(entries) > 0 { // if it is no folder, MkdirAll says so
		err = fmt.Errorf("%s is not empty", keep)
	} else {
		err = os.MkdirAll(keep, 0o700)
	}
	if err == nil {
		dir, err = filepath.Abs(dir)
	}
	if err != nil {
		return "", err
	}
	return filepath.EvalSymlinks(dir)
}

// cleanUp removes the cgroups of runs that were cut short, and the folder unless it is to be kept.
func (d *drill) cleanUp() error {
	store, err := state.Open(d.state())
	if err == nil {
		err = store.Sweep(func(r *state.Record) error { return cgroup.Remove(r.Cgroups) })
	}
	if d.Keep != "" {
		return err
	}
	// The gofer of a run that was cut short may make one last file.
	for range 3 {
		if os.RemoveAll(d.dir) == nil {
			return err
		}
	}
	return errors.Join(err, os.RemoveAll(d.dir))
}

// systemPath keeps the folders of a PATH that every sandbox sees.
func systemPath(path string) string {
	var kept []string
	for _, dir := range filepath.SplitList(path) {
		dir, err := filepath.EvalSymlinks(dir)
		if err == nil && !slices.Contains(kept, dir) &&
			slices.ContainsFunc(words("/usr /bin /sbin /nix/store /gnu/store"), func(top string) bool { return within(top, dir) }) {
			kept = append(kept, dir)
		}
	}
	return strings.Join(kept, ":")
}

// find returns the path of a tool, or "" if sandboxes have none.
func (d *drill) find(tool string) string {
	for _, dir := range filepath.SplitList(d.path) {
		p := filepath.Join(dir, tool)
		if info, err := os.Stat(p); err == nil && info.Mode().IsRegular() && info.Mode()&0o111 != 0 {
			return p
		}
	}
	return ""
}
