package profile

import (
	"fmt"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/detect"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/profile/act"
	"github.com/zariba-sandbox/zariba/internal/profile/trace"
	"github.com/zariba-sandbox/zariba/internal/profile/used"
	"github.com/zariba-sandbox/zariba/internal/respond"
)

const workspace, home = "/tmp/no such [project]", "/home/no-such-user"

// events reads lines such as "read PATH", "GET PATH" and "!exec PATH", where ! is a denial.
func events(lines ...string) (all []*event.Event) {
	for _, line := range lines {
		line, denied := strings.CutPrefix(line, "!")
		verb, p, _ := strings.Cut(line, " ")
		if rest, ok := strings.CutPrefix(p, "./"); ok {
			p = workspace + "/" + rest
		}
		e := &event.Event{Verdict: map[bool]event.Verdict{false: event.Allow, true: event.Deny}[denied], File: &event.File{Path: p, Op: verb}}
		switch verb {
		case "read", "write":
			e.Kind = event.FileOpen
		case "make":
			e.Kind = event.FileCreate
		case "delete":
			e.Kind = event.FileDelete
		case "library":
			e.Kind, e.File.SHA256 = event.FileLoad, strings.Repeat("a", 64)
		case "exec", "other":
			e.Kind, e.File, e.Process = event.ProcessExec, nil, &event.Process{Exe: p, SHA256: strings.Repeat(map[string]string{"exec": "a", "other": "b"}[verb], 64)}
		case "dns":
			e.Kind, e.File, e.DNS = event.DNSQuery, nil, &event.DNS{Name: p}
		case "tcp":
			e.Kind, e.File, e.Net = event.NetConnect, nil, &event.Net{Conn: 1, Protocol: "tcp", Host: p, Port: 22}
		default:
			e.Kind, e.File, e.HTTP = event.HTTPRequest, nil, &event.HTTP{Method: verb, Scheme: "https", Host: "a.test", Port: 443, Path: p}
		}
		all = append(all, e)
	}
	return all
}

func profileOf(t *testing.T, lines ...string) (*policy.Profile, []byte) {
	r := used.New()
	r.Start.Workspace, r.Files = workspace, &used.Tree{Trace: &trace.Trace{Layout: trace.Layout{Home: home}}}
	for _, e := range events(lines...) {
		if err := r.Observe(e); err != nil {
			t.Fatal(err)
		}
	}
	text, notes, err := Make([]*used.Run{r}, home)
	if err != nil || notes != nil {
		t.Fatal(err, notes)
	}
	p, err := policy.ParseProfile("p", text, policy.Options{Workspace: workspace, Home: home})
	if err != nil {
		t.Fatal(err)
	}
	return p, text
}

func has(p *policy.Profile, line string) bool {
	for a := range act.Of(events(line)[0]) {
		if ok, _ := p.Has(a); !ok {
			return false
		}
	}
	return true
}

func TestWhatIsNormalAndWhatIsDrift(t *testing.T) {
	for _, c := range [][3]string{ // what was done; what is like it; what is not
		{"read ./src/a/b.go", "read ./src/c.go", "read ./secrets/a,write ./src/a/b.go,read ./c.go"},
		{"write /tmp/x/y", "read /tmp/z", "read ./a"},
		{"read /", "read /", "read /etc/passwd"},
		{"read /proc/12/maps", "read /proc/345/maps", "read /proc/1/environ"},
		{"read " + home + "/.cache/pip/a/b", "read " + home + "/.cache/pip/c", "read " + home + "/.cache/huggingface/token"},
		{"read /usr/share/zoneinfo/UTC", "read /usr/share/zoneinfo/Asia/Tokyo", "read /usr/share/doc/a"},
		{"make ./sedabcdef,delete ./sedabcdef", "make ./sedX1y2Z3", "make ./Makefile2"},
		{"make ./a.json.123456789,delete ./a.json.123456789", "make ./a.json.4000000000", "make ./b.json"},
		{"make ./tmpa_b_cdef,delete ./tmpa_b_cdef", "make ./tmp12345678", "make ./a"},
		{"make ./out.Xb3dQ9", "make ./out.zzzzzz", "make ./out.sh"},
		{"make ./0cc175b9c0f1,make ./0cc175b9c0f1/a", "make ./ffe175b9c0f1/b", "write ./src/a,read ./deploy/key"},
		{"make ./1766000000.json", "make ./1766000001.json", "write ./package.json"},
		{"make ./a1b2c3", "make ./XyZxYz", "write ./Makefile"},
		{"make ./123e4567-e89b-12d3-a456-426614174000", "make ./aaaaaaaa-bbbb-cccc-dddd-eeeeeeeeeeee", "write ./Makefile"},
		{"read /", "write /dev/null,write /dev/pts/3", "write /dev/stash,write /dev/net/stash,write /dev/shm/a"},
		{"GET /v/5,GET /@a%2fb", "GET /v/6", `GET /v/5%2f..%2f..%2fadmin,GET /v/5%5C%2e.%5Cb,GET /v/5\..\b,GET /@a/b`},
		{"make ./templates", "make ./templates", "make ./tempest"},
		{"make /tmp/go-build123456789,exec /tmp/go-build123456789/main", "exec /tmp/go-build4000000000/main", "other /tmp/go-build123456789/main,exec /tmp/main"},
		{"library /lib/a.so", "library /lib/a.so,read /lib/a.so", "library /lib/b.so,exec /lib/a.so"},
		{"GET /users/7/keys", "GET /users/1234/keys", "GET /users/me/keys,POST /users/7/keys,GET /users/7/keys/x"},
		{"GET /o/123e4567-e89b-12d3-a456-426614174000.json", "GET /o/aaaaaaaa-bbbb-cccc-dddd-eeeeeeeeeeee.json", "GET /o/a.sh"},
		{"GET /a/-/a-1.0.0.tgz", "GET /a/-/a-1.0.0.tgz", "GET /a/-/a-1.0.1.tgz,GET /b/-/b-1.0.0.tgz"},
		{"GET /a/1/b", "GET /a/2/b", "GET /a/2/../b,GET /a/2/%2E%2e/b"},
		{"tcp a.test,tcp 2001:db8::1", "dns a.test,tcp 2001:db8::1", "dns b.a.test,GET /"},
		{"dns a.test", "dns a.test", "tcp a.test"},
		{"!read ./.env,!exec /bin/nc", "!read ./.env,!other /bin/nc", "read ./.env,exec /bin/nc,!read ./key"},
	} {
		p, text := profileOf(t, strings.Split(c[0], ",")...)
		for i, lines := range c {
			for line := range strings.SplitSeq(lines, ",") {
				if has(p, line) != (i < 2) {
					t.Errorf("%q should be normal: %v, in\n%s", line, i < 2, text)
				}
			}
		}
	}
}

