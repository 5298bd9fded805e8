package detect

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// mine returns a file with one rule, which has these further keys.
func mine(keys string) string {
	return "rules:\n- id: mine\n  severity: high\n  " + strings.ReplaceAll(keys, "\n", "\n  ") + "\n"
}

const opens = "when: kind == 'file.open'\n"

func TestAFindingSaysWhatItsRuleSays(t *testing.T) {
	r := start(t, mine(`when: file.path == "/a" || http.path == "/a"
attack: t1005
respond: Block
heuristic: true
message: "{{{kind}}} {process.argv} {http.port} {file.shared}"`))
	hits := r.raises(events{read("cat a b", "/a"), read("cat", "/b"), get("a.test", "/a")}, "{file.open} cat a b ? false", "{http.request} curl 443 ?")
	want := Hit{Finding: event.Finding{Rule: "mine", Severity: high, Message: hits[0].Finding.Message, Attack: "T1005", Heuristic: true, Binary: "/usr/bin/cat"}, Respond: policy.BlockIt}
	if !reflect.DeepEqual(hits[0], want) || hits[1].Finding.Host != "a.test" || hits[1].Finding.Binary != "" {
		t.Errorf("%+v", hits)
	}
	if !r.Blocks() || start(t, "").Blocks() || !slices.Contains(r.IDs(), "mine") {
		t.Error("the engine misdescribes its rules")
	}
}

func TestOnlyTheSameActIsKeptQuiet(t *testing.T) {
	r := start(t, mine(opens+"message: opened\nquiet: 1m"))
	r.raises(events{read("cat", "/a"), read("cat", "/a"), pause(59 * time.Second), change("cat", "/a")}, "opened")
	r.raises(events{read("cat", "/b"), read("head", "/a"), denied("default", read("cat", "/a"))}, "opened", "opened", "opened")
	r.raises(events{pause(time.Second), read("cat", "/a"), read("cat", "/b")}, "opened")
	r.Rearm()
	r.raises(one(read("cat", "/a")), "opened")

	flood := numbered(maxRemembered+10, "/flood/%d", func(name string) *event.Event { return read("cat", name) })
	if n := len(r.see(flood...)); n != maxRemembered+10 {
		t.Fatalf("%d findings for a flood of distinct acts", n)
	}
	if r.raises(one(read("cat", "/c")), "opened"); len(r.rules[len(r.rules)-1].reported.until) > maxRemembered {
		t.Error("the table has outgrown its limit")
	}
}

func TestDisableAndExceptions(t *testing.T) {
	r := start(t, mine(opens+"message: '{count}'\nthreshold: {count: 2, within: 1m}")+`disable: [Memory-Binary]
exceptions:
- {rule: tunnel-tool, when: '"--version" in process.argv'}
- {rule: mine, when: process.name == "make"}`)
	inMemory := with(exec("x"), func(e *event.Event) { e.Process.InMemory = true })
	r.raises(events{inMemory, exec("ngrok --version"), read("make", "/a"), read("cat", "/a")})
	r.raises(events{exec("ngrok http"), read("cat", "/a")}, "a tunnel was asked for: ngrok http", "2")
	if slices.Contains(r.IDs(), "memory-binary") {
		t.Error("a disabled rule is listed")
	}
}

func TestARequestIsJudgedBeforeItIsSentUnlessARuleNeedsItsOutcome(t *testing.T) {
	r := start(t, `rules:
- {id: early, severity: low, message: early, when: http.path == "/a"}
- {id: late, severity: low, message: late, when: http.status != 200}
- {id: twice, severity: low, message: twice, when: http.status == 500, threshold: {count: 2, within: 1m}}`)
	r.raises(one(get("a.test", "/a")), "early")
	outcome := func(id uint64) (rules []string) {
		for _, hit := range r.ObserveOutcome(with(get("b.test", "/a"), func(e *event.Event) { e.HTTP.ID, e.HTTP.Status = id, 500 })) {
			rules = append(rules, hit.Finding.Rule)
		}
		return rules
	}
	if got := fmt.Sprint(outcome(1), outcome(1), outcome(2)); got != "[late] [] [twice]" {
		t.Errorf("the outcomes raise %s", got)
	}
	r.raises(one(denied("default", get("c.test", "/a"))), "early", "late")
}

