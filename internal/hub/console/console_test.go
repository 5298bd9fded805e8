package console

import (
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"path"
	"regexp"
	"strings"
	"testing"
	"time"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/hub/access"
)

const origin = "http://127.0.0.1:7070"

// bench is a console before an API that says which credentials it was given. Its tokens are TENANT/NAME.
type bench struct {
	*testing.T
	*console
	now      time.Time
	revoked  string
	audit    []string
	auditErr error
}

func newBench(t *testing.T) *bench {
	b := &bench{T: t, now: time.Now()}
	b.console = Handler(b, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, "api %q", r.Header.Get("Authorization"))
	})).(*console)
	b.sessions.now = func() time.Time { return b.now }
	return b
}

func (b *bench) Identify(token string) (access.Caller, bool) {
	tenant, name, ok := strings.Cut(token, "/")
	return access.Caller{Tenant: tenant, Name: name, Role: zaribav1.Role_ROLE_VIEWER, Root: name == "root"}, ok && token != b.revoked
}

func (b *bench) Record(by access.Caller, action, _, _ string) error {
	b.audit = append(b.audit, by.Name+": "+action)
	return b.auditErr
}

// wants sends a request with headers, given as names and values, and checks the answer.
func (b *bench) wants(status int, text, request, body string, headers ...string) *httptest.ResponseRecorder {
	b.Helper()
	method, target, _ := strings.Cut(request, " ")
	r, w := httptest.NewRequest(method, origin+target, strings.NewReader(body)), httptest.NewRecorder()
	r.Header.Set("Content-Type", "application/json")
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
	}
	if r.Header.Get("Test-TLS") != "" {
		r.TLS = new(tls.ConnectionState)
	}
	if b.ServeHTTP(w, r); w.Code != status || !strings.Contains(w.Body.String(), text) {
		b.Errorf("%s with %q: got %d %.200q, want %d %q", request, headers, w.Code, w.Body, status, text)
	}
	return w
}

func (b *bench) signIn(token string, headers ...string) (*http.Cookie, string) {
	b.Helper()
	w := b.wants(200, `"role":"viewer"`, "POST "+sessionPath, fmt.Sprintf(`{"token": %q}`, token), append(headers, keyHeader, "none")...)
	var answer struct{ Key string }
	cookie, err := http.ParseSetCookie(w.Header().Get("Set-Cookie"))
	if err := errors.Join(err, json.Unmarshal(w.Body.Bytes(), &answer)); err != nil {
		b.Fatal(err)
	}
	return cookie, answer.Key
}

// session returns the headers of a new one.
func (b *bench) session(token string) []string {
	b.Helper()
	cookie, key := b.signIn(token)
	return []string{"Cookie", cookie.Name + "=" + cookie.Value, keyHeader, key}
}

const aCall = "POST /zariba.v1.WardenService/Stop"

func TestACallNeedsTheCookieTheKeyAndTheOrigin(t *testing.T) {
	b := newBench(t)
	ann, bob := b.session("a/ann"), b.session("a/bob")
	b.wants(200, `api "Bearer a/ann"`, aCall, "", ann...)
	b.wants(200, `api "Bearer a/ann"`, aCall, "", append(ann, "Sec-Fetch-Site", "same-origin", "Origin", origin, "Authorization", "Bearer other")...)
	b.wants(200, `api "Bearer a/ann"`, aCall, "", "Cookie", "zariba-session-7070=tossed; "+bob[1]+"; "+ann[1], keyHeader, ann[3])
	b.wants(200, `api "Bearer own"`, aCall, "", "Authorization", "Bearer own")

	b.wants(200, `api ""`, aCall, "", ann[:2]...)
	b.wants(401, "no session", aCall, "", ann[2:]...)
	b.wants(401, "no session", aCall, "", ann[0], ann[1], keyHeader, bob[3])
	b.wants(403, "are POST requests", "GET /zariba.v1.EventService/SearchEvents", "", ann...)
	for _, foreign := range [][]string{{"Sec-Fetch-Site", "same-site"}, {"Sec-Fetch-Site", "cross-site"}, {"Origin", "http://127.0.0.1:3000"}, {"Origin", "null"}} {
		for _, request := range []string{aCall, "POST " + sessionPath, "DELETE " + sessionPath} {
			b.wants(403, "console's own page", request, `{"token": "a/ann"}`, append(foreign, ann...)...)
		}
	}
	b.wants(403, "console's own page", "POST "+sessionPath, `{"token": "a/ann"}`)
	b.wants(200, `"name":"ann"`, "GET "+sessionPath, "", ann...)
	if w := b.wants(200, "", "GET "+sessionPath, "", ann...); strings.Contains(w.Body.String(), "key") {
		t.Error("the key is told twice")
	}
}

