package query

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/google/cel-go/common/types"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// grammar gives the forms of each type: B is a condition, S a text, I a number and L a list of texts.
// The forms before the empty one end the recursion. A V is the variable of a loop, if there is one.
var grammar = map[rune][]string{
	'B': {"true", "false", "file.shared", "process.in_memory", `kind == "file.open"`, `"net.connect" != kind`, `kind in ["file.open", "dns.query"]`,
		`kind.startsWith("file.")`, "has(file.to)", "has(process.status)", "has(process.argv)", "has(net.port)", "has(http.git)", "has(file.shared)",
		"has(http.git.deletes)", "has(run.labels)", "file == null", "null != net", "http.git == null", "file == file", `run.labels.team == "a"`, "",
		"(B && B)", "(B || B)", "(B && B)", "(B || B)", "(B && B || B)", "!(B)", "(B ? B : B)", "((B) == (B))", "S == S", "S != S", "S < S", "I == I", "I != I",
		"I < I", "I <= I", "I > I", "I >= I", "I < 1.5", "I in [0, 443, 2]", "I in []", "S in L", `S.base() in ["b.C", "file.open"]`, `S.ext() in [".open", ".com", ".é", ".ok"]`, `S.ext() in ["", ".c"]`,
		"S in [S, S]", "S.startsWith(S)", "S.endsWith(S)", "S.contains(S)",
		`S.matches("^/?[a-c]")`, `matches(S, "é$")`, "S.matches(S)", "L.exists(v, B)", "L.all(v, B)", "L.exists(v, V == S)", "L.exists_one(v, B)",
		"L.exists(kind, B)", "L == L", "finding.related.exists(n, n == I)", "dyn(S) == I"},
	'S': {`""`, `"a"`, `"/a/b.C"`, `"file.open"`, `"("`, `"é"`, "kind", "verdict", "workspace", "file.path", "file.to", "process.exe", "net.addr", "dns.name", "V",
		"file.target()", "", "S.base()", "S.ext()", "S.lower()", "S.domain()", "S.addressKind()", "S.trimPrefix(S)", "(S + S)", "(B ? S : S)", "L[I]", "string(I)", "string(S)",
		"(B ? file : file).path", "(B ? file : file).target()"},
	'I': {"0", "1", "2", "-1", "443", "seq", "net.port", "net.sent", "process.pid", "process.uid", "process.status", "http.status", "",
		"size(S)", "S.size()", "size(L)", "(B ? I : I)", "(I + I)", "(I / I)", "int(I)"},
	'L': {"process.argv", "process.argv", "http.git.deletes", `["a", "", "/a/b.C"]`, "", "[S]", "(B ? L : L)", "(L + L)", "L.filter(v, B)", "L.map(v, S)"},
}

func generate(rng *rand.Rand, symbol rune, depth int, inLoop bool) string {
	if symbol == 'V' {
		return map[bool]string{true: "v", false: "task"}[inLoop]
	}
	forms := grammar[symbol]
	if split := slices.Index(forms, ""); depth == 0 || rng.IntN(4) == 0 {
		forms = forms[:split]
	} else {
		forms = forms[split+1:]
	}
	form := forms[rng.IntN(len(forms))]
	var text strings.Builder
	for i, r := range form {
		if (grammar[r] == nil && r != 'V') || i > 0 && form[i-1] >= 'a' && form[i-1] <= 'z' {
			text.WriteRune(r)
		} else {
			text.WriteString(generate(rng, r, max(depth-1, 0), inLoop || strings.Contains(form[:i], "(v,")))
		}
	}
	return text.String()
}

func randomEvent(rng *rand.Rand) *event.Event {
	text := func() string {
		all := []string{"", "a", "/a", "/a/b.C", "é", "\xff.É", "10.0.0.1", "x.y.example.com", "file.open", "a.COM", "a.o\u212a"}
		return all[rng.IntN(len(all))]
	}
	texts := func() []string { return []string{text(), text(), text()}[:rng.IntN(4)] }
	coin := func() bool { return rng.IntN(2) == 0 }
	e := &event.Event{Seq: rng.Uint64N(3), Kind: []event.Kind{event.FileOpen, event.NetConnect, event.DNSQuery}[rng.IntN(3)], Verdict: event.Verdict(text())}
	for _, add := range []func(){
		func() {
			e.File = &event.File{Path: text(), To: text(), Op: []string{"rename", "link"}[rng.IntN(2)], Shared: coin()}
		},
		func() {
			e.Process = &event.Process{PID: rng.Int32N(3) - 1, UID: rng.Uint32(), Exe: text(), Argv: texts(), InMemory: coin()}
			if coin() {
				e.Process.Status = new(rng.IntN(2))
			}
		},
		func() { e.Net = &event.Net{Addr: text(), Port: uint16(443 * rng.IntN(2)), Sent: rng.Uint64()} },
		func() { e.DNS = &event.DNS{Name: text()} },
		func() { e.Run = &event.Run{Labels: map[string]string{text(): "a", "team": text()}} },
		func() { e.Finding = &event.Finding{Related: []uint64{1}} },
		func() {
			if e.HTTP = (&event.HTTP{Status: rng.IntN(3)}); coin() {
				e.HTTP.Git = &event.Git{Deletes: texts()}
			}
		},
	} {
		if rng.IntN(3) > 0 {
			add()
		}
	}
	return e
}

