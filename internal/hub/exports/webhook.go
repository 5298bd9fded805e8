package exports

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/ocsf"
)

// webhook sends each event on its own, as Standard Webhooks lays down.
type webhook struct {
	*endpoint
	keys    [][]byte
	ocsf    bool
	release string
}

func newWebhook(c *WebhookConfig, s Setting) (_ *webhook, err error) {
	w := &webhook{ocsf: c.Format == "ocsf", release: s.Release}
	if w.endpoint, err = newEndpoint(c.Receiver, s); err != nil {
		return nil, err
	}
	if !w.ocsf && cmp.Or(c.Format, "json") != "json" {
		return nil, fmt.Errorf("format is json or ocsf, not %.40q", c.Format)
	}
	if len(c.Secret) == 0 {
		c.Secret = []string{""}
	}
	for _, setting := range c.Secret {
		secret, found, err := s.resolve(setting)
		if !found {
			return nil, errors.New("secret must be env:NAME or file:PATH")
		} else if err != nil {
			return nil, fmt.Errorf("secret: %w", err)
		}
		key, err := base64.StdEncoding.DecodeString(strings.TrimPrefix(secret, "whsec_"))
		if err != nil || len(key) < 24 || len(key) > 64 {
			return nil, fmt.Errorf("secret: %s must hold 24 to 64 bytes in base64, as from 'openssl rand -base64 32'", setting)
		}
		w.keys = append(w.keys, key)
	}
	return w, nil
}

func (*webhook) prepare(string) error { return nil }

func (w *webhook) begin() batch { return &message{webhook: w} }

type message struct {
	*webhook
	id   string
	body []byte
}

// payload is a message in the format json.
type payload struct {
	Type      string    `json:"type"`
	Timestamp time.Time `json:"timestamp"`
	Data      struct {
		Tenant string            `json:"tenant"`
		Name   string            `json:"sandbox_name,omitempty"`
		Labels map[string]string `json:"labels,omitempty"`
		Fleet  *fleetFinding     `json:"fleet,omitempty"`
		Event  *event.Event      `json:"event"`
	} `json:"data"`
}

func (m *message) add(it item, _ *cursor) (_ int, err error) {
	m.id = fmt.Sprintf("evt_%s_%d", it.event.Sandbox, it.event.Seq)
	if it.fleet != nil {
		// The signed text is joined by full stops, which a tenant's name may have.
		m.id = fmt.Sprintf("fleet_%x", sha256.Sum256(fmt.Appendf(nil, "%s %s %d", it.origin.Tenant, it.fleet.ID, it.event.Time.UnixNano())))[:38]
	}
	var body any
	if m.ocsf {
		converted := ocsf.Convert(it.origin, it.event, m.release)
		if body = converted; it.fleet != nil {
			ocsf.AboutMany(converted, m.id, it.fleet.Sandboxes)
		}
	} else {
		p := &payload{Type: "zariba." + string(it.event.Kind), Timestamp: it.event.Time}
		p.Data.Tenant, p.Data.Name, p.Data.Labels, p.Data.Fleet, p.Data.Event = it.origin.Tenant, it.origin.Name, it.origin.Labels, it.fleet, it.event
		body = p
	}
	m.body, err = json.Marshal(body)
	return 1, err
}

func (m *message) full() bool { return m.body != nil }

func (*message) close() {}

func (m *message) send(ctx context.Context, _ func(string) error) (uint64, error) {
	now := strconv.FormatInt(time.Now().Unix(), 10)
	var signatures []string
	for _, key := range m.keys {
		mac := hmac.New(sha256.New, key)
		fmt.Fprintf(mac, "%s.%s.%s", m.id, now, m.body)
		signatures = append(signatures, "v1,"+base64.StdEncoding.EncodeToString(mac.Sum(nil)))
	}
	_, err := m.post(ctx, m.url, http.Header{"Webhook-Id": {m.id}, "Webhook-Timestamp": {now}, "Webhook-Signature": {strings.Join(signatures, " ")}}, m.body)
	return 0, err
}
