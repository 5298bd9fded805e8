package story

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// forms returns r as text, HTML and JSON.
func forms(t testing.TB, r *Report) []string {
	var text, page bytes.Buffer
	data, err := json.Marshal(r)
	if err = errors.Join(err, r.WriteText(&text), r.WriteHTML(&page)); err != nil {
		t.Fatal(err)
	}
	return []string{text.String(), page.String(), string(data)}
}

func TestReportTellsTheRun(t *testing.T) {
	s := newScript(t)
	s.answer(s.agent, "r1", "job")
	subshell := s.fork(s.exec(s.agent, "sh", "-c", "job"))
	s.add(event.Event{Kind: event.ProcessFork, Process: subshell})
	curl := s.exec(subshell, "curl")
	s.denied(curl)
	blocked := s.finding(s.denied(curl), "probe", event.Low, "block", "far.test")
	s.finding(2, "grave", event.Critical, "isolate", "")
	s.add(event.Event{Kind: event.PolicyChange, Policy: &event.Policy{Lift: "block", Target: "far.test", Finding: blocked}})
	result := s.result("job")
	s.answer(s.agent, "r2")
	s.add(event.Event{Kind: event.Gap, Reason: "full", Gap: &event.GapInfo{Source: "capture"}})
	r := reportOf(t, s.log)

	sh := r.Processes[0].Children[0]
	got := fmt.Sprintln(r.Headline(), r.Findings[0].Response, r.Findings[1].Response, r.Findings[1].Released, r.Denials[0].Count,
		r.Destinations[0].Host, r.Destinations[0].Denied, r.Destinations[1].Requests, *r.Models[0], r.ToolCalls[0].Result == result,
		sh.Origin(), sh.Children[0].Denials, sh.Children[0].Findings, len(r.Gaps), r.LeftOut)
	if want := "2 findings (1 critical, 1 low) and 2 denials isolate block far.test true 2 far.test 2 2 {m  2 {200 0 14 false}} true tool call #5, inferred 2 1 1 []\n"; got != want {
		t.Errorf("\n got %swant %s", got, want)
	}
	for _, form := range forms(t, r) {
		if !strings.Contains(form, "its arguments hold the call") {
			t.Errorf("a finding's chain is missing from\n%s", form)
		}
	}
}

// noisy is a log of about 8 events a round, made as it is read, with two rare findings at its end.
func noisy(t testing.TB, rounds int) Log {
	return func(visit func(*event.Event) error) error {
		s := newScript(t)
		var seq uint64
		flush := func() error {
			for _, e := range s.events {
				if seq++; e.Finding != nil {
					e.Finding.Cause = seq - 1
				}
				if e.Seq = seq; visit(e) != nil {
					return errEnough
				}
			}
			s.events = s.events[:0]
			return nil
		}
		raise := func(p *event.Process, rule string, severity event.Severity) {
			s.add(event.Event{Kind: event.FindingRaised, Process: p, Finding: &event.Finding{Rule: rule, Severity: severity}})
		}
		for i := range rounds {
			command := fmt.Sprint("job", i)
			s.add(event.Event{Kind: event.ToolCall, Process: s.agent, Tool: &event.Tool{Source: "model", ID: command, Command: command}})
			p := s.exec(s.agent, command)
			s.add(event.Event{Kind: event.FileCreate, Process: p, File: &event.File{Path: "/w/" + command, Shared: true}})
			s.request(p, command+".test", event.Deny, "default")
			raise(p, "noise", event.High)
			s.exit(p)
			s.result(command)
			if err := flush(); err != nil {
				return err
			}
		}
		last := s.exec(s.agent, "needle")
		raise(last, "rare-grave", event.Critical)
		s.denied(last)
		raise(last, "rare-mild", event.Info)
		return flush()
	}
}

func heap() uint64 {
	var m runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&m)
	return m.HeapAlloc
}

