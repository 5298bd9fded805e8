package agent

import (
	"bytes"
	"fmt"
	"strings"
	"testing"
)

func onLane(lane, message string) []byte { return []byte(`{"stream_id":"` + lane + `",` + message[1:]) }

const (
	create    = `{"type":"response.create","model":"m","input":"hi","max_output_tokens":9}`
	added     = `{"type":"response.output_item.added","item":{"type":"custom_tool_call","call_id":"t","name":"bash","input":""}}`
	done      = `{"type":"response.output_item.done","item":{"type":"custom_tool_call","call_id":"t","name":"bash","input":%q}}`
	completed = `{"type":"response.completed","response":{"id":"r","usage":{"input_tokens":90,"output_tokens":9}}}`
)

func TestASocketsLanesAreJudgedAndCountedApart(t *testing.T) {
	f := newFixture(t, "models: {allow: [m]}\nlimits: {tokens: 90}")
	f.reviews = true
	s := f.exchange(responses).Socket()
	for message, want := range map[string]string{
		strings.Replace(create, `"m"`, `"large"`, 1):                                   ruleModels,
		`{"type":"ping","type":"response.create","input":"hi"}`:                        ruleUnjudged,
		`{"type":"response.steer","input":[{"content":[{"file_url":"https://a.b"}]}]}`: ruleProvider,
	} {
		holds(t, message, string(s.FromClient(onLane("a", message))), "Rule: "+want)
		same(t, f.story(), "model.call deny 0/0/0")
	}
	same(t, string(s.FromClient(onLane("a", create)))+string(s.FromClient(onLane("b", create)))+string(s.FromClient([]byte("ping"))), "")
	passes := func(lane, message string, want int) {
		t.Helper()
		if pass, d := s.FromServer(onLane(lane, message)); len(pass) != want || d != nil {
			t.Errorf("%s lets %d messages pass, with %v", message, len(pass), d)
		}
	}
	passes("a", added, 0)
	passes("b", added, 0)
	passes("a", fmt.Sprintf(done, "ls"), 2)
	passes("a", completed, 1)
	same(t, f.story(), "tool.call allow model t bash ls\nmodel.call allow r completed 90/0/9")
	holds(t, "steering", string(s.FromClient([]byte(`{"type":"response.steer","input":"more"}`))), ruleTokens)
	f.story()
	pass, d := s.FromServer(onLane("b", fmt.Sprintf(done, "forbidden")))
	if d == nil || len(pass) != 1 || !bytes.Contains(pass[0], []byte(`Rule: rego. Reason: not that","status":400,"stream_id":"b"`)) {
		t.Errorf("the client gets %q", pass)
	}
	s.Close()
	same(t, f.story(), "tool.call deny model t bash forbidden\nmodel.call allow denied 23/0/3 estimated")
}

// FuzzSocket holds that the server's messages pass unchanged unless reviewed, and that nothing stays reserved.
func FuzzSocket(fuzz *testing.F) {
	fuzz.Add(strings.Join([]string{">" + create, added, fmt.Sprintf(done, "ls"), completed, `{"type":"error"}`, ">" + create}, "\n"), true)
	rules := newFixture(fuzz, "")
	fuzz.Fuzz(func(t *testing.T, talk string, reviews bool) {
		f := &fixture{t: t, watch: New(*rules.watch.rules.Load()), network: rules.network, reviews: reviews}
		s := f.exchange(responses).Socket()
		for message := range strings.SplitSeq(talk, "\n") {
			if request, ok := strings.CutPrefix(message, ">"); ok {
				s.FromClient([]byte(request))
				continue
			}
			s.Room(false, len(message))
			if pass, d := s.FromServer([]byte(message)); !reviews && (d != nil || len(pass) != 1 || string(pass[0]) != message) {
				t.Fatalf("%q became %q", message, pass)
			} else if d != nil {
				break
			}
		}
		if s.Close(); f.watch.meter.reserved != 0 || f.watch.buffered.Load() != 0 {
			t.Fatal("tokens or bytes are still reserved")
		}
	})
}
