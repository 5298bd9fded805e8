package policytest

import (
	"cmp"
	"fmt"
	"net"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/authorize"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/intent"
	"github.com/zariba-sandbox/zariba/internal/gateway/review"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/policy/access"
)

// byPolicy reports whether the logged verdict came from rules that a replay applies. The
// gateway's and the guard's own refusals and limits hold as they were logged. For models, see byModels.
func byPolicy(e *event.Event) bool {
	if e.Verdict == event.Deny && e.HTTP != nil && e.HTTP.Status == http.StatusTooManyRequests {
		return false
	}
	return !slices.ContainsFunc([]string{"gateway:", "guard:", "fleet:", "budget:", "limits.", "models.", "network.trust"}, func(prefix string) bool {
		return strings.HasPrefix(e.Rule, prefix)
	})
}

func (r *Replay) caller(p *event.Process) policy.Caller {
	if p == nil {
		return nil
	}
	names := make([]string, len(p.Ancestors))
	for i, exe := range p.Ancestors {
		names[i] = r.names[exe]
	}
	return callerOf(p, names)
}

// reviewLogged is Rego's step for an action of which only the log is left.
func (r *Replay) reviewLogged(logged *event.Event, a *review.Action) (d policy.Decision, doubt string) {
	if d = r.review(a); !a.Decision.Allowed || r.loop.Rules.Rego == nil {
		return d, ""
	}
	if needs, _ := r.loop.Rules.Rego.Needs(r.ctx, a, r.loop.Context()); len(needs) > 0 { // an error shows in d
		return d, "Rego needs " + strings.Join(needs, " and ") + ", which the log does not hold"
	}
	if d.Allowed && logged.Rule == authorize.ErrorRule && logged.HTTP != nil && logged.HTTP.Git == nil && strings.Contains(logged.HTTP.Path, "receive-pack") {
		return d, "the refs of the push could not be read"
	}
	return d, ""
}

func (r *Replay) request(e *event.Event) {
	h := e.HTTP
	// A request's first event has its verdict. Others tell of a person's answer or the server's.
	if d, again := r.requests.get(h.ID); again && h.ID != 0 {
		if d.Ask {
			r.requests.put(h.ID, policy.Decision{Allowed: true})
			r.see(e)
		} else if d.Allowed {
			_ = r.loop.Observe(e) // see log
		}
		return
	}
	if (byPolicy(e) || byModels(e)) && !strings.Contains(e.Rule, "mcp.") {
		early, asked := unanswered(e), e.Verdict == event.Ask
		d, doubt := r.decideRequest(e, early)
		sent := d.Allowed && (!d.Ask || !asked)
		if doubt != "" {
			sent = e.Verdict == event.Allow
		}
		if sent {
			early.Verdict = event.Allow
			if screened := r.screen(early, policy.Decision{Allowed: true}); !screened.Allowed {
				r.settle(e, requestWords(h), screened, "")
				r.requests.put(h.ID, screened)
				return
			}
		}
		r.settle(e, requestWords(h), d, doubt)
		r.requests.put(h.ID, policy.Decision{Allowed: e.Verdict != event.Deny, Ask: e.Verdict == event.Ask})
		_ = r.loop.Observe(e) // see log
		return
	}
	r.requests.put(h.ID, policy.Decision{Allowed: true})
	r.see(e)
}

func requestWords(h *event.HTTP) string {
	words := fmt.Sprintf("%s %s://%s%s", h.Method, h.Scheme, net.JoinHostPort(h.Host, strconv.Itoa(int(h.Port))), h.Path)
	if h.Git != nil {
		refs := slices.Concat(h.Git.Creates, h.Git.Updates, h.Git.Deletes)
		words += " (" + strings.Join(refs[:min(len(refs), 4)], " ") + ")"
	} else if h.GraphQL != nil && len(h.GraphQL.Mutations) > 0 {
		words += " (" + strings.Join(h.GraphQL.Mutations[:min(len(h.GraphQL.Mutations), 4)], " ") + ")"
	}
	return words
}

