package policy

import (
	"bytes"
	"encoding/gob"
	"slices"
	"strings"
	"testing"
)

// move loads p again under other layers, from what a snapshot would keep of it.
func (s *stage) move(t *testing.T, p *Policy, layers ...Layer) *Policy {
	t.Helper()
	var kept bytes.Buffer
	var origin Origin
	check(t, gob.NewEncoder(&kept).Encode(p.Origin))
	check(t, gob.NewDecoder(&kept).Decode(&origin))
	same, err := origin.Load(s.options())
	if check(t, err); same.Digest != p.Digest {
		t.Fatalf("the origin gives another policy:\n%v\n%v", same.Describe(), p.Describe())
	}
	origin = origin.Over(Central{Layers: layers})
	next, err := origin.Load(s.options())
	check(t, err)
	return next
}

func TestLayersChangeUnderARunningSandbox(t *testing.T) {
	s := newStage(t)
	const built = "files: {read: [$/data], deny: [x]}\nlimits: {memory: 1GB}\n" + aSecret + "\n"
	const own = "network: {allow: [{host: a.test}]}\nlimits: {egress: 9MB}"
	first := s.layer("baseline@1", built)
	start, err := Parse(s.text(own), s.options(first))
	check(t, err)
	start, err = start.WithAllow("granted.test")
	check(t, err)

	for text, want := range map[string]Shortfall{
		built + "network: {deny: [{host: granted.test}]}":        {},
		built + "env: [NEW=1]":                                   {"env cannot change", false},
		built + "mode: learn":                                    {modeToLearn, false},
		strings.Replace(built, "1GB", "2GB", 1):                  {"limits.memory cannot change", false},
		strings.Replace(built, ", deny: [x]", "", 1):             {"files.deny cannot change", false},
		strings.Replace(built, "1GB", "5MB", 1):                  {"limits.memory cannot be tightened", true},
		strings.Replace(built, "[x]", "[x, y]", 1):               {"files.deny cannot be tightened", true},
		strings.Replace(built, "read: [$/data], ", "", 1):        {"files.read cannot be tightened", true},
		strings.Replace(built, "[a.test]", "[b.test]", 1):        {"secrets.KEY cannot be tightened", true},
		built + "processes: {deny: [nc]}\ndecoys: [{env: BAIT}]": {"decoys, processes.deny cannot be tightened", true},
	} {
		second := s.layer("baseline@2", text)
		p := s.move(t, start, second)
		if got := p.Shortfall; got.Closed != want.Closed || !strings.HasPrefix(got.Reason, want.Reason) || (got.Reason == "") != (want.Reason == "") {
			t.Errorf("%s\ngot %+v", text, got)
		}
		if reaches("GET https://a.test/")(p) == want.Closed || p.Network.DecidePublished().Allowed == want.Closed || p.Learning() || start.FixedChanges(p) != nil {
			t.Errorf("%s\ngot %v", text, p.Describe())
		}

		// Its own policy can still be replaced, and that lifts nothing.
		opts := s.options()
		opts.Running = p
		set, err := Parse(s.text(own+"\napprovals: {timeout: 1m}"), opts)
		if check(t, err); p.FixedChanges(set) != nil || set.Shortfall != p.Shortfall || reaches("GET https://a.test/")(set) == want.Closed {
			t.Errorf("%s\nafter policy set: %v, %+v", text, p.FixedChanges(set), set.Shortfall)
		}
		if back := s.move(t, p, first); back.Digest != start.Digest {
			t.Errorf("%s\nafter a roll-back: %v", text, back.Describe())
		}
		second.KeepRunning = true
		if p := s.move(t, start, second); p.Shortfall.Closed || !reaches("GET https://a.test/")(p) || !strings.HasPrefix(p.Shortfall.Reason, want.Reason) {
			t.Errorf("%s\nwhen it may keep running: %+v", text, p.Shortfall)
		}
	}

	p := s.move(t, start, s.layer("baseline@2", strings.Replace(built, "1GB", "1GB, egress: 1MB", 1)+"network: {deny: [{host: granted.test}]}"))
	if p.Limits.Egress != 1e6 || reaches("GET https://granted.test/")(p) || !slices.Equal(p.Overruled, []string{"limits.egress is overruled: baseline@2:limits.egress holds"}) {
		t.Errorf("got %v, %q", p.Limits, p.Overruled)
	}
	keeps := s.layer("baseline@2", built+"processes: {deny: [nc]}")
	keeps.KeepRunning = true
	for named, closed := range map[string]bool{allowAll: false, "files: {deny: [z]}": true} {
		if got := s.move(t, start, keeps, s.layer("named@1", named)).Shortfall; got.Closed != closed || got.Reason == "" {
			t.Errorf("beside %s: %+v", named, got)
		}
	}
	if gone := s.move(t, start); !gone.Shortfall.Closed {
		t.Errorf("it keeps a secret that its baseline's removal has taken away: %+v", gone.Shortfall)
	}
	failing := start.Failing(Central{Layers: []Layer{s.layer("baseline@3", "nonsense: 1")}}, "why")
	wantDecision(t, "failing", failing.Network.DecideName("a.test"), "deny hub:policy: why")
	opts := s.options()
	opts.Running = failing
	_, err = Parse(s.text(own), opts)
	wantFault(t, err, `baseline@3:2:1: unknown key "nonsense"`)
}

func TestEvidenceHasTheLayers(t *testing.T) {
	s := newStage(t)
	layer := s.layer("baseline@4", "rego: [a.rego]\nnetwork: {proxy: 'http://me:hunter2@corp.test:3128'}")
	layer.Bundles = []Bundle{{"corp", "r1", map[string][]byte{"b.rego": []byte("package zariba\n")}}}
	p, err := Parse(s.text(""), s.options(layer))
	check(t, err)
	var all string
	for _, text := range p.Texts() {
		all += text.Name + "\n" + text.Text
	}
	for _, want := range []string{"baseline@4/policy.yaml\n", "baseline@4/a.rego\n", "baseline@4+corp/b.rego\n", "REDACTED@corp.test"} {
		if !strings.Contains(all, want) || strings.Contains(all, "hunter2") {
			t.Errorf("want %q in %s", want, all)
		}
	}
	layer.Bundles[0].Modules = nil
	_, err = Parse(s.text(""), s.options(layer))
	wantFault(t, err, "no good copy of the bundle corp")
}
