package gateway_test

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway"
	"github.com/zariba-sandbox/zariba/internal/gateway/secrets"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

const (
	tokenURL         = "https://other.test/oauth/token"
	formType         = "application/x-www-form-urlencoded"
	realClientSecret = "dummy-client+secret"
)

// loginWorld has a login whose token URL is on other.test, and whose access tokens are for api.test.
type loginWorld struct {
	*world
	set                           *secrets.Set
	file                          string
	access, refresh, clientSecret string // placeholders

	lock     sync.Mutex
	grants   int
	forms    []url.Values // that other.test has received
	lifetime int
	// answer, if set, writes the reply of other.test.
	answer func(rw http.ResponseWriter, r *http.Request, reply string)
}

func newLoginWorld(t *testing.T, rules, from string) *loginWorld {
	dir := policy.Resolve(t.TempDir())
	l := &loginWorld{file: dir + "/refresh", lifetime: 3600}
	check(t, os.WriteFile(l.file, []byte("dummy-refresh-0\n"), 0o600))
	p, err := policy.Parse(fmt.Appendf(nil, `{version: 1, secrets: {ACCESS: {from: %q, hosts: [api.test], oauth: {
  token_url: %q, client_id: app, client_secret: "env:CLIENT", refresh_token_as: REFRESH, client_secret_as: CLIENT}}}}`, from, tokenURL),
		policy.Options{File: dir + "/policy.yaml", Workspace: t.TempDir()})
	check(t, err)
	l.set, err = secrets.Load(p.Secrets, func(name string) string {
		return map[string]string{"CLIENT": realClientSecret, "REFRESH": "dummy-refresh-0"}[name]
	})
	check(t, err)
	l.world = newWorld(t, rules, l.serveLogin, func(c *gateway.Config) { c.Secrets = l.set })
	placeholders := l.set.Placeholders()
	l.access, l.refresh, l.clientSecret = placeholders["ACCESS"], placeholders["REFRESH"], placeholders["CLIENT"]
	return l
}

// serveLogin grants new tokens for any request to other.test, and echoes the request's form.
func (l *loginWorld) serveLogin(rw http.ResponseWriter, r *http.Request) {
	if r.Host == "api.test" {
		if r.URL.Path == "/reject" {
			rw.WriteHeader(http.StatusUnauthorized)
		}
		say(rw, r.Header.Get("X-Key"))
		return
	}
	body, _ := io.ReadAll(r.Body)
	form, _ := url.ParseQuery(string(body))
	l.lock.Lock()
	l.grants, l.forms = l.grants+1, append(l.forms, form)
	reply, answer := fmt.Sprintf(`{"access_token":"dummy-access-%d","refresh_token":"dummy-refresh-%[1]d","expires_in":%d,"echo":%q}`, l.grants, l.lifetime, body), l.answer
	l.lock.Unlock()
	if rw.Header().Set("Content-Type", "application/json"); answer != nil {
		answer(rw, r, reply)
	} else {
		say(rw, reply)
	}
}

func (l *loginWorld) answerWith(answer func(rw http.ResponseWriter, r *http.Request, reply string)) {
	l.lock.Lock()
	defer l.lock.Unlock()
	l.answer = answer
}

// spent returns the refresh tokens that other.test has received since the last call.
func (l *loginWorld) spent() string {
	l.lock.Lock()
	defer l.lock.Unlock()
	var tokens []string
	for _, form := range l.forms {
		tokens = append(tokens, form.Get("refresh_token"))
	}
	l.forms = nil
	return strings.Join(tokens, " ")
}

func (l *loginWorld) saved(t *testing.T) string {
	content, err := os.ReadFile(l.file)
	check(t, err)
	return strings.TrimSpace(string(content))
}

// post sends a form, and checks that no real value comes back.
func (l *loginWorld) post(t *testing.T, version int, target, form string, headers ...string) (a answer, reply map[string]any) {
	t.Helper()
	resp, err := l.client(version).Do(request(t, "POST", target, strings.NewReader(form), append(headers, "Content-Type", formType)...))
	if a = readAnswer(t, resp, err); strings.Contains(a.text, "dummy") {
		t.Errorf("%s %s: the sandbox got %s", target, form, a.text)
	}
	_ = json.Unmarshal([]byte(a.text), &reply) // then it stays empty
	return a, reply
}

// keyFor returns what a host receives for a placeholder.
func (l *loginWorld) keyFor(t *testing.T, host string, placeholder any) string {
	t.Helper()
	l.taken()
	fetch(t, l.client(1), "GET", "https://"+host+"/", "X-Key", fmt.Sprint(placeholder))
	for _, r := range l.taken() {
		if r.Method == http.MethodGet {
			return r.Header.Get("X-Key")
		}
	}
	return ""
}

