package access

import (
	"flag"
	"os"
	"path"
	"strings"
	"testing"

	"github.com/bmatcuk/doublestar/v4"
	"pgregory.net/rapid"
)

func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

func compile(t interface{ Fatal(...any) }, rules FileRules) *Matcher {
	m, err := Compile(rules)
	if err != nil {
		t.Fatal(err)
	}
	return m
}

func TestMatch(t *testing.T) {
	m := compile(t, FileRules{
		Rules: []FileRule{
			{ID: "pem", Pattern: "/w/**/*.{pem,p12}", Effect: Denied},
			{ID: "dir", Pattern: "/w/secrets", Effect: Denied},
			{ID: "class", Pattern: "/w/[!a]x", Effect: Denied},
			{ID: "odd", Pattern: Literal("/w/[a]{b,c}*"), Effect: Denied},
			{ID: "env", Pattern: "/w/**/{.env,.env.*}", Effect: Denied, Builtin: true, FilesOnly: true},
			{ID: "hooks", Pattern: "/w/.git/hooks", Effect: ReadOnly, Builtin: true},
		},
		Except:   []string{"/w/.env.test", "/w/ok.pem"},
		Harmless: []string{"/w/**/node_modules"},
	})
	for p, want := range map[string]string{
		"/w/a.pem": "pem", "/w/.hidden/b/c.p12": "pem", "/w/a.pem.txt": "", "/other/a.pem": "",
		"/w/secrets": "dir", "/w/secrets/a/b": "dir", "/w/secrets2": "",
		"/w/bx": "class", "/w/ax": "", "/w/[a]{b,c}*": "odd", "/w/ab": "",
		"/w/.env": "env", "/w/a/.env.local": "env", "/w/.env/bin/python": "",
		"/w/.env.test": "", "/w/ok.pem": "pem",
		"/w/node_modules/a/.env": "", "/w/node_modules/a.pem": "pem",
		"/w/.git/hooks/node_modules/x": "hooks", "/w/.git/hooks/.env": "env",
	} {
		got := ""
		if rule := m.Match(p, false); rule != nil {
			got = rule.ID
		}
		if got != want {
			t.Errorf("Match(%s) = %q, want %q", p, got, want)
		}
	}
}

func TestBadPatterns(t *testing.T) {
	for pattern, want := range map[string]string{
		"a": "not absolute", "/[a": "range", "/{a": "without a }", "/*/../a": "..", `/a\`: "backslash",
		"/" + strings.Repeat("{a,b}", 9): "alternatives",
	} {
		if err := CheckPattern(pattern); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("CheckPattern(%q) = %v, want %q", pattern, err, want)
		}
	}
}

func joined(of ...string) *rapid.Generator[string] {
	return rapid.Map(rapid.SliceOfN(rapid.SampledFrom(of), 1, 4), func(s []string) string {
		return "/" + strings.Join(s, "/")
	})
}

func TestAgreesWithDoublestarAndCursors(t *testing.T) {
	paths := joined("a", "b", "ab", ".a")
	rapid.Check(t, func(t *rapid.T) {
		pattern := joined("a", "b", "*", "a*", "?", "**", "{a,ab}").Draw(t, "pattern")
		m := compile(t, FileRules{Rules: []FileRule{{Pattern: pattern, Effect: Denied}}})
		p, q, below := paths.Draw(t, "p"), paths.Draw(t, "q"), paths.Draw(t, "below")
		want := doublestar.MatchUnvalidated(pattern+"/**", p+"/leaf/leaf/leaf/leaf") && m.Match(p, true) != nil
		for at := p; at != "/"; at = path.Dir(at) {
			want = want || doublestar.MatchUnvalidated(pattern, at)
		}
		if got := m.Match(p, true) != nil; got != want {
			t.Fatalf("Match = %v, want %v", got, want)
		}
		if m.Folder(p).Rule() != m.Match(p, true) {
			t.Fatal("the cursor and Match disagree")
		}
		if !m.Folder(p).MayProtect() && m.Match(p+below, false) != nil {
			t.Fatal("MayProtect missed a rule")
		}
		if m.Folder(p).SameBelow(m.Folder(q)) && m.Match(p+below, false) != m.Match(q+below, false) {
			t.Fatal("SameBelow missed a difference")
		}
	})
}

func FuzzPattern(f *testing.F) {
	f.Add("/a/**/{b,c{d,e}}/[!x]*", "/a/b/c")
	f.Add(`/\[a`, "/{a,b}/[!c]")
	f.Fuzz(func(t *testing.T, pattern, p string) {
		if m, err := Compile(FileRules{Rules: []FileRule{{Pattern: pattern, Effect: Denied}}}); err == nil {
			m.Match(p, false)
		}
		p = path.Clean("/" + p)
		if strings.Contains(p, "\x00") || len(p) > maxPatternBytes/2 {
			return
		}
		if compile(t, FileRules{Rules: []FileRule{{Pattern: Literal(p), Effect: Denied}}}).Match(p, false) == nil {
			t.Fatalf("Literal(%q) does not match it", p)
		}
		if base, rest := SplitPattern(Literal(p)); base != p || rest != "" {
			t.Fatalf("SplitPattern(Literal(%q)) = %q, %q", p, base, rest)
		}
	})
}
