package detect

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

// explain returns each of an error's messages with its hint.
func explain(err error) (text string) {
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		for _, err := range joined.Unwrap() {
			text += explain(err)
		}
	} else if h, ok := errors.AsType[interface {
		error
		Hint() string
	}](err); ok {
		text = err.Error() + " | " + h.Hint() + "\n"
	}
	return text
}

const sound = opens + "message: m\n"

var mistakes = map[string]string{
	"rule: []":                `rules.yaml:2:1: unknown key "rule" | did you mean "rules"?`,
	mine(opens + "mesage: m"): `rules.yaml:6:3: rules[0]: unknown key "mesage" | did you mean "message"?`,
	mine(opens):               "rules.yaml:3:3: rules[0]: message is missing",
	mine("message: m"):        "when is missing",
	mine("message: m\nwhen: file.pth == 'a'"):                                                 "rules.yaml:6:9: rules[0].when: undefined field 'pth', at column 5 | did you mean file.path?",
	mine("message: m\nwhen: file.path"):                                                       "not true or false",
	mine("message: m\nwhen: kind == 'file.opne'"):                                             `no event has the kind "file.opne" | did you mean "file.open"?`,
	mine("message: m\nwhen: verdict in ['denied']"):                                           `no event has the verdict "denied"`,
	mine("message: m\nwhen: file.path.matches('(')"):                                          "invalid matches argument",
	mine(opens + "message: {file.path}"):                                                      "put the whole value in single quotes",
	mine(opens + "message: a {file.pth}"):                                                     "rules[0].message: undefined field 'pth'",
	mine(opens + "message: a {file}"):                                                         "not text, a number or a list of texts",
	mine(opens + "message: a {file.path"):                                                     "a brace has no partner",
	mine(opens + "message: a {count}"):                                                        "only a threshold has a count",
	mine(sound + "attack: 1046"):                                                              "expected text",
	mine(sound + "attack: TA0001"):                                                            "is not the id of a MITRE ATT&CK technique",
	mine(sound + "respond: isolat"):                                                           `did you mean "isolate"?`,
	mine(sound + "threshold: {count: 2}"):                                                     "within is missing",
	mine(sound + "threshold: {count: 0, within: 1m}"):                                         "0 is out of range",
	mine(sound + "threshold: {count: 2, within: 60}"):                                         "is not a length of time",
	mine(sound + "threshold: {sum: net.sent, count: 2, within: 1m}"):                          "count and total are mixed up",
	mine(sound + "threshold: {sum: net.host, total: 2MB, within: 1m}"):                        "type string, not int",
	mine(sound + "threshold: {count: 5, regular: 0.2, within: 1m}"):                           "is not such a percentage",
	mine("message: m\nsequence: {within: 1m, steps: [{when: true}]}"):                         "at least two steps",
	mine("message: m\nsequence: {within: 1m, steps: [{when: true, by: kind}, {when: true}]}"): "does not have 1 values",
	mine(sound + "cases: [{severity: low}]"):                                                  "a rule with cases has no condition of its own",
	mine(sound) + mine(sound)[len("rules:\n"):]:                                               `there is already a rule "mine", at rules.yaml:3:7`,
	"rules: [{id: port-scan, severity: low, message: m, when: true}]":                         "is the id of a default rule",
	"rules: [{id: high, severity: low, message: m, when: true}]":                              "cannot be a rule's id",
	"disable: [portscan]":                                                                     `rules.yaml:2:11: disable[0]: there is no rule "portscan" | did you mean "port-scan"?`,
	"disable: [detection-fault]":                                                              "cannot be silenced",
	"exceptions: [{rule: port-scan}]":                                                         "when is missing",
	"exceptions: [{rule: port-scan, when: host == 'a'}]":                                      "or http.host or",
}

func TestMistakesNameTheirPlace(t *testing.T) {
	for rules, want := range mistakes {
		if _, err := load(rules); !strings.Contains(explain(err), want) || !strings.HasPrefix(explain(err), "rules.yaml:") || strings.Count(explain(err), "\n") != 1 {
			t.Errorf("%s\ngives: %s\nwant one fault with: %s", rules, explain(err), want)
		}
	}
}

func FuzzRuleFile(f *testing.F) {
	for rules := range mistakes {
		f.Add(rules)
	}
	f.Add(mine(threeSteps))
	f.Add(mine(sound + "threshold: {count: 3, regular: 1%, within: 1ms, by: [kind, seq], ignore_after: {when: true, key: seq}}"))
	f.Fuzz(func(t *testing.T, rules string) {
		if _, err := load(rules); err == nil {
			start(t, rules).see(read("cat a", "/a"), create("a", "/a"), write("a", "/a"), get("a.test", "/"), pause(1e9), remove("a", "/a"))
		} else if explain(err) == "" {
			t.Errorf("no hint: %v", err)
		}
	})
}

