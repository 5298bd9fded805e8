package policy

import (
	"net/url"
	"path"
	"strings"
	"testing"

	"github.com/bmatcuk/doublestar/v4"
	"pgregory.net/rapid"
)

func compilePath(t fataler, text string, denies bool) []pathPattern {
	t.Helper()
	p, err := parsePathPattern(text, denies)
	check(t, err)
	return []pathPattern{p}
}

func TestAllowedPaths(t *testing.T) {
	for _, c := range [][3]string{
		{"/pub/**", `/pub /pub/ /pub/a/b /pub/a/../b /pub//a /p%75b/a /pub/a%2Fb /pub/a;v=1 /pub/100%25 /pub/caf%C3%A9 /pub/a..b`,
			`/public /PUB/a /pub/../x /pub/%2e%2E/x /pub/.%2e%2fx /pub/%252e%252e/x /pub/..;/x /pub/..\x /pub/..%5cx /pub/a//../../x
			/pub/..%20/x /pub/%c0%ae%c0%ae/x /pub/%u002e%u002e/x /pub/%25u002e./x /pub/%ef%bc%8e%ef%bc%8e/x /pub/.%09./x /pub/%00
			/pub/a%2fb/../../x /pub/;/../x /x/../pub/a //pub/a /pub%2Fa /pub/%zz /pub/% * pub/a`},
		{"/r/*/issues", "/r/a/issues /r/a%20b/issues", "/r/a/b/issues /r/a%2Fb/issues /r//issues /r/../issues /r/a%3F/issues /r/a/issues/"},
		{"/**/*.tgz", "/a.tgz /a/b.tgz", "/a.txt /admin;.tgz /admin%3F.tgz /admin%23.tgz /admin%00.tgz"},
		{"/@scope/**", "/@scope%2fname /@scope%2Fname/1.0.0 /%40scope%2fname /@scope/name/-/name-1.tgz", "/@other%2fname /@scope%2f..%2fx"},
		{"/@scope%2fname", "/@scope%2fname /@scope/name", "/@scope%2fother"},
		{"/projects/acme%2Fapp/**", "/projects/acme%2fapp/issues", "/projects/acme/app/issues /projects/acme%2Fapp/../x"},
		{"/a*b*c", "/abc /a-b-b-c", "/ac /ab/c"},
		{"/a%2A", "/a* /a%2a", "/ab"},
	} {
		patterns := compilePath(t, c[0], false)
		for i, want := range []bool{true, false} {
			for p := range strings.FieldsSeq(c[i+1]) {
				if pathsAllow(patterns, readings(p)) != want {
					t.Errorf("allow %s: %s is not %v", c[0], p, want)
				}
			}
		}
	}
}

func TestDeniedPaths(t *testing.T) {
	for _, c := range [][3]string{
		{"/admin/**", `/admin /admin/ /admin/a /ADMIN /%61dmin /%2561dmin //admin /./admin /x/../admin /x/..;/admin /admin;v=1/a
			/x/..%2fadmin /x\..\admin /admin%2Fa /admin./a /admin%20 /admin%3Fx /admin/../x /%ef%bd%81dmin /x%00 /%zz /` + strings.Repeat("a", maxPathBytes),
			"/ /administrator /x/admin /x/../y /a%20b;c /@scope%2fadmin"},
		{"/user", "/user /user/ /User//", "/user/repos /users"},
		{"/Keys/", "/keys/ /keys", "/keys/1"},
		{"/a/*", "/a/b /a/b/ /a/ /a/b%2Fc", "/a /a/b/c"},
		{"/@evil/**", "/@evil%2fname", "/@good%2fname"},
	} {
		patterns := compilePath(t, c[0], true)
		for i, want := range []bool{true, false} {
			for p := range strings.FieldsSeq(c[i+1]) {
				if pathsForbid(patterns, readings(p)) != want {
					t.Errorf("deny %s: %.40s is not %v", c[0], p, want)
				}
			}
		}
	}
}

func joined(separator string, most int, of ...string) *rapid.Generator[string] {
	return rapid.Map(rapid.SliceOfN(rapid.SampledFrom(of), 1, most), func(s []string) string {
		return "/" + strings.Join(s, separator)
	})
}

func TestPlainPathsMatchLikeDoublestar(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		pattern := joined("/", 4, "a", "b", "*", "a*", "*b", "**").Draw(t, "pattern") + "/z"
		p := joined("/", 5, "a", "b", "ab").Draw(t, "path") + "/z"
		want := doublestar.MatchUnvalidated(pattern, p)
		if pathsAllow(compilePath(t, pattern, false), readings(p)) != want || pathsForbid(compilePath(t, pattern, true), readings(p)) != want {
			t.Fatalf("want %v", want)
		}
	})
}

// checkAgainstGo holds the rules to what a Go file server would open.
func checkAgainstGo(t fataler, raw string) {
	decoded, err := url.PathUnescape(raw)
	inside := err == nil && within("/a", path.Clean(decoded))
	if pathsAllow(compilePath(t, "/a/**", false), readings(raw)) && !inside {
		t.Fatal("an allow rule lets out", raw)
	}
	if inside && !pathsForbid(compilePath(t, "/a/**", true), readings(raw)) {
		t.Fatal("a deny rule misses", raw)
	}
}

func TestNoSpellingDodgesAPathRule(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		checkAgainstGo(t, "/a"+joined("", 10, "a", "b", "/", "/", "..", ".", "%2e", "%2f", "%61", ";", `\`, "%25").Draw(t, "path"))
	})
}

func FuzzPath(f *testing.F) {
	f.Add("/a/**/b*", "/a/%2e%2e;x//b")
	f.Add("/@s%2fn", `/a/@s%2f..\%ef%bc%8f`)
	f.Fuzz(func(t *testing.T, pattern, raw string) {
		checkAgainstGo(t, raw)
		if allow, err := parsePathPattern(pattern, false); err == nil && pathsAllow([]pathPattern{allow}, readings(raw)) &&
			!pathsForbid(compilePath(t, pattern, true), readings(raw)) {
			t.Fatalf("%q allows %q but does not deny it", pattern, raw)
		}
	})
}
