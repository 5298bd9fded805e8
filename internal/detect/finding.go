package detect

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/query"
)

// faultQuiet is how long a repeat of a fault goes unreported.
const faultQuiet = 5 * time.Minute

// found is what a trigger has found.
type found struct {
	subject  digest // what makes it differ from the rule's other findings
	count    int64
	related  [maxRelated]uint64 // zeros are left out
	message  string             // if not the case's own
	overflow bool               // it stands for many, so it is about no host or program
	mixed    bool               // it counts the events of several groups, which need not all be in scope
	reported func()             // called, if set, unless the finding is a repeat
}

// report adds a finding, unless it repeats one: the same subject, host or program, and severity.
func (g *Engine) report(c *variant, what *found) {
	f := event.Finding{Rule: c.rule.ID.Text, Severity: event.Severity(c.Severity), Attack: c.Attack, Heuristic: c.Heuristic, Count: uint64(what.count)}
	if c.host != nil {
		f.Host = g.text(c, c.host)
	}
	if !what.overflow {
		aim(&f, g.frame.Event)
	}
	if c.expects(g.frame.Event) && !what.overflow && !what.mixed {
		f.Expected, f.Severity = true, event.Info
	}
	key := what.subject.with(f.Host, f.Binary, c.Severity, string(f.Severity), string(c.Respond))
	if c.rule.reported.holds(key, g.now) {
		return
	}
	c.rule.reported.add(key, g.now, c.Quiet)
	if f.Message = cmp.Or(what.message, c.message.render(g, c, what.count)); what.related != [maxRelated]uint64{} {
		f.Related = slices.DeleteFunc(what.related[:], func(seq uint64) bool { return seq == 0 })
	}
	if what.reported != nil {
		what.reported()
	}
	g.hits = append(g.hits, Hit{f, c.Respond, what.overflow})
}

// expects reports whether the event is what a scope has authorised. That a program's input comes from a target
// says nothing of where else it will connect, so this excuses it only to a rule about that socket.
func (c *variant) expects(e *event.Event) bool {
	bySocketAlone := e.Kind == event.ProcessExec && e.Process != nil && e.Process.StdioSocket && !e.Enclosed
	return c.Scoped && e.InScope && (!bySocketAlone || c.aboutSocket)
}

// aim says what a finding is about: the host outside, if the event has one, or else the program.
func aim(f *event.Finding, e *event.Event) {
	switch {
	case f.Host != "":
	case e.HTTP != nil:
		f.Host = e.HTTP.Host
	case e.Net != nil:
		f.Host, f.Peer = e.Net.Host, e.Net.Host != "" && e.Net.Member != nil
	case e.DNS != nil:
		f.Host, f.Peer = cmp.Or(e.DNS.Member, e.DNS.Name), e.DNS.Member != ""
	case e.Secret != nil:
		f.Host = e.Secret.Host
	case e.Model != nil:
		f.Host = e.Model.Host
	case e.Tool != nil:
		f.Host = e.Tool.Host
	}
	if f.Host == "" && e.Process != nil {
		f.Binary = e.Process.Exe
	}
}

// subjectOf tells acts apart: by what they are done to, by which program, and with what verdict.
// It leaves out the kind, so that making, opening and writing a file are one act.
func subjectOf(e *event.Event) digest {
	d := digest(0).with(string(e.Verdict))
	if p := e.Process; p != nil {
		if d = d.with(p.Exe, p.Syscall, p.Detail); e.Kind == event.ProcessExec || e.Kind == event.ProcessExit {
			d = d.with(p.Argv...)
		}
	}
	switch {
	case e.File != nil:
		return d.with(e.File.Path, e.File.To)
	case e.HTTP != nil:
		d = d.with(e.HTTP.Host, e.HTTP.Method, e.HTTP.Path).plus(uint64(e.HTTP.Port))
		if git := e.HTTP.Git; git != nil {
			d = d.with(fmt.Sprintf("%q", *git))
		}
		if graphQL := e.HTTP.GraphQL; graphQL != nil {
			d = d.with(fmt.Sprintf("%q", *graphQL))
		}
		return d
	case e.Net != nil:
		return d.with(cmp.Or(e.Net.Host, e.Net.Addr), e.Net.Protocol).plus(uint64(e.Net.Port))
	case e.DNS != nil:
		return d.with(e.DNS.Name)
	case e.Secret != nil:
		return d.with(e.Secret.Host, e.Secret.Name, e.Secret.Where)
	case e.Model != nil:
		return d.with(e.Model.Host, e.Model.Name)
	case e.Tool != nil:
		return d.with(e.Tool.Host, e.Tool.ID, e.Tool.Name, e.Tool.Command)
	case e.Run != nil:
		return d.with(string(e.Kind), e.Run.Limit)
	}
	return d.with(string(e.Kind), e.Reason)
}

// fault reports an expression that has failed. A workload may have made it fail to get past
// the rule, so the finding is as grave as the rule's own, and never too mild to be noticed.
func (g *Engine) fault(c *variant, source string, err error) {
	why := err.Error()
	if errors.Is(err, query.ErrTooCostly) {
		why = "it needs too many steps"
	}
	severity := event.Severities[max(event.Severity(c.Severity).Rank(), event.Medium.Rank())]
	g.trouble(c, digest(0).with(source), severity, func() string {
		return fmt.Sprintf("the rule %s could not judge a %s event: %s, in: %s", c.rule.ID.Text, g.frame.Event.Kind, shorten(why), shorten(source))
	})
}

func (g *Engine) crowded(c *variant, limit int) {
	g.trouble(c, 0, event.Severity(c.Severity), func() string {
		return fmt.Sprintf("the rule %s follows %d groups, which is its limit; it takes all further ones for one", c.rule.ID.Text, limit)
	})
}

func (g *Engine) trouble(c *variant, subject digest, severity event.Severity, message func() string) {
	f := event.Finding{Rule: FaultRule, Severity: severity}
	aim(&f, g.frame.Event)
	if key := subject.with(f.Host, f.Binary); !c.rule.faults.holds(key, g.now) {
		c.rule.faults.add(key, g.now, faultQuiet)
		f.Message = message()
		g.hits = append(g.hits, Hit{Finding: f})
	}
}