// agree compares the closures with cel-go on some events, and returns on how many they decided by themselves.
func agree(t *testing.T, rng *rand.Rand, c *Checked, events int) (decided int) {
	t.Helper()
	program := c.Program()
	for range events {
		f := &Frame{Event: randomEvent(rng), Workspace: "/a"}
		value, wantErr := program.slow(f)
		var got, want any
		var err error
		if c.Root.Type == Bool {
			got, want = false, value == types.True
			if specific := c.For(f.Event.Kind); specific != nil {
				got, err = specific.Match(f)
			}
			if general, _ := program.Match(f); general != got {
				t.Fatalf("%s gives %v for the kind %s, and %v for any", c.Source, got, f.Event.Kind, general)
			}
		} else if got, err = program.Text(f); value != nil && c.Root.Type != Texts {
			want = fmt.Sprint(value.Value())
		} else if want = ""; value != nil {
			want = got // a list is spelt in one place only
		}
		if got != want || (err == nil) != (wantErr == nil) {
			t.Fatalf("%s gives %#v, %v; cel-go gives %#v, %v\non %+v\n%+v\n%+v", c.Source, got, err, want, wantErr, f.Event, f.Event.File, f.Event.Process)
		}
		if _, s := program.text(f); s != undecided {
			decided++
		}
	}
	return decided
}

func TestClosuresAgreeWithCEL(t *testing.T) {
	const expressions, events = 1500, 30
	rng, decided := rand.New(rand.NewPCG(1, 2)), 0
	for i := range expressions {
		source := generate(rng, rune("BBBBBSIL"[i%8]), 1+i%3, false)
		c, err := check(ruleEnv, source, Other)
		if err == nil {
			decided += agree(t, rng, c, events)
		} else if !strings.Contains(err.Error(), "invalid matches argument") {
			t.Fatalf("%s: %v", source, err)
		}
	}
	if decided < expressions*events/2 {
		t.Errorf("the closures decided only %d of %d cases, so little was compared", decided, expressions*events)
	}
}

func FuzzAgreement(f *testing.F) {
	rng := rand.New(rand.NewPCG(3, 4))
	for range 30 {
		f.Add(generate(rng, 'B', 2, false))
	}
	f.Fuzz(func(t *testing.T, source string) {
		if c, err := Check(source, Other); err == nil {
			agree(t, rand.New(rand.NewPCG(5, 6)), c, 10)
		}
	})
}

func TestAConditionIsCompiledOnlyForTheKindsThatCanMeetIt(t *testing.T) {
	for source, want := range map[string]int{
		`kind == "gap" && string(time) != ""`:                           1,
		`kind.startsWith("net.") && kind != "net.connect"`:              4,
		`kind in ["gap", "dns.query"] || kind == "net.send" && seq > 1`: 3,
		`kind == "gap" || file.shared`:                                  len(event.Kinds),
	} {
		c, err := Check(source, Bool)
		if err != nil {
			t.Fatal(err)
		}
		if got := slices.DeleteFunc(slices.Clone(event.Kinds), func(k event.Kind) bool { return c.For(k) == nil }); len(got) != want {
			t.Errorf("%s is compiled for %v", source, got)
		}
	}
}

func TestMethods(t *testing.T) {
	for source, want := range map[string]string{
		`"/a/b.tar.GZ".base()`: "b.tar.GZ", `"/a/b.tar.GZ".ext()`: ".gz", `"/a.d/b".ext()`: "", `"/w/a".trimPrefix(workspace)`: "/a",
		`"a.b.example.co.uk".domain()`: "example.co.uk", `"localhost".domain()`: "localhost", `"192.0.2.1".domain()`: "192.0.2.1",
		`"::ffff:10.0.0.1".addressKind()`: "private", `"8.8.8.8".addressKind()`: "public", `"example.test".addressKind()`: "",
		`file.target()`: "/new", `["a", "b"].map(s, s + "!")`: "a! b!",
	} {
		c, err := Check(source, Other)
		if err != nil {
			t.Fatal(err)
		}
		f := &Frame{Event: &event.Event{File: &event.File{Path: "/old", To: "/new", Op: "replace"}}, Workspace: "/w"}
		if got, err := c.Program().Text(f); got != want || err != nil {
			t.Errorf("%s gives %q, %v", source, got, err)
		}
	}
}

func TestEveryKindIsListed(t *testing.T) {
	file, err := parser.ParseFile(token.NewFileSet(), "../event/event.go", nil, 0)
	if err != nil {
		t.Fatal(err)
	}
	var declared []event.Kind
	for node := range ast.Preorder(file) {
		if spec, ok := node.(*ast.ValueSpec); ok && fmt.Sprint(spec.Type) == "Kind" {
			name, _ := strconv.Unquote(spec.Values[0].(*ast.BasicLit).Value)
			declared = append(declared, event.Kind(name))
		}
	}
	if !slices.Equal(declared, event.Kinds) {
		t.Errorf("event.Kinds is %v, want %v", event.Kinds, declared)
	}
}
