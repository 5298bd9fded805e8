package exports

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/parquet-go/parquet-go"
	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"
	"google.golang.org/protobuf/types/known/timestamppb"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/hub/db"
	"github.com/zariba-sandbox/zariba/internal/hub/fleet/fleettest"
	"github.com/zariba-sandbox/zariba/internal/hub/loop"
	"github.com/zariba-sandbox/zariba/internal/ocsf/ocsftest"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/testnet"
)

func TestMain(m *testing.M) { os.Exit(testnet.Run(m.Run)) }

var (
	oldSecret = "whsec_" + base64.StdEncoding.EncodeToString([]byte("a dummy key of the old kind"))
	newSecret = base64.StdEncoding.EncodeToString([]byte("another dummy key, which is new"))
)

type rig struct {
	*fleettest.Hub
	*Exports
	dir string
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	r := &rig{Hub: fleettest.New(t), dir: t.TempDir()}
	r.Must(os.WriteFile(r.dir+"/old", []byte("\uFEFF"+oldSecret+"\r\n"), 0o600), os.WriteFile(r.dir+"/new", []byte(newSecret), 0o600))
	return r
}

func decode(yaml string) ([]Config, error) {
	var file struct {
		Exports []Config `json:"exports"`
	}
	err := policy.Decode("hub.yaml", []byte("version: 1\nexports:\n"+yaml), &file)
	return file.Exports, err
}

func (r *rig) start(format string, args ...any) {
	r.Helper()
	r.Start(func() func(context.Context) error {
		configs, err := decode(fmt.Sprintf(format, args...))
		r.Must(err)
		r.Exports, err = Open(configs, Setting{r.dir, "1.0"}, r.Fleet, r.Gate)
		r.Must(err)
		return r.Run
	})
}

func (r *rig) caughtUp(tenant string) {
	r.Helper()
	r.Eventually("no export lags", func() bool {
		return !slices.ContainsFunc(r.Status(tenant), func(s *zaribav1.ExportStatus) bool { return s.GetLagEvents() > 0 })
	})
}

type received struct {
	*http.Request
	body []byte
}

// receiver keeps what it has answered with 200.
type receiver struct {
	*httptest.Server
	down atomic.Bool

	mu    sync.Mutex
	taken []received
}

func newReceiver(t *testing.T, refuse func(w http.ResponseWriter, body []byte) bool) *receiver {
	s := new(receiver)
	s.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var from io.Reader = r.Body
		if r.Header.Get("Content-Encoding") == "gzip" {
			from, _ = gzip.NewReader(r.Body)
		}
		if body, _ := io.ReadAll(from); s.down.Load() {
			w.WriteHeader(http.StatusServiceUnavailable)
		} else if refuse == nil || !refuse(w, body) {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.taken = append(s.taken, received{r, body})
		}
	}))
	t.Cleanup(s.Close)
	return s
}

func (s *receiver) got(path string) []received {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(s.taken), func(r received) bool { return r.URL.Path != path })
}

// all returns what the pattern's group matches in the bodies.
func (s *receiver) all(path, pattern string) (found []string) {
	for _, r := range s.got(path) {
		for _, match := range regexp.MustCompile(pattern).FindAllSubmatch(r.body, -1) {
			found = append(found, string(match[1]))
		}
	}
	return found
}

func (r *rig) want(got []string, want ...string) {
	r.Helper()
	if !slices.Equal(got, want) {
		r.Errorf("got %.999q, want %.999q", got, want)
	}
}

const messages = `"message":"(\w+)"`