// loadPolicy loads child.yaml from among the files, each less its version line.
func loadPolicy(t *testing.T, files map[string]string) (*policy.Policy, *Engine, error) {
	dir := t.TempDir()
	for name, text := range files {
		if err := os.WriteFile(filepath.Join(dir, name+".yaml"), []byte("version: 1\n"+text), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	p, err := policy.Load(policy.Options{File: dir + "/child.yaml", Workspace: t.TempDir()})
	if err != nil {
		return nil, nil, err
	}
	engine, err := New(p.Detections)
	return p, engine, err
}

func TestAChildCannotLiftWhatItsParentAsksFor(t *testing.T) {
	for _, c := range []struct{ parent, child, waiver, want string }{
		{"detections: [team.yaml]", "", "disable: [mine]", "belongs to"},
		{"detections: [team.yaml]", "", "exceptions: [{rule: mine, when: true}]", "belongs to"},
		{"detections: [team.yaml]", "", mine(sound), "there is already a rule"},
		{"respond: {port-scan: block}", "", "disable: [port-scan]", `answers the rule "port-scan" with block`},
		{"respond: {medium: isolate}", "respond: {medium: kill}", "exceptions: [{rule: port-scan, when: true}]", "with isolate"},
		{"respond: {high: isolate}", "", "disable: [beaconing]", ""},
		{"detections: [team.yaml]", "respond: {high: kill}", "disable: [port-scan, decoy-used]", ""},
		{"detections: [own.yaml]\nrespond: {high: kill}", "", "disable: [port-scan]", ""}, // the parent's own choice
	} {
		_, _, err := loadPolicy(t, map[string]string{
			"parent": c.parent, "team": mine(sound), "own": c.waiver, "child": "extends: [parent.yaml]\ndetections: [own.yaml]\n" + c.child,
		})
		if (err == nil) != (c.want == "") || !strings.Contains(explain(err), c.want) {
			t.Errorf("%+v: %v", c, err)
		}
	}
}

func TestThePolicyCoversItsRuleFiles(t *testing.T) {
	digests := map[string]string{}
	for _, rules := range []string{
		"", "disable: [port-scan]", "exceptions: [{rule: port-scan, when: true}]", "exceptions: [{rule: port-scan, when: false}]",
		mine(sound), mine(sound + "respond: kill"), mine(sound + "quiet: 1s"), mine(sound + "host: kind"), mine(threeSteps),
		mine(sound + "threshold: {count: 3, within: 1m}"), mine(sound + "threshold: {count: 3, within: 1m, by: kind}"),
		mine(sound + "threshold: {count: 3, within: 1m, distinct: kind}"), mine(sound + "threshold: {count: 3, within: 1m, regular: 5%}"),
	} {
		p, _, err := loadPolicy(t, map[string]string{"child": "detections: [own.yaml]", "own": rules})
		if err != nil {
			t.Fatal(err)
		}
		if other, again := digests[p.Detections.Digest()]; again {
			t.Errorf("one digest stands for:\n%s\nand:\n%s", rules, other)
		}
		digests[p.Detections.Digest()] = rules
		described := slices.ContainsFunc(p.Describe(), func(s policy.Statement) bool { return s.Section == "detections" && s.Origin == "own.yaml" })
		if described != (rules != "") || !slices.ContainsFunc(p.Sources, func(s string) bool { return strings.HasSuffix(s, "/own.yaml") }) {
			t.Errorf("the policy does not describe or protect:\n%s", rules)
		}
	}
}

func TestTheDocumentedRulesAreSound(t *testing.T) {
	page, err := os.ReadFile("../../docs/detections.md")
	example, err2 := os.ReadFile("../../examples/detections/team-rules.yaml")
	if err := errors.Join(err, err2); err != nil {
		t.Fatal(err)
	}
	files := []string{string(example)}
	for _, block := range strings.Split(string(page), "```yaml\n")[1:] {
		if block, _, _ = strings.Cut(block, "```"); !strings.Contains(block, "detections:") {
			files = append(files, block)
		}
	}
	for _, text := range files {
		if _, err := load(strings.Replace(text, "version: 1\n", "", 1)); err != nil {
			t.Errorf("%v in:\n%s", err, text)
		}
	}
	for _, r := range defaultRules {
		_, row, _ := strings.Cut(string(page), "\n| `"+r.ID.Text+"` |")
		row, _, _ = strings.Cut(row, "\n")
		for _, c := range r.Cases {
			if !strings.Contains(row, c.Attack) || !strings.Contains(strings.ToLower(row), c.Severity) {
				t.Errorf("the page does not give %s with %s and %s", r.ID.Text, c.Attack, c.Severity)
			}
		}
	}
}