func (r *Replay) decideRequest(e, early *event.Event) (d policy.Decision, doubt string) {
	h, n := e.HTTP, r.loop.State().Network
	req := policy.Request{
		Target: policy.Target{Host: h.Host, Port: h.Port, Caller: r.caller(e.Process)},
		TLS:    h.Scheme == policy.ProtocolHTTPS, Method: h.Method, Path: h.Path,
	}
	if h.Upgrade != "" {
		req.Upgrade = strings.Split(h.Upgrade, ", ")
	}
	if h.Method == http.MethodConnect {
		req.Path = ""
	}
	if flow, ok := r.flows.get(h.Conn); ok && !flow.Allowed && strings.HasPrefix(flow.Rule, authorize.Rule) {
		return flow, ""
	}
	if d = n.DecideConnect(req.Target); !d.Allowed {
		return d, ""
	}
	if passesRaw(n, req) {
		d = n.DecideStream(req.Target, map[bool]string{true: policy.ProtocolTLS, false: policy.ProtocolHTTP}[req.TLS])
	} else if n.TestsHeaders(req) {
		return d, "a network rule tests headers, which the log does not hold"
	} else {
		d, doubt = r.reviewLogged(e, &review.Action{Event: early, Decision: n.DecideRequest(req)})
		if doubt == "" {
			d, doubt = r.unloggedCall(e, d)
		}
	}
	return withAddress(n, req.Target, h.Upstream, e, d), doubt
}

// withAddress does not hold it against a name that the logged run, by its own network.hosts, sent it to a private address.
func withAddress(n *policy.Network, t policy.Target, dialled string, logged *event.Event, d policy.Decision) policy.Decision {
	if at, known := decideAddress(n, t, dialled); d.Allowed && known && !at.Allowed && (at.Rule != policy.DefaultRule || logged.Verdict == event.Deny) {
		return at
	}
	return d
}

func (r *Replay) flow(e *event.Event) {
	f, n := e.Net, r.loop.State().Network
	t := policy.Target{Host: f.Host, Port: f.Port, Transport: f.Protocol, Caller: r.caller(e.Process)}
	words := f.Protocol + "://" + net.JoinHostPort(f.Host, strconv.Itoa(int(f.Port)))
	offered := n.Protocols(t)
	inspects := slices.Contains(offered, policy.ProtocolHTTP) || slices.Contains(offered, policy.ProtocolHTTPS)
	earlier, again := r.flows.get(f.Conn)
	switch {
	case !byPolicy(e) || f.Host == "" || f.Peer != "":
	case !again && e.Verdict != "":
		d := n.DecideCaller(t)
		if f.Protocol != policy.ProtocolTCP {
			d = n.DecideStream(t, f.Application)
		} else if len(offered) > 0 {
			d = n.DecideConnect(t)
		}
		for _, protocol := range offered {
			if stream := n.DecideStream(t, protocol); stream.Ask && !inspects && d.Allowed {
				d = stream
			}
		}
		early := *e
		d = withAddress(n, t, f.Upstream, e, r.review(&review.Action{Event: &early, Decision: d}))
		r.flows.put(f.Conn, d)
		r.settle(e, "connect to "+words, d, "")
	case earlier.Allowed && !earlier.Ask && f.Application != "" && e.Verdict != event.Ask && !strings.HasPrefix(e.Rule, authorize.Rule):
		// The bytes have shown what the flow carries.
		d, doubt := withAddress(n, t, f.Upstream, e, n.DecideStream(t, f.Application)), ""
		if inspects && !d.Allowed && (f.Application == policy.ProtocolTLS || f.Application == policy.ProtocolHTTP) {
			doubt = "its requests would be judged one by one, and the log holds none"
		}
		shown := *e
		shown.Verdict = cmp.Or(e.Verdict, event.Allow)
		if doubt == "" || e.Verdict == "" {
			r.settle(&shown, "carry "+f.Application+" to "+words, d, doubt)
		}
	}
}

