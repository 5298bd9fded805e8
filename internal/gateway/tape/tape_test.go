package tape

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
)

const origin = "https://api.example.test:443"

func holding(placeholder string) Options {
	return Options{Placeholders: func() map[string]string { return map[string]string{"KEY": placeholder} }}
}

func ask(method, target, body string, header ...string) *http.Request {
	r := httptest.NewRequest(method, target, strings.NewReader(body))
	for pair := range slices.Chunk(header, 2) {
		r.Header.Add(pair[0], pair[1])
	}
	return r
}

type session struct {
	*Recorder
	t    *testing.T
	path string
}

func record(t *testing.T, options Options) *session {
	s := &session{t: t, path: t.TempDir() + "/tape.jsonl"}
	var err error
	if s.Recorder, err = Create(s.path, options); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { s.Close() })
	return s
}

// serve records a request whose answer is these chunks, after prepare has had the writer.
func (s *session) serve(r *http.Request, prepare func(http.ResponseWriter), chunks ...string) {
	w, r, done := s.Wrap(httptest.NewRecorder(), r, origin)
	_, _ = io.Copy(io.Discard, r.Body)
	if prepare != nil {
		prepare(w)
	}
	for _, chunk := range chunks {
		_, _ = io.WriteString(w, chunk)
	}
	done(true)
}

func (s *session) content() string {
	content, err := os.ReadFile(s.path)
	if err != nil {
		s.t.Fatal(err)
	}
	return string(content)
}

// play does not close the recorder first: a tape is whole after each exchange.
func (s *session) play(options Options) *Player {
	p, err := Open(s.path, options)
	if err != nil {
		s.t.Fatal(err)
	}
	s.t.Cleanup(func() { p.Close() })
	return p
}

type reply struct {
	header, trailer http.Header
	body            string // the chunks with | between them, and then any error
}

func answer(p *Player, r *http.Request) reply {
	resp, err := p.Answer(r, origin)
	if err != nil {
		return reply{body: err.Error()}
	}
	defer resp.Body.Close()
	var chunks []string
	for buffer := make([]byte, 2*maxChunk); err == nil; {
		var n int
		if n, err = resp.Body.Read(buffer); n > 0 {
			chunks = append(chunks, string(buffer[:n]))
		}
	}
	if !errors.Is(err, io.EOF) {
		chunks = append(chunks, err.Error())
	}
	return reply{resp.Header, resp.Trailer, strings.Join(chunks, "|")}
}

func gzipped(text string) string {
	var b bytes.Buffer
	w := gzip.NewWriter(&b)
	_, _ = io.WriteString(w, text)
	w.Close()
	return b.String()
}

