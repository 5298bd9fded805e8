package summary

import (
	"cmp"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// learnt holds what learn mode let through that enforcement would have denied.
type learnt struct {
	seen                       bool
	actions, programs, lookUps tally
	contacted                  tally // by host, so that a look-up or a connection is told only if nothing followed
}

// Learning says that the run begins in learn mode, which its events show only once something is let through.
func (s *Summary) Learning() { s.learnt.seen = true }

func (l *learnt) observe(e *event.Event) {
	if e.Rule != policy.LearnRule || !strings.HasPrefix(e.Reason, policy.NotEnforced) {
		return
	}
	l.seen = true
	switch {
	case e.DNS != nil:
		l.lookUps.add(e.DNS.Name, 1)
	case e.HTTP != nil:
		l.contacted.add(e.HTTP.Host, 1)
		l.actions.add(e.HTTP.Method+" "+hostPort(e.HTTP.Host, e.HTTP.Port), 1)
	case e.Net != nil && e.Net.Protocol == "tcp" && e.Verdict == event.Allow: // what it carries follows
		l.lookUps.add(netHost(e.Net), 1)
	case e.Net != nil:
		l.contacted.add(netHost(e.Net), 1)
		l.actions.add(hostPort(netHost(e.Net), e.Net.Port)+" over "+cmp.Or(e.Net.Application, e.Net.Protocol), 1)
	case e.Model != nil:
		l.actions.add("the model "+e.Model.Name, 1)
	case e.Tool != nil:
		l.actions.add("the MCP tool "+e.Tool.Name, 1)
	case e.Kind == event.ProcessExec:
		l.programs.add(program(e.Process), 1)
	}
}

func (l *learnt) write(line func(label, text string), id string) {
	if !l.seen {
		return
	}
	line("mode", "learn: the policy was NOT ENFORCED; zariba policy learn "+id+" prints one that fits this run")
	if l.actions.total()+l.programs.total()+l.lookUps.total() == 0 {
		line("learnt", "nothing: enforcement would have denied no more")
	}
	var idle tally
	for name, c := range l.lookUps.names {
		if l.contacted.names[name] == nil {
			idle.add(c.name, 1)
		}
	}
	for _, part := range []struct {
		words string
		*tally
	}{{"", &l.actions}, {"running ", &l.programs}, {"contact with ", &idle}} {
		if part.total() > 0 {
			line("learnt", "would have denied "+part.words+part.list(shownNames, func(c *count) string { return c.name + times(c.n) }))
		}
	}
}