func TestTheWardenRefreshesALogin(t *testing.T) {
	l := newLoginWorld(t, openRules, "file:refresh")
	var requests sync.WaitGroup
	for range 8 {
		requests.Go(func() {
			equal(t, "echo", fetch(t, l.client(1), "GET", "https://api.test/", "X-Key", l.access).text, l.access)
		})
	}
	requests.Wait()
	equal(t, "request", l.forms[0].Encode(), "client_id=app&client_secret=dummy-client%2Bsecret&grant_type=refresh_token&refresh_token=dummy-refresh-0")
	equal(t, "one grant", l.spent(), "dummy-refresh-0")
	equal(t, "access token", l.keyFor(t, "api.test", l.access), "dummy-access-1")
	equal(t, "file", l.saved(t), "dummy-refresh-1")

	// Another sandbox rotates the token. A 401 brings one refresh, and its short life the next.
	check(t, os.WriteFile(l.file, []byte("dummy-refresh-elsewhere"), 0o600))
	l.lock.Lock()
	l.lifetime = 1
	l.lock.Unlock()
	fetch(t, l.client(1), "GET", "https://api.test/reject", "X-Key", l.access)
	eventually(t, "two more grants are made", func() bool { return len(l.logged(event.SecretRefresh, "", "got an access token")) >= 3 }, l.dump)
	if spent := l.spent(); !strings.HasPrefix(spent, "dummy-refresh-elsewhere dummy-refresh-2") {
		t.Errorf("spent %s", spent)
	}
}

func TestAFailedLoginSaysWhy(t *testing.T) {
	for rules, why := range map[string]string{openRules: "answered 400 invalid_grant", "allow: [{host: api.test}]": "no rule allows"} {
		t.Run(why, func(t *testing.T) {
			l := newLoginWorld(t, rules, "file:refresh")
			l.answerWith(func(rw http.ResponseWriter, _ *http.Request, _ string) {
				http.Error(rw, `{"error":"invalid_grant","error_description":"dummy-refre…"}`, http.StatusBadRequest)
			})
			a := fetch(t, l.client(1), "GET", "https://api.test/", "X-Key", l.access)
			if a.StatusCode != http.StatusForbidden || !strings.Contains(a.text, why) {
				t.Errorf("got %s %s", a.Status, a.text)
			}
			equal(t, "rule", l.expect(event.SecretRefresh, "", why).Rule, "gateway:secret")
			equal(t, "the token host was asked", l.spent() != "", rules == openRules)
		})
	}
}

func TestAClientRefreshesALogin(t *testing.T) {
	eachVersion(t, "https", func(t *testing.T, version int) {
		l := newLoginWorld(t, openRules, "env:REFRESH")
		n := 0
		for coding, compress := range compressors {
			l.answerWith(func(rw http.ResponseWriter, _ *http.Request, reply string) {
				rw.Header().Set("Content-Encoding", coding)
				c := compress(rw)
				defer drop(c)
				_, _ = io.WriteString(c, reply)
			})
			l.taken()
			_, reply := l.post(t, version, tokenURL, "grant_type=refresh_token&refresh_token="+l.refresh, "Authorization", basic(l.clientSecret))
			equal(t, "Basic", l.taken()[0].Header.Get("Authorization"), basic(url.QueryEscape(realClientSecret)))
			equal(t, "spent", l.spent(), fmt.Sprint("dummy-refresh-", n))
			n++
			equal(t, "refresh token", reply["refresh_token"], any(l.refresh))
			equal(t, "access token", l.keyFor(t, "api.test", reply["access_token"]), fmt.Sprint("dummy-access-", n))
		}
		l.expect(event.SecretRefresh, "", "gateway:secret: the server replaced the refresh token of ACCESS, and the new one is not saved")
		equal(t, "warnings", len(l.set.Warnings()), 1)
	})
}

func TestARefreshTokenGoesNowhereElse(t *testing.T) {
	l := newLoginWorld(t, openRules, "file:refresh")
	good := "grant_type=refresh_token&refresh_token=" + l.refresh
	for _, c := range [][2]string{
		{tokenURL + "/", good}, {tokenURL + "?a=1", good}, {"https://other.test/OAuth/./%74oken", good}, {"https://other.test/v2/grant", good},
		{"http://other.test/oauth/token", good},
		{tokenURL, "grant_type=password&refresh_token=" + l.refresh},
		{tokenURL, good + "&grant_type=password"},
		{tokenURL, good + "x&state=" + l.refresh + "&scope=" + l.clientSecret},
	} {
		_, reply := l.post(t, 1, c[0], c[1], "X-Key", l.refresh)
		equal(t, c[0]+" received", reply["echo"], any(c[1]))
		if spent := l.spent(); !strings.HasPrefix(spent, l.refresh) || l.taken()[0].Header.Get("X-Key") != l.refresh {
			t.Errorf("%s %s: the server received %s", c[0], c[1], spent)
		}
	}
	equal(t, "at the API", l.keyFor(t, "api.test", l.refresh+l.clientSecret), l.refresh+l.clientSecret)

	// A login made inside has tokens of its own, and leaves the user's alone.
	_, reply := l.post(t, 1, tokenURL, "grant_type=authorization_code&code=1&client_secret="+l.clientSecret)
	l.spent()
	l.post(t, 1, tokenURL, fmt.Sprint("grant_type=refresh_token&refresh_token=", reply["refresh_token"]))
	equal(t, "its refresh token", l.spent(), "dummy-refresh-9")
	equal(t, "its refresh token at the API", any(l.keyFor(t, "api.test", reply["refresh_token"])), reply["refresh_token"])
	equal(t, "its access token at another host", any(l.keyFor(t, "other.test", reply["access_token"])), reply["access_token"])
	equal(t, "file", l.saved(t), "dummy-refresh-0")
}