func TestWebhooksAreSignedAndOutlastAnOutageAndARestart(t *testing.T) {
	r, s := newRig(t), newReceiver(t, nil)
	s.StartTLS()
	r.Must(os.WriteFile(r.dir+"/ca.pem", pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: s.Certificate().Raw}), 0o600))
	const config = `
- {name: all, webhook: {url: "%s/all?token=hush", ca: ca.pem, secret: ["file:old", "file:new"], headers: {X-Key: "file:new"}}}
- {name: acme, tenant: acme, where: 'verdict == "deny" || kind == "finding"', webhook: {url: "%[1]s/acme", ca: ca.pem, secret: "file:new", format: ocsf}}`
	r.start(config, s.URL)
	a, b := r.Sandbox("acme", "a"), r.Sandbox("other", "b")
	a.Add(fleettest.Opens(3)...).Add(fleettest.Finding("one"), &event.Event{Kind: event.DNSQuery, Verdict: event.Deny, DNS: &event.DNS{Name: "x.test"}})
	expected := fleettest.Finding("in scope")
	expected.Finding.Expected = true
	b.Add(expected)
	r.caughtUp("acme")

	s.down.Store(true)
	b.Add(fleettest.Finding("two"), fleettest.Finding("three"))
	r.Eventually("the failure shows", func() bool { return strings.Contains(r.Status("other")[0].GetError(), "503") })
	if status := r.Status("other"); len(status) != 1 || status[0].GetLagEvents() < 2 || status[0].GetFailures() == 0 || r.Unsent(r.Fleet.Get(b.ID)) != "all" {
		t.Errorf("in an outage the status is %v", status)
	}
	r.Must(r.Fleet.DB.Update(func(tx *db.Tx) error {
		return r.Raised(tx, "acme", &zaribav1.Finding{Id: "f1", Time: timestamppb.Now(), Source: "fleet", Rule: "r", Severity: "low", Message: "many", Sandboxes: []string{a.ID, "gone"}})
	}))
	r.Stop()
	s.down.Store(false)
	r.start(config, s.URL)
	r.caughtUp("acme")
	r.caughtUp("other")

	r.want(s.all("/all", messages), "one", "many", "two", "three")
	r.want(s.all("/all", `"fleet":(\{.*?\})`), `{"id":"f1","source":"fleet","sandboxes":["`+a.ID+`","gone"]}`)
	r.want(s.all("/acme", `"class_name":"(.*?)"`), "Detection Finding", "DNS Activity", "Detection Finding")
	validate := ocsftest.Validator(t)
	for _, hook := range s.got("/acme") {
		validate(hook.body)
	}
	for _, secret := range []string{oldSecret, newSecret} {
		verifier, err := standardwebhooks.NewWebhook(secret)
		r.Must(err)
		for _, hook := range s.got("/all") {
			if r.Must(verifier.Verify(hook.body, hook.Header)); verifier.Verify(append(hook.body, ' '), hook.Header) == nil {
				t.Error("a changed message passes")
			}
		}
	}
	first := s.got("/all")[0]
	if first.Header.Get("webhook-id") != "evt_"+a.ID+"_5" || first.Header.Get("X-Key") != newSecret || !bytes.Contains(first.body, []byte(`"data":{"tenant":"acme","sandbox_name":"a"`)) {
		t.Errorf("got %v and %s", first.Header, first.body)
	}
}

func TestTheLoopsOwnFindingsAreSentOnce(t *testing.T) {
	r, s := newRig(t), newReceiver(t, nil)
	s.Start()
	var l *loop.Loop
	r.Start(func() func(context.Context) error {
		configs, err := decode(fmt.Sprintf(`- {name: hook, webhook: {url: "%s/", secret: "file:new"}}`, s.URL))
		r.Must(err)
		r.Exports, err = Open(configs, Setting{Dir: r.dir}, r.Fleet, r.Gate)
		r.Must(err)
		l, err = loop.New(t.Context(), r.Fleet, r.Gate, nil)
		r.Must(err)
		l.Raised = []loop.Raised{r.Raised}
		return r.Run
	})
	r.Sandbox("acme", "a").Add(fleettest.Finding("one")).Tear()
	r.Eventually("both are sent", func() bool { return len(s.got("/")) >= 2 })
	// A finding that is stored again is not raised again.
	_, err := l.AcknowledgeFindings(r.As("acme"), &zaribav1.AcknowledgeFindingsRequest{Ids: s.all("/", `"fleet":\{"id":"(\w+)"`)})
	r.Must(err)
	r.caughtUp("acme")
	r.want(slices.Sorted(slices.Values(s.all("/", `"finding":\{"rule":"(.*?)"`))), "hub:log-damaged", "test")
}

