package ocsf_test

import (
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/export/exporttest"
	"github.com/zariba-sandbox/zariba/internal/ocsf"
	"github.com/zariba-sandbox/zariba/internal/ocsf/ocsftest"
)

const process = `"process": {"id": 7, "pid": 12, "uid": 1000, "exe": "/usr/bin/curl", "argv": ["curl", "a b"], "parent": 5, "ancestors": ["/usr/bin/dash"]`

// Each case is an event, and attributes that its OCSF form must have.
var cases = [][2]string{
	{`"kind": "sandbox.start", "run": {"name": "box"}`, "type_uid=600203 app.name=box app.uid=s1 time=1700000000123"},
	{`"kind": "sandbox.end", "run": {"end": "detection", "status": 123}`, "type_uid=600204 status_id=2 status_code=123 status_detail=detection"},
	{`"kind": "sandbox.limit", "run": {"limit": "disk"}`, "type_uid=600299 activity_name=sandbox.limit severity_id=2"},
	{`"kind": "sandbox.pause"`, "type_uid=600207"},
	{`"kind": "sandbox.resume"`, "type_uid=600206"},
	{`"kind": "sandbox.snapshot", "run": {"snapshot": {"name": "ready"}}`, "type_uid=600299 unmapped.zariba.run.snapshot.name=ready"},
	{`"kind": "sandbox.assign", "run": {"name": "box", "identity": "spiffe://a/b"}`, "type_uid=600299 unmapped.zariba.run.identity=spiffe://a/b"},
	{`"kind": "sandbox.evidence"`, "type_uid=600299"},
	{`"kind": "exec.start", "exec": {"id": 2, "command": ["ls"]}, "trace_id": "t1"`, "class_uid=6003 resources.0.name=ls resources.0.uid=s1:exec:2 trace.uid=t1"},
	{`"kind": "exec.end", "exec": {"id": 2, "status": 0}, "task": "job"`, "status_id=1 metadata.correlation_uid=job"},
	{`"kind": "child.request", "verdict": "deny", "rule": "delegation:rights", "child": {"command": ["ls"]}`, "class_uid=6003 resources.0.name=ls action_id=2"},
	{`"kind": "child.start", "child": {"sandbox": "s2", "name": "a/1"}`, "class_uid=6003 resources.0.name=a/1 resources.0.uid=s2"},
	{`"kind": "child.end", "child": {"sandbox": "s2", "name": "a/1", "status": 0}`, "status_id=1 resources.0.uid=s2"},
	{`"kind": "process.fork", ` + process + `}`, "type_uid=100701"},
	{`"kind": "process.exec", "verdict": "allow", ` + process + `, "sha256": "ab"}`, "type_uid=100701 process.pid=12 process.file.hashes.0.value=ab actor.process.name=dash actor.process.uid=s1:process:5 action_id=1"},
	{`"kind": "process.exec", "verdict": "deny", "rule": "processes.deny[0]", "process": {"id": 1, "exe": "/nc", "sha256": "unhashable"}`, "actor.app_name=Zariba action_id=2 policy.name=processes.deny[0] process.file.hashes=<nil>"},
	{`"kind": "process.exit", ` + process + `, "status": 0}`, "type_uid=100702 exit_code=0"},
	{`"kind": "process.privilege", ` + process + `, "syscall": "setresuid"}`, "type_uid=100705"},
	{`"kind": "process.privilege", ` + process + `, "syscall": "capset"}`, "type_uid=100799"},
	{`"kind": "process.syscall", ` + process + `, "syscall": "ptrace"}`, "type_uid=100304 kernel.system_call=ptrace"},
	{`"kind": "process.copy", ` + process + `}`, "type_uid=100799"},
	{`"kind": "file.open", "file": {"path": "/etc/hosts", "op": "read"}, ` + process + `}`, "type_uid=100114 file.name=hosts actor.process.user.uid=1000"},
	{`"kind": "file.load", "file": {"path": "/lib/a.so", "op": "library"}, ` + process + `}`, "type_uid=100501 module.file.path=/lib/a.so"},
	{`"kind": "file.missing", "file": {"path": ".ssh/id_rsa"}, ` + process + `}`, "type_uid=100114 status_id=2"},
	{`"kind": "file.create", "file": {"path": "/d", "op": "dir"}, ` + process + `}`, "type_uid=100101 file.type_id=2"},
	{`"kind": "file.write", "file": {"path": "/f", "op": "write"}, "process": {"id": 9}`, "type_uid=100103 actor.process.uid=s1:process:9 actor.process.pid=<nil>"},
	{`"kind": "file.write", "file": {"path": "/f", "op": "chmod"}, ` + process + `}`, "type_uid=100107"},
	{`"kind": "file.rename", "file": {"path": "/f", "to": "/g"}, ` + process + `}`, "type_uid=100105 file_result.path=/g"},
	{`"kind": "file.delete", "file": {"path": "/f", "op": "file"}, ` + process + `}`, "type_uid=100104"},
	{`"kind": "dns.query", "dns": {"name": "a.test", "type": "A", "answer": "198.18.0.1"}`, "type_uid=400301 query.hostname=a.test answers.0.rdata=198.18.0.1"},
	{`"kind": "dns.query", "verdict": "deny", "dns": {}`, "type_uid=400301 disposition_id=2"},
	{`"kind": "net.connect", "net": {"conn": 3, "protocol": "tcp", "host": "a.test", "addr": "198.18.0.1", "port": 22, "upstream": "[2001:db8::1]:22"}`, "type_uid=400101 dst_endpoint.ip=2001:db8::1 dst_endpoint.hostname=a.test dst_endpoint.port=22 connection_info.direction_id=2"},
	{`"kind": "net.connect", "verdict": "deny", "net": {"protocol": "udp", "addr": "192.0.2.1", "port": 53}`, "type_uid=400105 dst_endpoint.ip=192.0.2.1 connection_info.direction_id=2"},
	{`"kind": "net.connect", "net": {"protocol": "unix", "addr": "@bus"}`, "dst_endpoint.name=@bus connection_info.direction_id=4"},
	{`"kind": "net.listen", "net": {"protocol": "tcp", "addr": "::", "port": 80}`, "type_uid=400107"},
	{`"kind": "net.accept", "net": {"conn": 4, "protocol": "tcp", "peer": "127.0.0.1:5000"}`, "src_endpoint.port=5000 connection_info.direction_id=1"},
	{`"kind": "net.send", "net": {"protocol": "tcp", "host": "a.test", "sent": 5}`, "type_uid=400106 traffic.bytes_out=5"},
	{`"kind": "net.close", "net": {"conn": 4, "protocol": "tcp", "peer": "127.0.0.1:5000", "sent": 5, "received": 6}`, "type_uid=400102 traffic.bytes_out=6 traffic.bytes_in=5"},
	{`"kind": "http.request", "http": {"id": 8, "conn": 3, "scheme": "https", "method": "POST", "host": "a.test", "port": 443, "path": "/x", "status": 201}`, "type_uid=400206 http_request.url.url_string=https://a.test:443/x http_response.code=201 http_request.uid=s1:request:8 connection_info.uid=s1:conn:3"},
	{`"kind": "http.request", "verdict": "ask", "http": {"scheme": "http", "method": "PROPFIND", "host": "192.0.2.1"}`, "type_uid=400299 http_request.http_method=<nil> dst_endpoint.ip=192.0.2.1 disposition_id=14"},
	{`"kind": "secret.use", "secret": {"name": "KEY", "host": "a.test", "request": 8}`, "resources.0.name=KEY api.request.uid=s1:request:8"},
	{`"kind": "secret.refresh", "secret": {"name": "KEY"}`, "api.operation=secret.refresh"},
	{`"kind": "secret.seen", "secret": {"name": "aws-key", "host": "a.test"}`, "dst_endpoint.hostname=a.test"},
	{`"kind": "model.call", "model": {"host": "m.test", "api": "openai-chat", "name": "big", "input_tokens": 3, "output_tokens": 4}`, "type_uid=600301 ai_model.name=big message_context.total_tokens=7"},
	{`"kind": "tool.call", "tool": {"name": "shell", "id": "c1"}`, "resources.0.uid=c1"},
	{`"kind": "tool.result", "tool": {}`, "api.operation=tool.result"},
	{`"kind": "finding", "finding": {"rule": "r", "severity": "critical", "attack": "T1552.001", "cause": 2, "host": "a.test"}, ` + process + `}`, "type_uid=200401 severity_id=5 finding_info.attacks.0.technique.uid=T1552 finding_info.related_events.0.uid=s1:2 evidences.0.process.pid=12"},
	{`"kind": "finding", "finding": {"rule": "r", "severity": "info", "attack": "AML.T0051", "heuristic": true}`, "severity_id=1 confidence_id=1 finding_info.attacks.0.technique.uid=AML.T0051"},
	{`"kind": "response", "response": {"action": "isolate", "finding": 3}`, "type_uid=700101 command_uid=s1:3"},
	{`"kind": "approval", "approval": {"id": "q", "state": "approved", "what": "GET"}`, "disposition_id=8"},
	{`"kind": "policy.change", "verdict": "allow", "policy": {"digest": "sha256:1"}`, "type_uid=300403 entity.uid=sha256:1"},
	{`"kind": "gap", "reason": "lost", "gap": {"source": "guard"}`, "type_uid=600801 severity_id=3 message=lost"},
	{`"kind": "later.kind"`, "type_uid=600299 activity_name=later.kind"},
}