func TestManyRequestsAreGivenByTheirFolders(t *testing.T) {
	var lines []string
	for i := range 2 * maxPaths {
		lines = append(lines, fmt.Sprintf("GET /files/p%d/x", i))
	}
	if p, text := profileOf(t, lines...); !has(p, lines[7]) || has(p, "GET /admin") || len(text) > 1000 {
		t.Errorf("%s", text)
	}
}

func FuzzARunKeepsToItsOwnProfile(f *testing.F) {
	for _, name := range []string{"a b ", "*{[\\", "\x1b\xff\n", "a: #b", "“x, y", "tmp.Ab3dE9xx", "~", "%2e%2e", "é\u202e", `"'`, "a.test:"} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, name string) {
		if len(name) > 255 || strings.Trim(name, ".") == "" || strings.ContainsAny(name, "/\x00") {
			return
		}
		lines := []string{"make ./" + name, "read /" + name, "exec /opt/" + name, "write /etc/" + name + "/a", "GET /" + name, "!read " + home + "/" + name}
		p, text := profileOf(t, lines...)
		for _, line := range lines {
			if !has(p, line) {
				t.Errorf("%q is drift from\n%s", line, text)
			}
		}
	})
}

func TestARenameIsDriftAtEachEnd(t *testing.T) {
	p, _ := profileOf(t, "write /normal/a")
	engine, err := detect.New(policy.Detections{Rules: []policy.DetectionRule{{
		ID: policy.Phrase{Text: policy.DriftRule}, Cases: []policy.DetectionCase{{When: policy.Phrase{Text: "true"}, Severity: "medium", Quiet: 1 << 40, Profile: p}},
	}}})
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range [][2]string{{"/normal/a", "/from/a"}, {"/other/a", "/other/a"}, {"/other/b", ""}} { // where to; what the finding names
		hits := engine.Observe(&event.Event{Kind: event.FileRename, Verdict: event.Allow, File: &event.File{Path: "/from/a", To: c[0]}})
		if (len(hits) == 0) != (c[1] == "") || len(hits) > 0 && !strings.Contains(hits[0].Finding.Message, c[1]) {
			t.Errorf("to %s: %v", c[0], hits)
		}
	}
}

func TestAFloodOfDriftIsBoundedAndHidesNothing(t *testing.T) {
	p, _ := profileOf(t, "read /etc/hosts")
	pol, err := policy.Parse([]byte("version: 1\nrespond: {medium: block}\n"), policy.Options{})
	if err != nil {
		t.Fatal(err)
	}
	pol.Detections.Rules = []policy.DetectionRule{{
		ID: policy.Phrase{Text: policy.DriftRule}, Cases: []policy.DetectionCase{{When: policy.Phrase{Text: "true"}, Severity: "medium", Quiet: 1 << 40, Profile: p}},
	}}
	engine, err := detect.New(pol.Detections)
	if err != nil {
		t.Fatal(err)
	}
	count := 0
	for i := range 10_000 {
		count += len(engine.Observe(events(fmt.Sprintf("read /d%d/a", i))[0]))
	}
	if hits := engine.Observe(events("dns new.test")[0]); count != 65 || len(hits) != 1 || hits[0].Finding.Host != "new.test" {
		t.Errorf("%d findings, and then %v", count, hits)
	}

	rules, err := respond.Compile(pol)
	if err != nil {
		t.Fatal(err)
	}
	loop := respond.New(respond.Config{Rules: rules, Log: func(*event.Event) error { return nil }, Apply: func(respond.State) {}})
	for i := range 65 {
		if loop.State().Restrictions.Isolated != "" {
			t.Fatal("isolated after", i)
		}
		_ = loop.Observe(events(fmt.Sprintf("tcp h%d.test", i))[0])
	}
	if loop.State().Restrictions.Isolated == "" {
		t.Error("hosts past the limit are neither blocked nor cut off")
	}
}