func (r *Replay) toolCall(e *event.Event) {
	if _, seen := r.requests.get(e.Tool.Request); e.Verdict == event.Deny && !seen {
		r.requests.put(e.Tool.Request, policy.Decision{Allowed: true}) // its denial only repeats this one
	}
	if _, answered := r.asked[toolKey(e.Tool)]; answered {
		delete(r.asked, toolKey(e.Tool))
		return
	}
	if e.Verdict == event.Ask && len(r.asked) < maxRemembered {
		r.asked[toolKey(e.Tool)] = struct{}{}
	}
	if e.Verdict == "" || e.Tool.Source == "provider" || !byPolicy(e) {
		return
	}
	early := *e
	a := &review.Action{Event: &early, Decision: toolDecision(r.policy.Models, e.Tool)}
	a.Arguments, _ = intent.ParseJSON([]byte(e.Tool.Arguments)) // nil if they were not stored, or not whole
	d, doubt := r.reviewLogged(e, a)
	r.settle(e, "call "+e.Tool.Name+" at "+e.Tool.Host, d, doubt)
}

func (r *Replay) exec(e *event.Event) {
	p := e.Process
	if e.Verdict != event.Deny && (len(r.names) < maxRemembered || r.names[p.Exe] != "") {
		r.names[p.Exe] = p.Name
	}
	if e.Verdict == "" || !byPolicy(e) {
		return
	}
	d, doubt, rules := r.program(p.Name, p.Exe), "", r.policy.Processes
	hashes := func(rule access.ProcessRule) bool { return rule.SHA256 != "" }
	byContents := d.Allowed && (slices.ContainsFunc(rules.Deny, hashes) || len(rules.Deny) > 0 && e.Verdict == event.Deny) ||
		d.Rule == "processes.allow" && slices.ContainsFunc(rules.Allow, hashes)
	if byContents {
		if _, err := os.Stat(p.Exe); err != nil {
			doubt = "the rules look at the program's contents, and it is not on this machine"
		}
	}
	r.settle(e, "run "+p.Exe, d, doubt)
}

func (r *Replay) fileEvent(e *event.Event) {
	e.File = new(*e.File)
	f := e.File
	f.Sensitive = r.marks(e) || f.Sensitive && f.Op == "rename" && isMarkedFolder(r.sensitive, f.Path)
	if e.Verdict == "" || !byPolicy(e) || e.Rule == policy.SourcesRule || e.Kind == event.FileOpen && !slices.Contains([]string{"read", "write", "read-write"}, f.Op) {
		return
	}
	verb, changes := strings.TrimPrefix(string(e.Kind), "file."), e.Kind != event.FileOpen || f.Op != "read"
	if e.Kind == event.FileOpen {
		verb = map[bool]string{false: "read", true: "write"}[changes]
	}
	d := r.decideFile(f.Path, f.Op == "dir", changes)
	if d.Allowed && e.Kind == event.FileRename {
		d = r.decideFile(f.To, false, true)
	} else if d.Allowed && e.Kind == event.FileCreate && f.Op == "link" {
		d = r.decideFile(f.To, false, true)
	}
	doubt := ""
	if d.Allowed && e.Verdict == event.Deny && (e.Kind == event.FileRename || f.Op == "symlink") {
		doubt = "the guard also looks at what a folder holds, which the log does not show"
	}
	r.settle(e, verb+" "+f.Path, d, doubt)
}

func isMarkedFolder(sensitive *access.Matcher, name string) bool {
	return sensitive.Folder(name).MayProtect()
}

// decideFile leaves the shares outside the workspace alone: a log does not tell them from the sandbox's own files.
func (r *Replay) decideFile(name string, isDir, changes bool) policy.Decision {
	d, denied := r.fileDenial(name, isDir, changes)
	if denied {
		return d
	}
	if !strings.HasPrefix(name, r.workspace+"/") {
		return policy.Decision{Allowed: true, Rule: policy.DefaultRule, Reason: "no rule denies it"}
	}
	read, write := shareDecisions(r.policy.Files, r.workspace, name)
	if changes {
		return write
	}
	return read
}

type toolID struct {
	request  uint64
	id, name string
}

func toolKey(t *event.Tool) toolID { return toolID{t.Request, t.ID, t.Name} }
