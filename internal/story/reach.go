package story

import (
	"path"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/event"
)

var changes = map[event.Kind]string{event.FileCreate: "created", event.FileWrite: "written", event.FileDelete: "deleted"}

func (g *gatherer) seeFile(e *event.Event) {
	switch f := e.File; {
	case !f.Shared || e.Verdict == event.Deny:
	case e.Kind == event.FileRename:
		g.change(e, f.Path, "deleted")
		g.change(e, f.To, map[bool]string{true: "written", false: "created"}[f.Op == "replace"])
	case changes[e.Kind] != "":
		g.change(e, f.Path, changes[e.Kind])
	}
}

// change notes the net change to a path. A file that came and went has none.
func (g *gatherer) change(e *event.Event, path, change string) {
	for _, folder := range []string{"/.git/", "/node_modules/"} { // each counts as one name
		if i := strings.Index(path, folder); i >= 0 {
			path, change = path[:i+len(folder)], "written"
		}
	}
	path = clip(path, maxText)
	switch f := g.files[path]; {
	case f == nil && len(g.files) == maxRows:
		g.lostFiles++
	case f == nil:
		g.files[path] = &File{Path: text(path), Change: change, Seq: e.Seq, By: processName(e.Process)}
	case f.Change == "created" && change == "deleted":
		delete(g.files, path)
	case f.Change != "created" && f.Change != change:
		if change == "created" {
			change = "written"
		}
		f.Change, f.Seq, f.By = change, e.Seq, processName(e.Process)
	}
}

// seeCaller counts a flow that a peer has opened.
func (g *gatherer) seeCaller(e *event.Event) {
	n, service := e.Net, name(e.Net.Member.Service)
	i := slices.IndexFunc(g.Callers, func(d *Destination) bool { return d.Host == service })
	if i < 0 {
		if i = len(g.Callers); i == maxRows {
			g.lostHosts++
			return
		}
		g.Callers = append(g.Callers, &Destination{Host: service, Seq: e.Seq})
		g.moment("host", e)
	}
	d := g.Callers[i]
	switch e.Verdict {
	case event.Deny:
		d.Denied++
	case event.Allow:
		d.Connections++
	}
	if d.Sent, d.Received = d.Sent+n.Sent, d.Received+n.Received; n.Port != 0 && e.Process != nil { // a scan touches every port
		d.Ports = include(d.Ports, n.Port)
	}
	if n.Member.Exe != "" {
		d.Programs = include(d.Programs, name(path.Base(n.Member.Exe)))
	}
}

func (g *gatherer) seeNetwork(e *event.Event) {
	if n := e.Net; n != nil && n.Member != nil && n.Peer != "" {
		g.seeCaller(e)
		return
	}
	host, port := destination(e)
	denied, allowed := e.Verdict == event.Deny, e.Verdict == event.Allow
	if e.HTTP != nil && (denied || allowed) {
		g.Totals.Requests++
	}
	// A name that was only looked up was not reached, and neither the sandbox's own sockets nor its resolver lie outside.
	if n := e.Net; host == "" || e.DNS != nil && !denied || n != nil && (n.Conn == 0 || n.Peer != "" || n.Host == "" && n.Port == 53) {
		return
	}
	host = clip(host, maxName)
	d := g.hosts[host]
	if d == nil {
		if !denied && !allowed {
			return
		} else if denied && g.refused == maxRows || allowed && len(g.hosts)-g.refused == maxRows {
			g.lostHosts++
			return
		}
		d = &Destination{Host: name(host), Seq: e.Seq}
		if g.hosts[host], g.Destinations = d, append(g.Destinations, d); denied {
			g.refused++
		} else {
			g.moment("host", e)
		}
	}
	if port != 0 {
		d.Ports = include(d.Ports, port)
	}
	switch {
	case denied:
		d.Denied++
	case e.Kind == event.HTTPRequest && allowed:
		d.Requests++
		return // its connection has named the program
	case e.Kind == event.NetConnect && allowed:
		d.Connections++
	case e.Kind == event.NetClose && e.Net != nil:
		d.Sent, d.Received = d.Sent+e.Net.Sent, d.Received+e.Net.Received
	case e.Kind == event.SecretUse && e.Secret != nil:
		d.Secrets = include(d.Secrets, name(e.Secret.Name))
	}
	if program, _, ok := strings.Cut(processName(e.Process), "["); ok {
		d.Programs = include(d.Programs, program)
	}
}

func include[T comparable](list []T, v T) []T {
	if len(list) == maxNames || slices.Contains(list, v) {
		return list
	}
	return append(list, v)
}
