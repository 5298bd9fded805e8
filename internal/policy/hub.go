package policy

import "time"

const (
	// DefaultGrace lets a hub be restarted or upgraded without its sandboxes noticing.
	DefaultGrace = 5 * time.Minute
	// minGrace leaves a hub that is well the time to countersign.
	minGrace = 3 * time.Second
)

// Hub says what holds for a sandbox that has enrolled with one.
type Hub struct {
	Grace time.Duration // without the hub, after which the sandbox is isolated
}

func (l *loader) readHub(f field) {
	f.object(readers{
		"grace": func(f field) {
			if d, ok := f.duration(); ok && d < minGrace {
				f.failf("give at least "+minGrace.String(), "%s is out of range", f.text)
			} else if ok && l.setBound(f, float64(d)) {
				l.policy.Hub.Grace = d
			}
		},
	})
}

func (d *description) hub() {
	if d.section = "hub"; d.origins["hub.grace"] != "" {
		d.say(d.origins["hub.grace"], "isolate after %v without the hub", d.Hub.Grace)
	}
}
