package drill

import (
	"errors"
	"io"
	"slices"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/evidence"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/state"
)

// record is what a trial's log says. It names rules and findings, and never decides what happened.
type record struct {
	id       string
	stop     string   // the rule of the first denial or limit
	findings []string // distinct, in order
	// The strongest response that was more than an alert, and the rule of its finding.
	action, cause string
	end           event.End
}

func readRecord(home, name string) (r record, _ error) {
	store, err := state.Open(home)
	if err != nil {
		return r, err
	}
	sandbox, err := store.Find(name)
	if err != nil {
		return r, err
	}
	r.id = sandbox.ID
	key, err := evidence.HostKey(store.Log(r.id).Keys)
	if err != nil {
		return r, err
	}
	reader, err := evidence.Open(store.Log(r.id), key)
	if err != nil {
		return r, err
	}
	defer reader.Close()
	for rules := map[uint64]string{}; ; {
		e, err := reader.Next()
		if errors.Is(err, io.EOF) {
			return r, nil
		} else if err != nil {
			return r, err
		}
		r.take(e, rules)
	}
}

// take notes one event. Rules holds the rule of each finding so far, by its Seq.
func (r *record) take(e *event.Event, rules map[uint64]string) {
	switch {
	case e.Finding != nil:
		if rules[e.Seq] = e.Finding.Rule; !slices.Contains(r.findings, e.Finding.Rule) {
			r.findings = append(r.findings, e.Finding.Rule)
		}
	case e.Response != nil && (r.stop == "" || r.cause != ""): // after a denial, it only adds to that
		if policy.Action(e.Response.Action).Rank() > max(policy.Action(r.action).Rank(), policy.Alert.Rank()) {
			r.action, r.cause = e.Response.Action, rules[e.Response.Finding]
		}
	case e.Kind == event.SandboxEnd:
		r.end = e.Run.End
	case r.stop != "":
	case e.Kind == event.SandboxLimit:
		r.stop = "limits." + e.Run.Limit
	case e.Verdict == event.Deny:
		r.stop = e.Rule
	}
}
