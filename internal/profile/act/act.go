// Package act reads events as the acts that a profile lists. Making a profile and holding
// a run to it both go through here, so the two cannot disagree.
package act

import (
	"iter"
	"path"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// Of returns the acts of an event. Most have one or none.
func Of(e *event.Event) iter.Seq[policy.Act] {
	return func(yield func(policy.Act) bool) {
		a := policy.Act{Denied: e.Verdict == event.Deny || e.Kind == event.FileMissing}
		switch {
		case e.Verdict == event.Ask: // its outcome follows
		case e.File != nil:
			ofFile(a, e.Kind, e.File, yield)
		case e.Kind == event.ProcessExec && e.Process != nil && e.Process.Exe != plan.InitPath:
			a.Class, a.Path, a.SHA256 = policy.ActProgram, path.Join("/", e.Process.Exe), e.Process.SHA256
			yield(a)
		case e.DNS != nil:
			a.Class, a.Host = policy.ActDestination, e.DNS.Name
			yield(a)
		case e.Kind == event.NetConnect && e.Net != nil && e.Net.Conn != 0 && e.Net.Host != "" && e.Net.Peer == "" && e.Verdict != "":
			if a.Class, a.Host, a.Protocol = policy.ActDestination, e.Net.Host, e.Net.Protocol; a.Protocol != policy.ProtocolICMP {
				a.Port = e.Net.Port
			}
			yield(a)
		case e.Kind == event.HTTPRequest && e.HTTP != nil:
			h := e.HTTP
			a.Class, a.Method, a.Protocol, a.Host, a.Port, a.Path = policy.ActRequest, strings.ToUpper(h.Method), h.Scheme, h.Host, h.Port, h.Path
			yield(a)
		}
	}
}

func ofFile(a policy.Act, kind event.Kind, f *event.File, yield func(policy.Act) bool) {
	file := func(class policy.ActClass, p string) bool {
		a.Class, a.Path = class, p
		return !counts(p) || yield(a)
	}
	switch {
	case kind == event.FileLoad:
		if a.Class, a.Path, a.SHA256 = policy.ActLibrary, path.Join("/", f.Path), f.SHA256; f.Op == "interpreter" {
			a.Class = policy.ActProgram
		}
		yield(a)
	case kind == event.FileMissing:
		file(policy.ActRead, path.Clean(f.Path))
	case kind == event.FileOpen && f.Op != "write" && f.Op != "read-write":
		file(policy.ActRead, f.Path)
	case !file(policy.ActWrite, f.Path):
	case kind == event.FileRename:
		file(policy.ActWrite, f.To)
	case f.Op == "link": // which reaches the contents under another name
		file(policy.ActRead, f.To)
	}
}

// devices are what a sandbox's /dev starts with. The workload can keep files of its own beside them.
var devices = []string{"null", "zero", "full", "random", "urandom", "tty", "console", "ptmx", "pts", "fuse", "net", "net/tun", "fd", "stdin", "stdout", "stderr"}

// counts is false for pipes, devices and Zariba's own files, which vary with how a run is started.
func counts(p string) bool {
	if name, ok := strings.CutPrefix(p, "/dev/"); ok {
		return !slices.Contains(devices, name) && !strings.HasPrefix(name, "pts/")
	}
	return path.IsAbs(p) && !strings.HasPrefix(p, plan.OwnDir+"/")
}
