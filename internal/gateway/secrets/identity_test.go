package secrets

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

// hub issues tokens that are good for five minutes.
type hub struct {
	*testing.T
	set   *Set
	asked int
	down  bool
}

func newHub(t *testing.T) *hub {
	set, err := Load([]policy.Secret{{Name: "ME", Identity: true, Hosts: []string{"*.api.test"}}}, nil)
	if err != nil {
		t.Fatal(err)
	}
	h := &hub{T: t, set: set}
	set.Identify(h.issue)
	return h
}

func (h *hub) issue(_ context.Context, audience string) (string, time.Duration, error) {
	if h.asked++; h.down {
		return "", 0, errors.New("the hub is down")
	}
	encode := base64.RawURLEncoding.EncodeToString
	return encode([]byte(`{"alg":"ES256"}`)) + "." + encode(fmt.Appendf(nil, `{"aud":%q}`, audience)) + "." + string(randomText(alphabets[2], signatureSize)), 5 * time.Minute, nil
}

func (h *hub) send(host string) (string, error) {
	header := http.Header{"X-Me": {h.set.Placeholders()["ME"]}}
	_, err := h.set.For(host).Swap(h.Context(), header, "")
	return header.Get("X-Me"), err
}

func (h *hub) sent(host string) string {
	h.Helper()
	token, err := h.send(host)
	if err != nil {
		h.Fatal(err)
	}
	return token
}

func signatureOf(token string) string { return token[strings.LastIndex(token, ".")+1:] }

func TestEachHostGetsItsOwnToken(t *testing.T) {
	h := newHub(t)
	open := h.set.For("other.test").Masker()
	a, b := h.sent("a.api.test"), h.sent("b.api.test")
	if a == b || h.sent("a.api.test") != a || h.asked != 2 {
		t.Errorf("%d tokens: %s and %s", h.asked, a, b)
	}
	if got := h.sent("other.test"); got != h.set.Placeholders()["ME"] {
		t.Errorf("another host got %s", got)
	}
	h.set.Identify(h.issue)
	if h.sent("a.api.test") == a {
		t.Error("a token of the earlier identity was sent")
	}
	for _, token := range []string{a, b} {
		if masked := open.String(token); strings.Contains(masked, signatureOf(token)) || len(masked) != len(token) {
			t.Errorf("%s was masked as %s", token, masked)
		}
	}
}

func TestATokenOutlastsAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newHub(t)
		first := h.sent("a.api.test")
		h.down = true
		time.Sleep(4 * time.Minute)
		h.sent("a.api.test")
		if h.sent("a.api.test") != first || h.asked != 2 {
			t.Errorf("the hub was asked %d times", h.asked)
		}
		time.Sleep(time.Minute)
		if _, err := h.send("a.api.test"); err == nil || !strings.Contains(err.Error(), "the hub is down") {
			t.Errorf("after its expiry: %v", err)
		}
		h.down = false
		time.Sleep(issuerPause)
		if h.sent("a.api.test") == first {
			t.Error("the expired token was sent")
		}
	})
}

func TestManyHostsUnmaskNoToken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newHub(t)
		first := h.sent("first.api.test")
		for i := 1; i < maxTokens; i++ {
			h.sent(fmt.Sprintf("h%d.api.test", i))
		}
		if _, err := h.send("last.api.test"); err == nil || !strings.Contains(err.Error(), "have yet to expire") {
			t.Errorf("beyond the limit: %v", err)
		}
		if strings.Contains(h.set.Redact(first), signatureOf(first)) {
			t.Error("the first token is no longer masked")
		}
		time.Sleep(5*time.Minute + expirySlack + time.Second)
		h.sent("last.api.test")
	})
}
