package ocsf

import (
	"cmp"
	"maps"
	"net/netip"
	"path"
	"slices"
	"strconv"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/plain"
)

func warden() Object { return Object{"app_name": "Zariba"} }

// acting returns an actor: a process, or Zariba if that is nil.
func (r *record) acting(process Object) Object {
	actor := warden()
	if process != nil {
		actor = Object{"process": process}
	}
	if r.Session != "" {
		actor["session"] = Object{"uid": r.Session}
	}
	return actor
}

// device describes the sandbox. The cause of an event may be another user than its owner.
func device(o *event.Origin, e *event.Event) Object {
	return with(Object{"type_id": 6, "type": "Virtual", "uid": e.Sandbox, "name": o.Name, "owner": with(Object{"name": e.Owner})})
}

func tags(labels map[string]string) (all []Object) {
	for _, name := range slices.Sorted(maps.Keys(labels)) {
		all = append(all, Object{"name": name, "value": labels[name]})
	}
	return all
}

func (r *record) sandbox() Object { return Object{"uid": r.Sandbox} }

func (r *record) processUID(id uint64) string {
	return r.Sandbox + ":process:" + strconv.FormatUint(id, 10)
}

func (r *record) process() Object {
	p := r.Process
	switch {
	case p == nil:
		return nil
	case p.Exe == "": // it had ended, and only its id was known
		return Object{"uid": r.processUID(p.ID)}
	}
	return with(Object{
		"uid": r.processUID(p.ID), "pid": p.PID, "name": cmp.Or(p.Name, path.Base(p.Exe)), "cmd_line": plain.Command(p.Argv),
		"file": file(p.Exe, "file", p.SHA256), "user": Object{"uid": strconv.FormatUint(uint64(p.UID), 10)},
		"working_directory": p.Cwd, "parent_process": r.parent(),
	})
}

func (r *record) parent() Object {
	p := r.Process
	if p.Parent == 0 {
		return nil
	}
	parent := Object{"uid": r.processUID(p.Parent)}
	if len(p.Ancestors) > 0 {
		parent["name"], parent["file"] = path.Base(p.Ancestors[0]), file(p.Ancestors[0], "file", "")
	}
	return parent
}

// file takes its type from an event's op, where that tells.
func file(name, op, sha256 string) Object {
	described := Object{"name": path.Base(name), "path": name, "type_id": map[string]int{"file": 1, "library": 1, "interpreter": 1, "dir": 2, "symlink": 7}[op]}
	if sha256 != "" && sha256 != event.Unhashable {
		described["hashes"] = []Object{{"algorithm_id": 3, "algorithm": "SHA-256", "value": sha256}}
	}
	return described
}

// endpoint takes an address with or without a port, or a socket's path. It returns nil if nothing names the endpoint.
func endpoint(host, address string, port uint16) Object {
	if both, err := netip.ParseAddrPort(address); err == nil {
		address, port = both.Addr().String(), both.Port()
	}
	if _, err := netip.ParseAddr(host); err == nil {
		host, address = "", cmp.Or(address, host)
	}
	described := Object{"hostname": host, "name": address, "port": given(port)}
	if ip, err := netip.ParseAddr(address); err == nil {
		described["name"], described["ip"] = "", ip.WithZone("").Unmap().String()
	}
	if host == "" && address == "" {
		return nil
	}
	return with(described)
}