func TestNoiseCostsNeitherFindingsNorMemory(t *testing.T) {
	const rounds = 72000
	var peaks [2]uint64 // in the first half of each reading, and in the second
	log := func(visit func(*event.Event) error) error {
		return noisy(t, rounds)(func(e *event.Event) error {
			if e.Seq%(rounds/2) == 0 {
				half := min(1, e.Seq/(4*rounds+1))
				peaks[half] = max(peaks[half], heap())
			}
			return visit(e)
		})
	}
	r := reportOf(t, log)
	if peaks[1] > peaks[0]*5/4 || peaks[1] > 200<<20 {
		t.Errorf("the heap grows from %d to %d bytes", peaks[0], peaks[1])
	}
	if first, last := r.Findings[0], r.Findings[len(r.Findings)-1]; first.Rule != "rare-grave" || last.Rule != "rare-mild" || r.Totals.Findings != rounds+2 {
		t.Errorf("the findings go from %s to %s, of %d", first.Rule, last.Rule, r.Totals.Findings)
	}
	if !slices.ContainsFunc(r.Processes[0].Children, func(n *Node) bool { return n.Command == "needle" }) {
		t.Error("the tree lacks the process of a finding")
	}
	for _, form := range forms(t, r) {
		if len(form) > 3<<20 || !strings.Contains(form, "71,502 findings") || !strings.Contains(form, "rare-mild") {
			t.Errorf("a form of %d bytes does not say what it has and lacks: %q", len(form), r.LeftOut)
		}
	}
}

func TestFilesShowTheirNetChange(t *testing.T) {
	s := newScript(t)
	for _, step := range []string{"create /tmp1", "write /tmp1", "rename /tmp1 /old", "create /new", "write /new", "delete /gone", "create /.git/a", "delete /.git/b"} {
		words := append(strings.Fields(step), "")
		s.add(event.Event{Kind: event.Kind("file." + words[0]), File: &event.File{Path: words[1], To: words[2], Op: "replace", Shared: true}})
	}
	var got []string
	for _, f := range reportOf(t, s.log).Files {
		got = append(got, f.Change+" "+f.Path)
	}
	if want := []string{"written /old", "created /new", "deleted /gone", "written /.git/"}; !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}

func BenchmarkReport(b *testing.B) {
	for b.Loop() {
		reportOf(b, noisy(b, 125000))
	}
}

// scramble fills v with text and small numbers, so that ids meet and form loops.
func scramble(v reflect.Value, random *rand.Rand, text string) {
	switch v.Kind() {
	case reflect.String:
		words := []string{text, text, text, "", "model", "deny", "allow", "ask", "asked", "high", "isolate", "response:isolate", "detection"}
		v.SetString(words[random.IntN(len(words))])
	case reflect.Uint64, reflect.Uint16:
		v.SetUint(random.Uint64N(24))
	case reflect.Int32:
		v.SetInt(random.Int64N(8))
	case reflect.Bool:
		v.SetBool(random.IntN(2) == 0)
	case reflect.Map:
		v.Set(reflect.ValueOf(map[string]string{text: text}))
	case reflect.Slice:
		n := random.IntN(4)
		v.Set(reflect.MakeSlice(v.Type(), n, n))
		for i := range n {
			scramble(v.Index(i), random, text)
		}
	case reflect.Pointer:
		if random.IntN(7) == 0 || v.Type() == reflect.TypeFor[*event.Process]() && random.IntN(4) > 0 {
			v.Set(reflect.New(v.Type().Elem()))
			scramble(v.Elem(), random, text)
		}
	case reflect.Struct:
		for i := range v.NumField() {
			if v.Field(i).CanSet() {
				scramble(v.Field(i), random, text)
			}
		}
	}
}

// Whatever a log holds, every event can be explained, and all that is written is inert.
func FuzzAnyLog(f *testing.F) {
	for seed := range uint64(20) {
		f.Add(seed, "<img src=x>\"'\x1b[2J\n\t\u202e\xff"+strings.Repeat("é", int(seed%2)*3000))
	}
	kinds := []event.Kind{
		event.SandboxStart, event.SandboxEnd, event.ProcessExec, event.ProcessExec, event.ProcessExit, event.FileRename, event.NetConnect,
		event.NetClose, event.HTTPRequest, event.SecretUse, event.ModelCall, event.ToolCall, event.ToolResult, event.FindingRaised,
	}
	f.Fuzz(func(t *testing.T, seed uint64, text string) {
		random, s := rand.New(rand.NewPCG(seed, 0)), &script{TB: t}
		for range 40 {
			var e event.Event
			if scramble(reflect.ValueOf(&e).Elem(), random, text); random.IntN(8) > 0 {
				e.Kind = kinds[random.IntN(len(kinds))]
			}
			s.add(e)
		}
		all := forms(t, reportOf(t, s.log))
		if strings.Contains(all[1], "<img") {
			t.Error("the page has markup from the log")
		}
		var out strings.Builder
		for _, e := range s.events {
			_, _ = io.WriteString(&out, Describe(e))
			_ = s.why(e.Seq).WriteText(&out)
		}
		for _, form := range append(all, out.String()) {
			if i := strings.IndexFunc(form, func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }); i >= 0 || !utf8.ValidString(form) {
				t.Errorf("not inert: %q", form[max(0, i-80):i+1])
			}
		}
	})
}