func TestARefusedEventHoldsBackNoOtherSandbox(t *testing.T) {
	r := newRig(t)
	s := newReceiver(t, func(w http.ResponseWriter, body []byte) bool {
		if bytes.Contains(body, []byte("poison")) {
			w.WriteHeader(http.StatusBadRequest)
		}
		return bytes.Contains(body, []byte("poison"))
	})
	s.Start()
	r.start(`- {name: hook, webhook: {url: "%s/", secret: "file:new"}}`, s.URL)
	a := r.Sandbox("acme", "a").Add(fleettest.Finding("poison"), fleettest.Finding("after"))
	// A receiver that takes nothing at all is broken, and must cost no event.
	r.Eventually("it is refused again and again", func() bool { return r.Status("acme")[0].GetFailures() > maxRefusals })
	if status := r.Status("acme")[0]; status.GetRefused() != 0 || !strings.Contains(status.GetError(), a.ID+": the receiver answered 400") {
		t.Errorf("got %v", status)
	}
	r.Sandbox("other", "b").Add(fleettest.Finding("innocent"))
	r.caughtUp("acme")
	r.want(s.all("/", messages), "innocent", "after")
	if trail := r.Audit("acme"); r.Status("acme")[0].GetRefused() != 1 || len(trail) != 1 || trail[0].GetAction() != "export/refused" || trail[0].GetSandbox() != a.ID {
		t.Errorf("the status is %v, and the trail %v", r.Status("acme"), trail)
	}
}

func TestNoRedirectIsFollowedAndNoErrorHasTheURL(t *testing.T) {
	r, elsewhere := newRig(t), newReceiver(t, nil)
	elsewhere.Start()
	s := httptest.NewServer(http.RedirectHandler(elsewhere.URL+"/", http.StatusTemporaryRedirect))
	defer s.Close()
	r.start(`- {name: hook, webhook: {url: "%s/hush", secret: "file:new"}}`, s.URL)
	r.Sandbox("acme", "a").Add(fleettest.Finding("one"))
	r.Eventually("the redirect shows", func() bool { return strings.Contains(r.Status("acme")[0].GetError(), "307") })
	s.Close()
	r.Eventually("the outage shows", func() bool { return strings.Contains(r.Status("acme")[0].GetError(), "connection refused") })
	if problem := r.Status("acme")[0].GetError(); strings.Contains(problem, "hush") || len(elsewhere.got("/")) > 0 {
		t.Error(problem, elsewhere.got("/"))
	}
}

func TestOTLPSendsAllOnceInBatchesThatFit(t *testing.T) {
	r := newRig(t)
	s := newReceiver(t, func(w http.ResponseWriter, body []byte) bool {
		if len(body) > 50_000 {
			w.WriteHeader(http.StatusRequestEntityTooLarge)
		} else if bytes.Contains(body, []byte("sandbox.end")) {
			fmt.Fprint(w, `{"partialSuccess": {"rejectedLogRecords": "1"}}`)
		}
		return len(body) > 50_000
	})
	s.Start()
	const config = `- {name: otel, otlp: {url: "%s/base/"}}`
	r.start(config, s.URL)
	process := &event.Process{ID: 1, PID: 2, Exe: "/bin/long"}
	a := r.Sandbox("acme", "a").Add(&event.Event{Kind: event.ProcessExec, Process: process}).Add(fleettest.Opens(500)...)
	r.caughtUp("acme")
	r.start(config, s.URL)
	a.Add(&event.Event{Kind: event.ProcessExit, Process: process}).End()
	r.caughtUp("acme")
	var want []string
	for seq := range 504 {
		want = append(want, fmt.Sprint(seq+1))
	}
	r.want(s.all("/base/v1/logs", `"`+a.ID+`:(\d+)"`), want...)
	// Both spans began before the restart.
	r.want(s.all("/base/v1/traces", `"zariba.seq","value":\{"intValue":"(\d+)"`), "2", "1")
	if logs := r.Status("acme")[0]; logs.GetSent() != 1 || logs.GetRefused() != 1 || logs.GetLastSuccess() == nil {
		t.Errorf("got %v", logs)
	}
	r.Must(r.Fleet.Remove(r.Fleet.Get(a.ID)))
	r.Stop()
	r.start(config, s.URL)
	if left := len(r.pumps[0].cursors); left > 0 {
		t.Errorf("%d cursors outlive their sandbox", left)
	}
}