func TestAFailingExpressionIsAFinding(t *testing.T) {
	const quadratic = `process.argv.exists(a, process.argv.exists(b, a + b == "x"))`
	for name, c := range map[string]struct{ rules, want string }{
		"when":      {mine("message: m\nwhen: process.argv[9999] == 'x'"), "index out of bounds"},
		"cost":      {mine("message: m\nwhen: " + quadratic), "it needs too many steps"},
		"message":   {mine("message: '{process.argv[9999]}'\nwhen: process != null"), "index out of bounds"},
		"key":       {mine("message: m\nwhen: process != null\nthreshold: {count: 9, by: 1 / process.uid, within: 1s}"), "division by zero"},
		"exception": {"exceptions: [{rule: tunnel-tool, when: 'process.argv[9999] == \"x\"'}]", "index out of bounds"},
	} {
		e := exec("ngrok" + strings.Repeat(" a", 1000))
		var faults, others []event.Finding
		for _, hit := range start(t, c.rules).see(e, e) {
			if hit.Finding.Rule == FaultRule {
				faults = append(faults, hit.Finding)
			} else {
				others = append(others, hit.Finding)
			}
		}
		if len(faults) != 1 || faults[0].Severity != high || !strings.Contains(faults[0].Message, c.want) || others[0].Rule != "tunnel-tool" {
			t.Errorf("%s: %+v and %+v", name, faults, others)
		}
	}
}

// A threshold is compared with a count over every event: it must see all within
// its window, and nothing that is older by more than one slot.
func TestThresholdsAgreeWithAPlainCount(t *testing.T) {
	const window = 16 * time.Second
	type past struct {
		at   time.Time
		port int
	}
	for keys, measure := range map[string]func(ports []int) int{
		"count: 9":                     func(ports []int) int { return len(ports) * 100 / 9 },
		"count: 6, distinct: net.port": func(ports []int) int { return len(slices.Compact(slices.Sorted(slices.Values(ports)))) * 100 / 6 },
		"total: 40, sum: net.port": func(ports []int) (percent int) {
			for _, port := range ports {
				percent += port
			}
			return percent * 100 / 40
		},
	} {
		r := start(t, mine("when: kind == 'net.accept'\nmessage: m\nthreshold: {"+keys+", by: net.host, within: 16s}"))
		rng, history, fired := rand.New(rand.NewPCG(1, 2)), map[string][]past{}, 0
		for i := range 20_000 {
			host, port := fmt.Sprint(rng.IntN(2), ".test"), 1+rng.IntN(8)
			hits := r.see(pause(time.Duration(rng.ExpFloat64()*float64(1500*time.Millisecond))), flow(event.NetAccept, host, port))
			history[host] = append(history[host], past{r.now, port})
			reaches := func(span time.Duration) bool {
				var ports []int
				for _, p := range history[host] {
					if r.now.Sub(p.at) <= span {
						ports = append(ports, p.port)
					}
				}
				return measure(ports) >= 100
			}
			if len(hits) == 0 && reaches(window) || len(hits) > 0 && !reaches(window+window/slots) {
				t.Fatalf("%s: event %d raised %v after %v", keys, i, hits, history[host])
			}
			if len(hits) > 0 {
				fired, history[host] = fired+1, nil
				r.Rearm()
			}
		}
		if fired < 100 {
			t.Errorf("%s fired only %d times", keys, fired)
		}
	}
}

func TestRegularAllowsJitterAndTakesABurstForOneBeat(t *testing.T) {
	rule := mine(opens + "message: '{count}'\nthreshold: {count: 4, regular: 10%, within: 1m}")
	beats := func(seconds ...float64) (all events) {
		for _, s := range seconds {
			all = append(all, pause(time.Duration(s*float64(time.Second))), read("cat", "/a"), pause(time.Millisecond), read("cat", "/b"))
		}
		return all
	}
	start(t, rule).raises(beats(0, 3, 10, 10.5, 9.5), "4")
	start(t, rule).raises(beats(0, 10, 10, 12, 10, 10))
	start(t, rule).raises(beats(0, 21, 21, 21, 21))
}

