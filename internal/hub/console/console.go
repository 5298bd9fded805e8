// Package console serves a hub's web console: its files, and the sessions that let a browser call the API.
// It holds no data of the fleet's. Each call from a page goes on to the hub's gate with the session's token.
package console

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"connectrpc.com/connect"

	"github.com/zariba-sandbox/zariba/internal/hub/access"
)

const (
	// keyHeader marks a call from the console, and holds the session's key. No other origin may send it.
	keyHeader   = "Zariba-Console"
	sessionPath = "/console/session"

	maxSignInBytes = 4 << 10
	signInTime     = 10 * time.Second

	contentPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; " +
		"form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)

var errNoSession = errors.New("there is no session, or it has ended; sign in")

// Gate is what the console needs of an access.Gate.
type Gate interface {
	Identify(token string) (access.Caller, bool)
	Record(by access.Caller, action, sandbox, detail string) error
}

type console struct {
	gate     Gate
	api      http.Handler
	sessions *sessions
	origins  http.CrossOriginProtection
}

// Handler serves the console in front of api, which must ask every request for a token.
func Handler(gate Gate, api http.Handler) http.Handler {
	return &console{gate: gate, api: api, sessions: newSessions(gate.Identify, time.Now)}
}

func (c *console) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	isFile := r.URL.Path == "/" || strings.HasPrefix(r.URL.Path, filePrefix) && r.URL.Path != sessionPath
	if !isFile && r.URL.Path != sessionPath && r.Header.Get(keyHeader) == "" {
		c.api.ServeHTTP(w, r) // a cookie alone counts for nothing
		return
	}
	for name, value := range map[string]string{
		"Content-Security-Policy": contentPolicy, "X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY", "Cache-Control": "no-store",
		"Cross-Origin-Opener-Policy": "same-origin", "Cross-Origin-Resource-Policy": "same-origin", "Referrer-Policy": "same-origin",
	} {
		w.Header().Set(name, value)
	}
	switch {
	case isFile:
		_, signedIn := c.sessions.find(cookies(r), nil)
		serveFile(w, r, signedIn)
	case r.Header.Get(keyHeader) == "" || c.origins.Check(r) != nil:
		refuse(w, r, connect.CodePermissionDenied, errors.New("the request does not come from the console's own page"))
	case r.URL.Path == sessionPath && r.Method == http.MethodPost:
		c.signIn(w, r)
	default:
		c.serveSession(w, r)
	}
}

// serveSession serves what needs both halves of a session.
func (c *console) serveSession(w http.ResponseWriter, r *http.Request) {
	s, ok := c.sessions.find(cookies(r), new(r.Header.Get(keyHeader)))
	switch {
	case !ok:
		refuse(w, r, connect.CodeUnauthenticated, errNoSession)
	case r.URL.Path == sessionPath && r.Method == http.MethodGet:
		describe(w, s.caller, "")
	case r.URL.Path == sessionPath && r.Method == http.MethodDelete:
		c.sessions.end(s)
		setCookie(w, r, "", -1)
	case r.Method != http.MethodPost: // the check of the origin passes over GET
		refuse(w, r, connect.CodePermissionDenied, errors.New("the console's calls are POST requests"))
	default:
		r = r.Clone(r.Context())
		r.Header.Del("Cookie")
		r.Header.Del(keyHeader)
		r.Header.Set("Authorization", "Bearer "+s.token)
		c.api.ServeHTTP(w, r)
	}
}

func (c *console) signIn(w http.ResponseWriter, r *http.Request) {
	_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(signInTime)) // a server's writers all can
	var form struct{ Token string }
	if json.NewDecoder(http.MaxBytesReader(w, r.Body, maxSignInBytes)).Decode(&form) != nil { // its error may quote the token
		refuse(w, r, connect.CodeInvalidArgument, fmt.Errorf("the request is not JSON of up to %d bytes with a token", maxSignInBytes))
		return
	}
	s, cookie, key, err := c.sessions.begin(strings.TrimSpace(form.Token))
	if errors.Is(err, errUnknownToken) {
		refuse(w, r, connect.CodeUnauthenticated, err)
		return
	} else if err != nil {
		refuse(w, r, connect.CodeResourceExhausted, err)
		return
	}
	by := s.caller
	by.Peer = r.RemoteAddr
	if err := c.gate.Record(by, "sign in to the console", "", ""); err != nil {
		c.sessions.end(s)
		refuse(w, r, connect.CodeUnavailable, errors.New("the hub cannot write its audit trail"))
		return
	}
	if replaced, ok := c.sessions.find(cookies(r), nil); ok {
		c.sessions.end(replaced)
	}
	setCookie(w, r, cookie, int(lifetime/time.Second))
	describe(w, s.caller, key)
}

func describe(w http.ResponseWriter, caller access.Caller, key string) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(struct { // the browser has gone
		Name   string `json:"name"`
		Tenant string `json:"tenant"`
		Role   string `json:"role"`
		Root   bool   `json:"root"`
		Key    string `json:"key,omitempty"`
	}{caller.Name, caller.Tenant, access.RoleName(caller.Role), caller.Root, key})
}

func refuse(w http.ResponseWriter, r *http.Request, code connect.Code, err error) {
	_ = connect.NewErrorWriter().Write(w, r, connect.NewError(code, err)) // the browser has gone
}

// cookieName has the port, since a browser keeps one set of cookies for all hubs on a host.
func cookieName(r *http.Request) string { return "zariba-session-" + (&url.URL{Host: r.Host}).Port() }

// cookies returns all of that name, since a page on another port can add its own.
func cookies(r *http.Request) (values []string) {
	for _, cookie := range r.CookiesNamed(cookieName(r)) {
		values = append(values, cookie.Value)
	}
	return values
}

func setCookie(w http.ResponseWriter, r *http.Request, value string, maxAge int) {
	http.SetCookie(w, &http.Cookie{
		Name: cookieName(r), Value: value, Path: "/", MaxAge: maxAge, HttpOnly: true, SameSite: http.SameSiteStrictMode,
		Secure: r.TLS != nil || strings.HasPrefix(r.Header.Get("Origin"), "https://"), // a proxy may have ended TLS
	})
}
