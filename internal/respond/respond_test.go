package respond

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

type bench struct {
	*Loop
	*testing.T
	log    []event.Event
	broken bool
}

func compile(t *testing.T, text, rego string) *Rules {
	t.Helper()
	dir := t.TempDir()
	if rego != "" {
		text += "\nrego: [r.rego]"
	}
	err := os.WriteFile(filepath.Join(dir, "r.rego"), []byte("package zariba\n"+rego), 0o600)
	p, parseErr := policy.Parse([]byte("version: 1\nnetwork: {allow: [{host: '*.example.test'}]}\n"+text), policy.Options{Workspace: dir})
	if err = errors.Join(err, parseErr); err != nil {
		t.Fatal(err)
	}
	rules, err := Compile(p)
	if err != nil {
		t.Fatal(err)
	}
	return rules
}

func newBench(t *testing.T, text, rego string) *bench {
	b := &bench{T: t}
	b.Loop = New(Config{Rules: compile(t, text, rego), Apply: func(State) {}, Log: func(e *event.Event) error {
		if b.broken {
			return errors.New("the disk is full")
		}
		e.Seq = uint64(len(b.log) + 1)
		b.log = append(b.log, *e)
		return nil
	}})
	return b
}

func (b *bench) submit(rule, host string) (uint64, policy.Action) {
	seq, action, err := b.Submit(event.Finding{Rule: rule, Severity: event.High, Host: host})
	if (err != nil) != b.broken {
		b.Fatal(err)
	}
	return seq, action
}

func (b *bench) reaches(host string, want bool) {
	b.Helper()
	if d := b.State().Network.DecideConnect(policy.Target{Host: host, Port: 443}); d.Allowed != want {
		b.Errorf("%s: %+v", host, d)
	}
}

func TestThePolicyKnowsTheSameSeverities(t *testing.T) {
	if fmt.Sprint(policy.Severities) != fmt.Sprint(event.Severities) {
		t.Error(policy.Severities, event.Severities)
	}
}

func TestARestrictionHoldsUntilEachOfItsFindingsIsReleased(t *testing.T) {
	b := newBench(t, "respond: {high: block}", "")
	start := b.State().Digest
	first, _ := b.submit("a", "*.x.example.test")
	second, _ := b.submit("b", "*.X.example.test.")
	b.SetRules(compile(t, "respond: {high: block}", ""))
	b.reaches("y.example.test", true)
	for _, seq := range []uint64{first, second} {
		b.reaches("a.x.example.test", false)
		if lifted, err := b.Release(Release{Finding: seq}); err != nil || len(lifted) != 1 {
			t.Fatal(lifted, err)
		}
	}
	b.reaches("a.x.example.test", true)
	digest := start
	for _, e := range b.log {
		if e.Policy != nil {
			if e.Policy.Previous != digest && e.Policy.Lift == "" || e.Policy.Finding == 0 {
				t.Errorf("%+v", e.Policy)
			}
			digest = e.Policy.Digest
		}
	}
	if digest != b.Rules.Policy.Digest {
		t.Error("the policy is not what it was")
	}
}

func TestOneBlockTooManyIsolates(t *testing.T) {
	b := newBench(t, "respond: {high: block}", "")
	for i := range MaxBlocks {
		for range 1 + 20*(1-min(i, 1)) {
			b.submit("a", fmt.Sprintf("h%d.example.test", i))
		}
	}
	b.reaches("other.example.test", true)
	if _, action := b.submit("a", "last.example.test"); action != policy.Isolate || len(b.active) != MaxBlocks+maxAlike {
		t.Error(action, len(b.active))
	}
	b.reaches("other.example.test", false)
}

func TestWithoutALogResponsesHoldAndNothingIsReleased(t *testing.T) {
	b := newBench(t, "respond: {high: isolate}", "")
	b.broken = true
	b.submit("a", "")
	if _, err := b.Release(Release{}); err == nil {
		t.Error("released")
	}
	b.reaches("a.example.test", false)
}

func TestRegoCanOnlyStrengthenAResponse(t *testing.T) {
	for rego, want := range map[string]policy.Action{
		`respond := "alert"`: policy.BlockIt,
		`respond := "kill" if input.finding.rule == "other"`:         policy.BlockIt,
		`respond := "kill" if input.finding.rule == "a"`:             policy.Kill,
		`respond := "freeze" if 1 / (count(input.finding.rule) - 1)`: policy.Isolate, // it fails
	} {
		b := newBench(t, "respond: {high: block}", rego)
		if _, action := b.submit("a", "a.example.test"); action != want {
			t.Errorf("%s: %s", rego, action)
		}
		if _, err := b.Release(Release{}); errors.Is(err, ErrKilled) != (want == policy.Kill) {
			t.Errorf("%s: %v", rego, err)
		}
	}
}

func TestAFloodOfFindingsHidesNoneFromRego(t *testing.T) {
	b := newBench(t, "", "")
	for range 1000 {
		b.submit("noise", "")
	}
	b.submit("grave", "")
	known := b.Loop.Context().Findings
	if len(known) != maxKeptPerRule+1 || !slices.ContainsFunc(known, func(f event.Finding) bool { return f.Rule == "grave" }) {
		t.Errorf("%d findings", len(known))
	}
}

func TestOnlyWhatIsNamedIsReleased(t *testing.T) {
	b := newBench(t, "respond: {high: isolate}", "")
	var findings []uint64
	for i := range maxAlike + 2 {
		if seq, _ := b.submit("a", ""); i != maxAlike {
			findings = append(findings, seq)
		}
	}
	err := b.Observe(&event.Event{Kind: event.FileOpen, Process: new(event.Process), File: &event.File{Sensitive: true}})
	if lifted, _ := b.Release(Release{Sensitive: true}); err != nil || fmt.Sprint(lifted) != "[sensitive]" {
		t.Fatal(lifted, err)
	}
	for _, seq := range findings {
		if _, err := b.Release(Release{Finding: seq}); err != nil {
			t.Fatal(err)
		}
	}
	b.reaches("a.example.test", false) // for the one that nobody has released
	if _, err := b.Release(Release{}); err != nil {
		t.Fatal(err)
	}
	b.reaches("a.example.test", true)
}