func TestMatching(t *testing.T) {
	s := record(t, holding("old-placeholder"))
	form := func(boundary string) *http.Request {
		return ask("POST", "/form", "--"+boundary+"\r\n\r\nx\r\n--"+boundary+"--", "Content-Type", "multipart/form-data; boundary="+boundary)
	}
	long := strings.Repeat("x", maxInline)
	s.serve(ask("POST", "/json", `{"a":1,"b":{"c":["é",2],"key":"old-placeholder"}}`), nil, "json")
	s.serve(ask("GET", "/query?a=1&a=2&b=x+y&k=old-placeholder&access_token=own", ""), nil, "query")
	s.serve(ask("POST", "/pack", gzipped("want\x00"), "Content-Encoding", "gzip"), nil, "pack")
	s.serve(form("one"), nil, "form")
	s.serve(ask("PUT", "/long", long+"old-placeholder"), nil, "long")
	s.serve(ask("GET", "/count", ""), nil, "1")
	s.serve(ask("GET", "/count", "", "Accept", "short"), nil, "short")
	s.serve(ask("GET", "/count", ""), nil, "2")
	s.serve(ask("GET", "/cached", "", "If-None-Match", "x"), func(w http.ResponseWriter) { w.WriteHeader(http.StatusNotModified) })

	p := s.play(holding("new"))
	for _, c := range []struct {
		r    *http.Request
		want string
	}{
		{ask("POST", "/json", ` {"b": {"key": "new", "c": ["\u00e9", 2]}, "a": 1}`), "json"},
		{ask("POST", "/json", `{"a":1,"b":{"c":[2,"é"],"key":"new"}}`),
			"POST " + origin + "/json is not in the recording; the nearest, POST " + origin + "/json on line 2, differs in its body"},
		{ask("POST", "/json", `{"a":"1","b":{"c":["é",2],"key":"new"}}`), "differs in its body"},
		{ask("GET", "/query?k=new&b=x%20y&a=1&a=2&access_token=other", ""), "query"},
		{ask("GET", "/query?k=new&b=x%20y&a=2&a=1&access_token=other", ""), "/query on line 6, differs in its query"},
		{ask("POST", "/pack", "want\x00"), "pack"},
		{ask("POST", "/pack", gzipped("want\x00"), "Content-Encoding", "gzip"), "pack"},
		{form("two"), "form"},
		{ask("PUT", "/long", long+"new"), "long"},
		{ask("PUT", "/long", long+"other"), "differs in its body"},
		{ask("GET", "/count", "", "Accept", "short"), "short"},
		{ask("GET", "/count", ""), "1"},
		{ask("GET", "/count", ""), "2"},
		{ask("GET", "/count", ""), "2"},
		{ask("GET", "/count", "", "Range", "bytes=1-"), "differs in its Range"},
		{ask("DELETE", "/counts", ""), "/count on line 22, differs in its method and path"},
		{ask("GET", "/cached", ""), "since the client had a copy then"},
		{ask("GET", "/count", "", "Upgrade", "WebSocket"), "holds no WebSockets or other tunnels"},
	} {
		if got := answer(p, c.r).body; got != c.want && (!strings.Contains(c.want, " ") || !strings.HasSuffix(got, c.want)) {
			t.Errorf("%s %s: got %q, want %q", c.r.Method, c.r.URL, got, c.want)
		}
	}
	if got := answer(p, ask("GET", "/cached", "", "If-None-Match", "x")); got.header == nil {
		t.Errorf("a conditional request gets %q", got.body)
	}
	if n := s.spooled.Load() + p.spooled.Load(); n != 0 {
		t.Errorf("%d bytes are still spooled", n)
	}
}

func TestNoCredentialIsStored(t *testing.T) {
	s := record(t, holding("old-placeholder"))
	r := ask("GET", "/?api_key=own-1&page_token=kept", "", "Authorization", "Bearer own-2", "Cookie", "a=own-3", "X-Custom", "own-4")
	s.serve(r, func(w http.ResponseWriter) {
		w.Header().Set("Set-Cookie", "a=own-5")
		w.Header().Set("Location", "/next?X-Amz-Signature=own-6")
		w.Header().Set("X-Echo", "old-placeholder")
		w.Header().Set("Trailer", "X-Plain")
		w.WriteHeader(http.StatusFound)
		w.Header().Set("X-Plain", "a")
		w.Header().Set(http.TrailerPrefix+"X-Late", "old-placeholder")
		w.Header().Set(http.TrailerPrefix+"X-Auth-Token", "own-7")
	}, "one old-", "place", "holder two", "{{secret:KEY}}")
	content := s.content()
	if info, _ := os.Stat(s.path); strings.Contains(content, "own-") || strings.Contains(content, "old-") || !strings.Contains(content, "=kept") || info.Mode() != 0o600 {
		t.Errorf("the tape has the mode %v, and:\n%s", info.Mode(), content)
	}
	got := answer(s.play(holding("new")), r)
	const want = "{map[Location:[/next?X-Amz-Signature=REDACTED] X-Echo:[new]] map[X-Late:[new] X-Plain:[a]] one new| two|{{secret:KEY}}}"
	if fmt.Sprint(got) != want {
		t.Errorf("got %v", got)
	}
}

func TestATokenFromAnAnswerMatchesLater(t *testing.T) {
	s := record(t, holding("old-placeholder"))
	s.serve(ask("GET", "/login", ""), nil, "old-placeholder")
	s.serve(ask("POST", "/use", "token=old-placeholder"), nil, "used")
	p := s.play(Options{})
	if got := answer(p, ask("POST", "/use", "token="+answer(p, ask("GET", "/login", "")).body)); got.body != "used" {
		t.Errorf("got %q", got.body)
	}
}