const threeSteps = `message: "{file.path}"
sequence:
  within: 10s
  steps:
  - {when: kind == "file.create", by: file.path}
  - {when: file.op == "write", by: file.path}
  - {when: file.op == "write" || kind == "file.delete", by: file.path}`

func TestASequenceNeedsItsStepsInOrderWithinItsWindow(t *testing.T) {
	made, written, gone := create("a", "/a"), write("a", "/a"), remove("a", "/a")
	hits := start(t, mine(threeSteps)).raises(events{made, read("a", "/a"), written, pause(10 * time.Second), gone}, "/a")
	if got := hits[0].Finding.Related; !slices.Equal(got, []uint64{2, 4}) {
		t.Errorf("the related events are %v", got)
	}
	start(t, mine(threeSteps)).raises(events{made, pause(9 * time.Second), made, written, pause(9 * time.Second), gone}, "/a")
	for _, near := range []events{{made, written}, {written, made, gone}, {made, write("a", "/b"), gone}, {made, pause(6 * time.Second), written, pause(6 * time.Second), gone}} {
		start(t, mine(threeSteps)).raises(near)
	}
}

func TestAFloodHidesNothing(t *testing.T) {
	downloads := numbered(maxKeys+99, "/flood/%d", func(name string) *event.Event { return write("curl", name) })
	dials := numbered(2*maxGroups, "%d.test", func(host string) *event.Event { return dial(host, 443) })
	scan := func(host string) events { return ports(15, func(port int) *event.Event { return dial(host, port) }) }
	r := start(t, "")
	r.see(write("curl", "/before"))
	r.see(scan("before.test")[:20]...)
	for _, hit := range r.see(slices.Concat(downloads, dials)...) {
		if f := hit.Finding; f.Rule != FaultRule || !strings.Contains(f.Message, "groups, which is its limit") {
			t.Fatalf("%+v", f)
		}
	}
	r.raises(events{write("curl", "/after"), remove("rm", "/flood/1"), exec("/before"), exec("/after")}, "/before was downloaded and then run", "/after was downloaded and then run")
	r.raises(scan("before.test")[20:], "/usr/bin/nc tried 15 ports of before.test")
	for _, host := range []string{"after.test", "later.test"} {
		if hits := r.see(scan(host)...); len(hits) != 1 || hits[0].Finding.Host != host {
			t.Errorf("the scan of %s raised %+v", host, hits)
		}
	}
	// Other rules are as exact as ever, and these become so again.
	r.raises(deletes("rm", "%d", 99))
	r.raises(events{pause(25 * time.Hour), write("curl", "/new"), exec("/other"), dial("new.test", 1)})
}

func TestAReleaseForgivesOnlyWhatWasReported(t *testing.T) {
	r := start(t, "")
	const found = " deleted 100 files of the host, the last " + workspace
	r.raises(append(deletes("rm", "%d", 350), deletes("find", "%d", 99)...), "/usr/bin/rm"+found+"/99")
	r.Rearm()
	r.raises(deletes("rm", "%d", 99))
	r.raises(events{remove("find", "a"), remove("rm", "b")}, "/usr/bin/find"+found+"/a", "/usr/bin/rm"+found+"/b")
}

func TestAChangeOfPolicyKeepsTheCounts(t *testing.T) {
	r := start(t, "")
	r.raises(append(deletes("rm", "%d", 99), write("curl", x)))
	next := start(t, "exceptions: [{rule: downloaded-binary, when: process.name == 'sh'}]").Engine
	next.frame.Workspace = ""
	next.Succeed(r.Engine)
	r.Engine = next
	r.raises(events{read("sh x", x), exec(x), remove("rm", "last")},
		x+" was downloaded and then run", "/usr/bin/rm deleted 100 files of the host, the last "+workspace+"/last")
}