func TestUnreadableTokenRepliesAreWithheld(t *testing.T) {
	l := newLoginWorld(t, openRules, "file:refresh")
	for _, c := range []struct {
		target, body string
		status, want int
	}{
		{tokenURL, "<access_token>dummy-new</access_token>", 200, 502},
		{tokenURL, `{"access_token":{"value":"dummy-new"}}`, 200, 502},
		{tokenURL, `{"access_token":"dummy-new"` + strings.Repeat(" ", 1<<20) + "}", 200, 502},
		{tokenURL, "access_token=dummy-new-token&scope=repo", 200, 200},
		{tokenURL, "<p>dummy-refresh-0 is wrong", 400, 400},
		{"https://other.test/keys", `["` + strings.Repeat("k", 1<<20) + `"]`, 200, 200},
	} {
		l.answerWith(func(rw http.ResponseWriter, _ *http.Request, _ string) { rw.WriteHeader(c.status); say(rw, c.body) })
		a, _ := l.post(t, 1, c.target, "grant_type=refresh_token&refresh_token="+l.refresh)
		if a.StatusCode != c.want || c.want == 502 && a.Header.Get("Zariba-Rule") != "gateway:secret" || c.target != tokenURL && a.text != c.body {
			t.Errorf("%.50s: got %s %.200s", c.body, a.Status, a.text)
		}
	}
}

func TestOnlyAGrantAddsTokens(t *testing.T) {
	l := newLoginWorld(t, openRules, "file:refresh")
	for _, c := range []struct {
		target, extra string
		status        int
		works         bool
	}{
		{"https://other.test/echo", "", 200, false},
		{tokenURL, "", 400, false},
		{tokenURL, `,"error":"slow_down"`, 200, false},
		{tokenURL, `,"error":null`, 200, true},
	} {
		l.answerWith(func(rw http.ResponseWriter, _ *http.Request, _ string) {
			rw.WriteHeader(c.status)
			say(rw, `{"access_token":"dummy-chosen","refresh_token":"dummy-successor"`+c.extra+"}")
		})
		_, reply := l.post(t, 1, c.target, "grant_type=refresh_token&refresh_token="+l.refresh)
		equal(t, "the placeholder works", l.keyFor(t, "api.test", reply["access_token"]) == "dummy-chosen", c.works)
		equal(t, "the text is masked", l.set.Redact("dummy-chosen") != "dummy-chosen", c.works)
		equal(t, "the file is replaced", l.saved(t) == "dummy-successor", c.works)
	}
}

func TestARotationOutlastsItsClient(t *testing.T) {
	l := newLoginWorld(t, openRules, "file:refresh")
	ctx, leave := context.WithCancel(t.Context())
	left := make(chan struct{})
	l.answerWith(func(rw http.ResponseWriter, _ *http.Request, reply string) { leave(); <-left; say(rw, reply) })
	req := request(t, "POST", tokenURL, strings.NewReader("grant_type=refresh_token&refresh_token="+l.refresh), "Content-Type", formType)
	if resp, err := l.client(1).Do(req.WithContext(ctx)); err == nil {
		_ = resp.Body.Close()
		t.Error("the request was answered")
	}
	l.expect(event.HTTPRequest, event.Allow, "") // it is overdue, long after the client has gone
	close(left)
	check(t, l.gateway.Close())
	equal(t, "file", l.saved(t), "dummy-refresh-1")
}

func TestAnOpenResponseMasksANewToken(t *testing.T) {
	l := newLoginWorld(t, openRules, "file:refresh")
	granted := make(chan struct{})
	l.answerWith(func(rw http.ResponseWriter, r *http.Request, reply string) {
		if r.URL.Path == "/feed" {
			rw.Header().Set("Content-Type", "text/event-stream")
			say(rw, "open\n")
			<-granted
			reply = "dummy-access-2\n"
		}
		say(rw, reply)
	})
	resp, err := l.client(1).Get("https://other.test/feed")
	check(t, err)
	defer func() { check(t, resp.Body.Close()) }()
	lines := bufio.NewScanner(resp.Body)
	lines.Scan()
	equal(t, "access token", l.keyFor(t, "api.test", l.access), "dummy-access-2")
	close(granted)
	lines.Scan()
	equal(t, "the feed", lines.Text(), l.access)
}