func TestAnyBodyComesBackWhole(t *testing.T) {
	pieces := []string{"old-placeholder", "old-", "{{secret:", "KEY}}", "}}", "{", "é", "😀", "\xff", "\x00", "\r\n", "\ufeff", strings.Repeat("x", maxChunk-3)}
	s := record(t, holding("old-placeholder"))
	var bodies []string
	var group sync.WaitGroup
	for seed := range uint64(100) {
		random := rand.New(rand.NewPCG(seed, 0))
		var body string
		for range 1 + random.IntN(30) {
			body += pieces[random.IntN(len(pieces))]
		}
		var chunks []string
		for rest := body; rest != ""; {
			n := min(len(rest), 1+random.IntN(10))
			if strings.HasPrefix(rest, "xxxxxxxxxx") {
				n = len(rest) - len(strings.TrimLeft(rest, "x"))
			}
			chunks, rest = append(chunks, rest[:n]), rest[n:]
		}
		bodies = append(bodies, body)
		group.Go(func() { s.serve(ask("POST", fmt.Sprint("/", seed), body), nil, chunks...) })
	}
	group.Wait()
	p := s.play(holding("new"))
	for seed, body := range bodies {
		body = strings.ReplaceAll(body, "old-placeholder", "new")
		if got := answer(p, ask("POST", fmt.Sprint("/", seed), body)); strings.ReplaceAll(got.body, "|", "") != body {
			t.Errorf("seed %d: got %.200q", seed, got.body)
		}
	}
}

func TestExchangesThatEndEarly(t *testing.T) {
	s := record(t, Options{})
	w, _, done := s.Wrap(httptest.NewRecorder(), ask("POST", "/", "never read"), origin)
	_, _ = io.WriteString(w, "start")
	done(false)
	if got := answer(s.play(Options{}), ask("POST", "/", "another")); got.body != "start|the recorded response broke off here: unexpected EOF" {
		t.Errorf("got %q", got.body)
	}
}

func TestEachLossIsReported(t *testing.T) {
	var reasons []string
	s := record(t, Options{TempDir: t.TempDir() + "/absent", OnLoss: func(reason string) { reasons = append(reasons, reason) }})
	s.serve(ask("GET", "/socket", "", "Upgrade", "websocket"), func(w http.ResponseWriter) { w.WriteHeader(http.StatusSwitchingProtocols) }, "frame")
	w, _, done := s.Wrap(httptest.NewRecorder(), ask("GET", "/unreachable", ""), origin)
	w.Header().Set(ownAnswer, "builtin:upstream")
	w.WriteHeader(http.StatusBadGateway)
	done(false)
	s.serve(ask("GET", "/long", ""), nil, strings.Repeat("x", spoolMemory+1))
	s.spooled.Add(maxSpooled)
	s.serve(ask("GET", "/busy", ""), nil, "x")
	s.spooled.Add(-maxSpooled)
	s.serve(ask("GET", "/fine", ""), nil, "x")
	size := s.size
	s.size = MaxTape
	if err := s.save(&exchange{ResponseWriter: httptest.NewRecorder(), request: new(request)}, true); err == nil || s.file.Truncate(size) != nil {
		t.Errorf("a full tape gives %v", err)
	}
	for i, want := range []string{"/socket was not recorded: WebSockets", "no answer", "no such file", "bodies in flight"} {
		if len(reasons) != 4 || !strings.Contains(reasons[i], want) {
			t.Fatalf("got %q, want %q", reasons, want)
		}
	}
	if err := s.Close(); err == nil || !strings.Contains(err.Error(), "lacks 2 of 3 exchanges") || s.Warning() == "" || len(s.play(Options{}).entries) != 1 {
		t.Errorf("got %v", err)
	}
}

func TestATwoWayStreamIsRefused(t *testing.T) {
	p := record(t, Options{}).play(Options{})
	synctest.Test(t, func(t *testing.T) {
		r := ask("POST", "/Chat", "", "Content-Type", "application/grpc")
		r.Body, _ = io.Pipe()
		r.ProtoMajor, r.ContentLength = 2, -1
		if got := answer(p, r).body; !strings.Contains(got, "two-way stream cannot be replayed") {
			t.Errorf("got %q", got)
		}
	})
}

func TestRestorePutsBackTheEarlierFile(t *testing.T) {
	path := t.TempDir() + "/tape.jsonl"
	if err := os.WriteFile(path, []byte("earlier"), 0o600); err != nil {
		t.Fatal(err)
	}
	recorder, err := Create(path, Options{})
	if err != nil {
		t.Fatal(err)
	}
	err = errors.Join(recorder.Restore(), recorder.Close())
	if got, _ := os.ReadFile(path); err != nil || string(got) != "earlier" {
		t.Errorf("got %q, %v", got, err)
	}
}
