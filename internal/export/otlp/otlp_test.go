package otlp

import (
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/export/exporttest"
)

const (
	agent = `"process": {"id": 2, "pid": 5, "exe": "/bin/agent", "parent": 1`
	w3c   = "4BF92F3577B34DA6A3CE929D0E0E4736"
)

// run has an event each second.
var run = []string{
	1:  `"kind": "sandbox.start", "run": {"command": ["sh"]}`,
	2:  `"kind": "process.exec", "verdict": "allow", "process": {"id": 1, "pid": 5, "exe": "/bin/sh"}`,
	3:  `"kind": "process.exec", "verdict": "allow", ` + agent + `}`,
	4:  `"kind": "process.exec", "verdict": "deny", "reason": "no", "process": {"id": 3, "pid": 5, "exe": "/bin/nc", "parent": 2}`,
	5:  `"kind": "http.request", "verdict": "ask", "http": {"id": 1, "method": "POST", "host": "m.test"}, ` + agent + `}`,
	6:  `"kind": "http.request", "verdict": "allow", "http": {"id": 1, "method": "POST", "host": "m.test", "status": 200}, ` + agent + `}`,
	7:  `"kind": "tool.call", "verdict": "allow", "tool": {"request": 1, "call": 9, "source": "model", "id": "c", "name": "shell"}, ` + agent + `}`,
	8:  `"kind": "model.call", "verdict": "allow", "model": {"request": 1, "call": 9, "name": "big"}, ` + agent + `}`,
	9:  `"kind": "file.open", "file": {"path": "/f"}, "process": {"id": 4, "pid": 6, "exe": "/bin/fork", "parent": 2}`,
	10: `"kind": "process.exit", "process": {"id": 4, "pid": 6, "exe": "/bin/fork", "parent": 2, "status": 0}`,
	11: `"kind": "tool.result", "tool": {"request": 1, "source": "model", "id": "c"}, ` + agent + `}`,
	12: `"kind": "http.request", "verdict": "deny", "reason": "late", "http": {"id": 1, "method": "GET", "host": "m.test"}, ` + agent + `}`,
	13: `"kind": "exec.start", "trace_id": "` + w3c + `", "exec": {"id": 1, "command": ["make"]}`,
	14: `"kind": "process.exec", "trace_id": "` + w3c + `", "process": {"id": 5, "pid": 7, "exe": "/bin/make", "exec": 1}`,
	15: `"kind": "exec.end", "trace_id": "` + w3c + `", "exec": {"id": 1, "status": 2}`,
	16: `"kind": "process.exit", ` + agent + `, "status": 0}`,
	17: `"kind": "net.close", "net": {"conn": 1}, ` + agent + `}`,
	18: `"kind": "file.write", "file": {"path": "/f"}, "process": {"id": 2}`,
	19: `"kind": "sandbox.end", "run": {"end": "exited", "status": 0}`,
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestSpansAreJoinedByIDsAndSurviveBeingStored(t *testing.T) {
	var spans, stored []Span
	var records []record
	tracer, state := new(Tracer), []byte("{}")
	for seq, text := range run[1:] {
		e := &event.Event{Sandbox: "s1", Seq: uint64(seq + 1), Time: time.Unix(int64(seq+1), 0)}
		must(t, json.Unmarshal([]byte("{"+text+"}"), e))
		spans, records = append(spans, tracer.Add(e)...), append(records, recordOf(e))
		var loaded Tracer
		must(t, json.Unmarshal(state, &loaded))
		stored = append(stored, loaded.Clone().Add(e)...)
		loaded.Add(e)
		state, _ = json.Marshal(&loaded)
	}
	if !reflect.DeepEqual(spans, stored) || string(state) != "{}" {
		t.Errorf("a stored tracer gives\n%+v\nand ends as %s", stored, state)
	}
	names := map[string]string{}
	for _, s := range spans {
		if names[s.Trace+s.ID] != "" {
			t.Errorf("%s has the id of %s", s.Name, names[s.Trace+s.ID])
		}
		names[s.Trace+s.ID] = s.Name
	}
	var got []string
	for _, s := range spans {
		parent := names[s.Trace+s.Parent]
		for _, l := range s.Links {
			parent = "~" + names[l.Trace+l.Span]
		}
		unfinished := slices.ContainsFunc(s.Attributes, func(a attribute) bool { return a.Key == "zariba.unfinished" })
		got = append(got, fmt.Sprintf("%s < %s %d-%d %q %t", s.Name, parent, s.Start/1e9, s.End/1e9, s.Status.Message, unfinished))
	}
	want := []string{
		`sh < sandbox 2-3 "" false`, `nc < agent 4-4 "denied: no" false`, `POST m.test < agent 6-6 "" false`, `chat big < POST m.test 6-8 "" false`,
		`fork < agent 9-10 "" false`, `execute_tool shell < chat big 7-11 "" false`, `GET m.test < POST m.test 12-12 "denied: late" false`,
		`exec < ~sandbox 13-15 "exit status 2" false`, `agent < sh 3-16 "" false`, `sandbox <  1-19 "" false`, `make < exec 14-19 "" true`,
	}
	if !slices.Equal(got, want) {
		t.Errorf("got\n%s", strings.Join(got, "\n"))
	}
	for i, r := range records {
		if names[r.Trace+r.Span] == "" {
			t.Errorf("the record of event %d belongs to no span", i+1)
		}
	}
	if got := records[12].Trace; got != strings.ToLower(w3c) {
		t.Errorf("a trace id of W3C's has become %s", got)
	}
}

func TestOpenSpansAreBounded(t *testing.T) {
	tracer, ended := new(Tracer), 0
	for i := range 2 * maxOpen {
		ended += len(tracer.Add(&event.Event{Kind: event.ProcessExec, Process: &event.Process{ID: uint64(i + 1), PID: int32(i), Exe: "/x"}}))
	}
	if open := len(tracer.Close()); open != maxOpen || open+ended != 2*maxOpen+1 {
		t.Errorf("%d spans were open, and %d given out", open, ended)
	}
}

func TestARecordHasEveryField(t *testing.T) {
	e, r := exporttest.Full(), NewRequest("1.0")
	e.Time = time.Unix(-5, 0)
	r.AddLog(&event.Origin{ID: "s1", Labels: map[string]string{"team": "web"}}, e)
	text, err := json.Marshal(r)
	must(t, err)
	for _, want := range []string{
		`"timeUnixNano":"0"`, `{"key":"zariba.label.team","value":{"stringValue":"web"}}`, `{"key":"zariba.http.port","value":{"intValue":"9"}}`,
		`{"key":"zariba.http.git.creates","value":{"arrayValue":{"values":[{"stringValue":"http.git.creates"},`, `{"key":"zariba.file.shared","value":{"boolValue":true}}`,
		`{"key":"zariba.run.labels","value":{"kvlistValue":{"values":[{"key":"a",`, `{"key":"zariba.process.status","value":{"intValue":"14"}}`,
	} {
		if !strings.Contains(string(text), want) {
			t.Errorf("no %s in %s", want, text)
		}
	}
}
