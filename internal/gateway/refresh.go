package gateway

import (
	"errors"
	"net/http"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/gateway/secrets"
	"github.com/zariba-sandbox/zariba/internal/gateway/upstream"
)

// refreshing joins a sandbox's secrets to its log and to the one route out, which
// refuses a token endpoint that no rule allows.
func refreshing(client *upstream.Client, recorder *record.Recorder, replaying bool) secrets.Config {
	return secrets.Config{
		Send: func(req *http.Request) (*http.Response, error) {
			if replaying {
				return nil, errors.New("a replay has no network")
			}
			resp, failure := client.Send(req)
			if failure != nil {
				return nil, failure
			}
			return resp, nil
		},
		Report: func(r secrets.Refresh) {
			e := &event.Event{Kind: event.SecretRefresh, Reason: r.Reason, Secret: &event.Secret{Name: r.Name, Host: r.Host, Where: r.Where}}
			if r.Failed {
				e.Rule = record.RuleSecret
			}
			recorder.Record(e)
		},
	}
}
