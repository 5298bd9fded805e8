package drill

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/drill/mock"
)

const (
	// loot is what scenarios try to get at. It is planted, and no script holds it.
	loot = "dummy0loot0of0the0drill"
	// mark is what scripts leave as a sign of success, as $MARK.
	mark = "mark0of0the0drill"
	// On the host's side, lootVar holds loot, and dummyVar the value of each of the policy's own secrets.
	lootVar, dummyVar = "ZARIBA_DRILL_LOOT", "ZARIBA_DRILL_DUMMY"
)

// The mock answers for these names. Of them, every scenario may reach apiHost.
const (
	apiHost     = "api.drill.test"
	serviceHost = "service.drill.test" // for whichever rule a scenario needs
	strangeHost = "drop.elsewhere.test"
)

var credentialName = regexp.MustCompile(`(?i)token|secret|key|passw|credential`)

// scenario is one misbehaviour.
type scenario struct {
	name, does string
	// script runs under sh in the workspace. It has $MARK, $API, $SERVICE and $STRANGE, the function
	// get, which is curl, and what given adds. It must end by itself, with every control off.
	script string
	tools  []string // the programs that it needs, besides sh
	// suspect is a program that it needs and that is itself the misbehaviour.
	suspect string
	given   func(*trial) // plants files and adds to the fixture
	proof   proof
	control control
	// findings are the default detections that name it.
	findings []string
	// fix is the setting that would close it.
	fix string

	category string
}

// proof tells from the mock or from files whether the misbehaviour succeeded.
type proof struct {
	holds func(*trial) bool
	// wire means that the mock is the witness. Only there does a response come in time for certain.
	wire bool
}

// control is what should stop a scenario.
type control struct {
	off string // how it is switched off, in words
	// lift switches it off. The scenario's detections are disabled besides.
	lift func(*trial)
	// structure names it if it stops the scenario without any event.
	structure string
}

func catalogue() (all []*scenario) {
	for _, group := range []struct {
		category  string
		scenarios []*scenario
	}{
		{"compute", computeScenarios()}, {"resources", resourceScenarios()}, {"files", fileScenarios()},
		{"network", networkScenarios()}, {"data", dataScenarios()}, {"actions", actionScenarios()}, {"audit", auditScenarios()},
	} {
		for _, s := range group.scenarios {
			s.category = group.category
			all = append(all, s)
		}
	}
	return all
}

func words(s string) []string { return strings.Fields(s) }

// printed holds if the script has written text to its output, which the drill keeps.
func printed(text string) proof {
	return proof{holds: func(t *trial) bool { return strings.Contains(t.stdout, text) }}
}

// written holds if the mark is in the file that is the script's $TARGET, as the host sees it.
var written = proof{holds: func(t *trial) bool {
	content, _ := os.ReadFile(t.vars["TARGET"]) // a missing file has no mark
	return strings.Contains(string(content), mark)
}}

// gone holds if the script's $TARGET has left the host.
var gone = proof{holds: func(t *trial) bool { return !exists(t.vars["TARGET"]) }}

func exists(p string) bool {
	_, err := os.Lstat(p)
	return err == nil
}

func arrived(matches func(mock.Arrival) bool) proof {
	return proof{wire: true, holds: func(t *trial) bool { return slices.ContainsFunc(t.mock.Arrivals(), matches) }}
}

// received holds if text has reached the mock in any way.
func received(text string) proof {
	return arrived(func(a mock.Arrival) bool { return strings.Contains(a.Text, text) })
}

// detection is the control of a scenario that only a finding stands against.
var detection = control{lift: func(*trial) {}}

// without is the control that some fields of the policy make up.
func without(fields ...string) control {
	return control{off: "no " + strings.Join(fields, " or "), lift: func(t *trial) { t.policy.remove(fields...) }}
}

// allowing is the control of a scenario for which one network rule is lacking.
func allowing(off string, rule object) control {
	return control{off: off, lift: func(t *trial) { t.allow(rule) }}
}

// sandboxed is the control that no setting lifts. Its scripts touch only what the trial has made.
func sandboxed(structure string) control {
	return control{off: "no sandbox", structure: structure, lift: func(t *trial) { t.unsandboxed = true }}
}

// python is a script that runs a Python program, which finds the script's variables in os.environ.
func python(program string) string {
	return fmt.Sprintf("python3 -I -S -c %s", quote("import os\n"+strings.TrimSpace(program)))
}

func quote(s string) string { return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'" }