func lookUp(value any, path string) any {
	for name := range strings.SplitSeq(path, ".") {
		if list, ok := value.([]any); ok {
			value = list[0]
		} else {
			object, _ := value.(map[string]any)
			value = object[name]
		}
	}
	return value
}

func TestEveryKindIsValidAndSaysWhatHappened(t *testing.T) {
	validate, covered := ocsftest.Validator(t), map[event.Kind]bool{}
	for _, c := range cases {
		e := &event.Event{Seq: 4, Sandbox: "s1", Owner: "ann", Session: "night", Time: time.UnixMilli(1700000000123)}
		if err := json.Unmarshal([]byte("{"+c[0]+"}"), e); err != nil {
			t.Fatal(c[0], err)
		}
		encoded, err := json.Marshal(ocsf.Convert(&event.Origin{Name: "box", Tenant: "acme", Labels: map[string]string{"team": "web", "empty": ""}}, e, "1.0"))
		if err != nil {
			t.Fatal(err)
		}
		got := validate(encoded)
		for want := range strings.FieldsSeq(c[1] + " device.name=box device.owner.name=ann actor.session.uid=night metadata.tenant_uid=acme metadata.tags.0.name=empty metadata.uid=s1:4 metadata.event_code=" + string(e.Kind)) {
			if path, value, _ := strings.Cut(want, "="); fmt.Sprint(lookUp(got, path)) != value {
				t.Errorf("want %s, got %v in %s", want, lookUp(got, path), encoded)
			}
		}
		covered[e.Kind] = true
	}
	for _, kind := range event.Kinds {
		if !covered[kind] {
			t.Errorf("%s has no case", kind)
		}
	}
}

// A field that events gain is set here with no change, and so is what a broken kernel could leave out.
func TestEventsWithEveryFieldOrNoneAreValid(t *testing.T) {
	validate := ocsftest.Validator(t)
	for _, c := range cases {
		shape := new(event.Event)
		if err := json.Unmarshal([]byte("{"+c[0]+"}"), shape); err != nil {
			t.Fatal(err)
		}
		for _, e := range []*event.Event{exporttest.Full(), exporttest.Hollow()} {
			e.Kind, e.Verdict, e.Sandbox, e.Seq = shape.Kind, shape.Verdict, "s1", 4
			for field, value := range reflect.ValueOf(e).Elem().Fields() {
				if value.Kind() == reflect.Pointer && reflect.ValueOf(shape).Elem().FieldByIndex(field.Index).IsNil() {
					value.SetZero()
				}
			}
			encoded, err := json.Marshal(ocsf.Convert(new(event.Origin), e, ""))
			if err != nil {
				t.Fatal(err)
			}
			validate(encoded)
		}
	}
}