func TestParquetHasEachEventExactlyOnce(t *testing.T) {
	r := newRig(t)
	const config = `- {name: lake, where: 'kind == "file.open"', parquet: {dir: out/events, every: 50ms}}`
	files := func(pattern string) []string {
		names, err := filepath.Glob(r.dir + "/out/events/" + pattern)
		r.Must(err)
		return names
	}
	r.Must(os.WriteFile(r.dir+"/out", nil, 0o600))
	r.start(config)
	a := r.Sandbox("acme", "a").Add(fleettest.Opens(5)...)
	r.Eventually("the failure shows", func() bool { return strings.Contains(r.Status("acme")[0].GetError(), "not a directory") })
	r.Must(os.Remove(r.dir + "/out"))
	r.caughtUp("acme")
	r.Stop()

	// What a crash leaves: a file whose cursors were stored, one whose cursors were not, and another export's.
	stored := files("*.parquet")[0]
	hidden := (&folder{name: "lake"}).hidden
	data, err := os.ReadFile(stored)
	r.Must(err, os.Rename(stored, filepath.Join(filepath.Dir(stored), hidden(filepath.Base(stored)))),
		os.WriteFile(filepath.Join(filepath.Dir(stored), hidden("lake-2.parquet")), data, 0o600), os.WriteFile(filepath.Dir(stored)+"/.lake-b+x.pending", nil, 0o600))
	r.start(config)
	a.Add(fleettest.Opens(2)...).End()
	r.caughtUp("acme")
	r.Stop()
	var got []string
	for _, name := range files("*.parquet") {
		rows, err := parquet.ReadFile[struct {
			Seq    int64  `parquet:"seq,optional"`
			Tenant string `parquet:"tenant,optional"`
		}](name)
		r.Must(err)
		for _, row := range rows {
			got = append(got, fmt.Sprint(row.Tenant, row.Seq))
		}
	}
	slices.Sort(got)
	r.want(got, "acme2", "acme3", "acme4", "acme5", "acme6", "acme7", "acme8")
	r.want(files(".*"), filepath.Dir(stored)+"/.lake-b+x.pending")
}

func TestBadSettingsAreRefusedWithTheirPlace(t *testing.T) {
	r := newRig(t)
	for want, yaml := range map[string]string{
		"":                       `{name: a, otlp: {url: "http://collector.test:4318", unsafe_plaintext: true, signals: logs}}`,
		"exactly one":            `{name: a}`,
		"1 to 63":                `{name: "../a", parquet: {dir: d}}`,
		"has this name":          "{name: a, parquet: {dir: d}}\n- {name: a, parquet: {dir: e}}",
		"dir is missing":         `{name: a, parquet: {every: 1m}}`,
		"bad filter":             `{name: a, where: 'knd == "x"', parquet: {dir: d}}`,
		"must be https":          `{name: a, otlp: {url: "http://collector.test:4318"}}`,
		"url must be":            `{name: a, otlp: {url: "collector.test:4318"}}`,
		"leave /v1/traces out":   `{name: a, otlp: {url: "https://c.test/v1/traces"}}`,
		"logs and traces":        `{name: a, otlp: {url: "https://c.test", signals: [metrics]}}`,
		"only traces":            `{name: a, where: "seq > 1", otlp: {url: "https://c.test", signals: [traces]}}`,
		"no certificate":         `{name: a, otlp: {url: "https://c.test", ca: new}}`,
		"no such name or value":  `{name: a, otlp: {url: "https://c.test", headers: {"A b": hush}}}`,
		"env:NAME or file:PATH":  `{name: a, webhook: {url: "https://h.test", secret: hush}}`,
		"env:NO_SUCH is empty":   `{name: a, webhook: {url: "https://h.test", secret: "env:NO_SUCH"}}`,
		"24 to 64 bytes":         `{name: a, webhook: {url: "https://h.test", secret: "env:PATH"}}`,
		"format is json or ocsf": `{name: a, webhook: {url: "https://h.test", secret: "file:new", format: xml}}`,
	} {
		configs, err := decode("- " + yaml)
		r.Must(err)
		_, err = plans(configs, Setting{Dir: r.dir})
		if got := fmt.Sprint(err); (err == nil) != (want == "") || err != nil && (!strings.Contains(got, want) || !strings.HasPrefix(got, "hub.yaml:") || strings.Contains(got, "hush")) {
			t.Errorf("%s gives %v, want %q", yaml, err, want)
		}
	}
}