func TestSigningIn(t *testing.T) {
	b := newBench(t)
	if c, _ := b.signIn(" a/ann\r\n"); !c.HttpOnly || c.SameSite != http.SameSiteStrictMode || c.Secure || strings.Contains(c.Value, "ann") {
		t.Errorf("%+v", c)
	}
	for _, secure := range [][]string{{"Test-TLS", "yes"}, {"Origin", "https://hub.example", "Sec-Fetch-Site", "same-origin"}} {
		if c, _ := b.signIn("a/ann", secure...); !c.Secure {
			t.Errorf("with %q, the cookie is not Secure", secure)
		}
	}
	b.wants(401, "unknown", "POST "+sessionPath, `{"token": "wrong"}`, keyHeader, "none")
	b.wants(400, "not JSON", "POST "+sessionPath, `{"token": "a/`+strings.Repeat("n", maxSignInBytes)+`"}`, keyHeader, "none")
	if len(b.audit) != 3 || b.audit[0] != "ann: sign in to the console" {
		t.Error(b.audit)
	}
	b.auditErr = errors.New("the disk is full")
	if w := b.wants(503, "audit trail", "POST "+sessionPath, `{"token": "a/ann"}`, keyHeader, "none"); w.Header().Get("Set-Cookie") != "" {
		t.Error("an unrecorded sign-in has a cookie")
	}
}

func TestASessionEnds(t *testing.T) {
	for why, end := range map[string]func(*bench, []string){
		"signed out": func(b *bench, s []string) { b.wants(200, "", "DELETE "+sessionPath, "", s...) },
		"revoked":    func(b *bench, _ []string) { b.revoked = "a/ann" },
		"expired":    func(b *bench, _ []string) { b.now = b.now.Add(time.Hour) },
		"replaced":   func(b *bench, s []string) { b.signIn("a/bob", s[0], s[1]) },
	} {
		t.Run(why, func(t *testing.T) {
			b := newBench(t)
			s := b.session("a/ann")
			b.now = b.now.Add(lifetime - time.Minute)
			other := b.session("a/bob")
			b.wants(200, "a/ann", aCall, "", s...)
			end(b, s)
			b.wants(401, "no session", aCall, "", s...)
			b.wants(401, "no session", "GET /console/app.js", "", s...)
			b.wants(200, "a/bob", aCall, "", other...)
		})
	}
}

func TestTheTableIsBoundedAndNoTenantEndsAnothersSessions(t *testing.T) {
	b := newBench(t)
	bystander, first := b.session("b/bob"), b.session("a/ann")
	for range maxOfToken - 1 {
		b.now = b.now.Add(time.Millisecond)
		b.session("a/ann")
	}
	b.wants(429, "token has signed in 32 times", "POST "+sessionPath, `{"token": "a/ann"}`, keyHeader, "none")
	b.wants(200, "a/ann", aCall, "", first...)
	b.now = b.now.Add(minAge)
	b.session("a/ann")
	b.wants(401, "no session", aCall, "", first...)

	for i := range maxOfTenant + 10 {
		b.now = b.now.Add(time.Second)
		b.session(fmt.Sprint("a/user", i))
	}
	if len(b.sessions.byCookie) != maxOfTenant+1 {
		t.Errorf("%d sessions", len(b.sessions.byCookie))
	}
	for i := 0; len(b.sessions.byCookie) < maxSessions; i++ {
		b.sessions.byCookie[digest{byte(i), byte(i >> 8)}] = session{token: "c/other", began: b.now}
	}
	b.wants(429, "which is the limit", "POST "+sessionPath, `{"token": "d/dan"}`, keyHeader, "none")
	b.session("default/root")
	b.wants(200, "b/bob", aCall, "", bystander...)
}

func TestWithoutASessionThereIsOnlyTheSignInForm(t *testing.T) {
	b := newBench(t)
	s := b.session("a/ann")
	if w := b.wants(401, "Sign in", "GET /", ""); w.Header().Get("Content-Security-Policy") != contentPolicy {
		t.Error(w.Header())
	}
	b.wants(200, "Sign in", "GET /", "", s[:2]...)
	b.wants(200, "signIn", "GET /console/public/session.js", "")
	for _, request := range []string{"GET /console/app.js", "GET /console/public/../app.js", "GET /console/public/", "GET /console/none", "POST /"} {
		b.wants(401, "no session", request, "")
	}
	b.wants(404, "", "GET /console/pages", "", s[:2]...)
	b.wants(405, "", "POST /", "", s[:2]...)
	tag := b.wants(200, "export function start", "GET /console/app.js", "", s[:2]...).Header().Get("ETag")
	b.wants(304, "", "GET /console/app.js", "", s[0], s[1], "If-None-Match", tag)
}

func TestEveryScriptLoadsAndNoneWritesMarkup(t *testing.T) {
	imports, sinks := regexp.MustCompile(`(?m)^import .* from "(.*)";$`), regexp.MustCompile(`innerHTML|outerHTML|insertAdjacentHTML|document\.write|DOMParser|\beval\(|srcdoc`)
	err := fs.WalkDir(web, "web", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		content, err := web.ReadFile(name)
		if sink := sinks.Find(content); sink != nil || contentTypes[path.Ext(name)] == "" {
			t.Errorf("%s has no known type, or uses %q", name, sink)
		}
		for _, found := range imports.FindAllSubmatch(content, -1) {
			if _, err := web.ReadFile(path.Join(path.Dir(name), string(found[1]))); err != nil {
				t.Errorf("%s: %v", name, err)
			}
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
}
