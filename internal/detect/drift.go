package detect

import (
	"cmp"
	"fmt"
	"path"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/profile/act"
	"github.com/zariba-sandbox/zariba/internal/query"
)

// maxDrift is how many findings each class of act gets within a rule's quiet time. One more then
// stands for the rest. The classes count apart, so that a flood of files cannot hide a new host.
const maxDrift = 64

var classWords = [policy.ActClasses]string{"programs", "libraries", "reads", "writes", "destinations", "requests"}

// drift makes the trigger of a case that has a profile.
func (b *builder) drift(c *variant) *trigger {
	var windows [policy.ActClasses]struct {
		until         int64
		count, rearms int
	}
	return &trigger{of: c, when: b.expr(c.When, query.Bool), plain: true, excusable: true, act: func(g *Engine) *found {
		e := g.frame.Event
		var hit *found
		for a := range act.Of(e) {
			ok, changed := c.Profile.Has(a)
			if ok {
				continue
			}
			w := &windows[a.Class]
			if g.now >= w.until || w.rearms != g.rearms {
				w.until, w.count, w.rearms = g.now+int64(c.Quiet), 0, g.rearms
			}
			subject := digest(0).plus(uint64(a.Class)).with(c.Profile.Name)
			if hit != nil { // the other end of a rename or a link, which may be new although the first is a repeat
				hit.subject = hit.subject.with(path.Dir(a.Path))
				hit.message += "; " + driftWords(e, a, changed, c.Profile.Name)
				continue
			}
			if w.count >= maxDrift {
				return &found{subject: subject.plus(uint64(w.until)), overflow: true, message: fmt.Sprintf(
					"over %d %s are not in the profile %s; further ones get no finding for up to %v", maxDrift, classWords[a.Class], c.Profile.Name, c.Quiet)}
			}
			if subject = subject.with(a.SHA256, string(e.Verdict)); a.Class == policy.ActRead || a.Class == policy.ActWrite {
				subject = subject.with(path.Dir(a.Path))
			} else {
				subject = subject.with(a.Place(), a.Path)
			}
			hit = &found{subject: subject, message: driftWords(e, a, changed, c.Profile.Name), reported: func() { w.count++ }}
		}
		return hit
	}}
}

func driftWords(e *event.Event, a policy.Act, changed bool, profile string) string {
	what := [policy.ActClasses]string{"the program ", "the library ", "reading ", "changing ", "the destination ", "the request "}[a.Class] + shorten(a.Place())
	if a.Class == policy.ActRequest {
		what += shorten(a.Path)
	}
	if a.SHA256 != "" {
		what += " (sha256:" + shorten(a.SHA256) + ")"
	}
	if changed {
		what += " differs from the one"
	} else {
		what += " is not"
	}
	what += " in the profile " + profile
	if e.Verdict == event.Deny {
		what += "; it was denied by " + cmp.Or(e.Rule, "a rule")
	}
	return what
}
