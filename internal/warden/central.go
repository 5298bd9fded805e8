package warden

import (
	"errors"
	"reflect"
	"strings"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/central"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/notify"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/respond"
)

var errUnchanged = errors.New("the policy is in force already")

// obeyPolicy loads the sandbox's own policy again, under the layers of an order. If that fails, the sandbox
// keeps its rules and loses its network: to run on as it was would be to ignore the order.
func (w *warden) obeyPolicy(order *zaribav1.CentralPolicy) (*zaribav1.ObeyResponse, error) {
	if w.child != nil {
		return w.awaitLayers(order)
	}
	layers := central.Read(order)
	var short policy.Shortfall
	details := &event.Policy{File: "hub:" + strings.Join(layers.Versions(), ","), By: hubCaller("").String()}
	_, err := w.changeHeld(details, func(now *policy.Policy) (*policy.Policy, []string, error) {
		if short = now.Shortfall; reflect.DeepEqual(now.Origin.Central.Layers, layers.Layers) {
			return nil, nil, errUnchanged
		}
		origin := now.Origin.Over(layers)
		next, err := origin.Load(w.Options)
		if err == nil {
			_, err = respond.Compile(next)
		}
		if err != nil {
			reason := w.secrets.Redact(strings.ReplaceAll(err.Error(), "\n", "; "))
			next = now.Failing(layers, strings.ToValidUTF8(reason[:min(len(reason), maxReason)], ""))
		}
		short = next.Shortfall
		return next, nil, nil
	})
	if err != nil && !errors.Is(err, errUnchanged) {
		return nil, err
	}
	if err == nil && short.Closed {
		w.notifier.Tell(notify.Notice{Title: "the hub's policy has changed, and the sandbox has lost its network", Body: short.Reason, Next: "zariba policy status " + w.record.ID})
	}
	return &zaribav1.ObeyResponse{Refused: short.Reason, Isolated: short.Closed}, nil
}

// checkCentral refuses to start what the hub's policies do not allow, and says what they have overruled.
func (r *Run) checkCentral() error {
	if s := r.Policy.Shortfall; s.Closed {
		return hinted{errors.New("the snapshot does not meet the hub's policy: " + s.Reason), "start a sandbox afresh, and take a new snapshot"}
	}
	if len(r.Publish) > 0 {
		if err := r.Policy.CheckPublish(); err != nil {
			return err
		}
	}
	for _, warning := range centralWarnings(r.Policy) {
		r.Warn(warning)
	}
	return nil
}

func centralWarnings(p *policy.Policy) (warnings []string) {
	if s := p.Shortfall; s.Closed {
		warnings = append(warnings, "the sandbox has no network, as it cannot hold to the hub's policy: "+s.Reason)
	} else if s.Reason != "" {
		warnings = append(warnings, "not all of the hub's policy is in force: "+s.Reason)
	}
	return append(warnings, p.Overruled...)
}
