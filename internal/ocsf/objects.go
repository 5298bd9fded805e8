package ocsf

import (
	"cmp"
	"net/netip"
	"path"
	"strconv"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/plain"
)

func warden() Object { return Object{"app_name": "Zariba"} }

func (r *record) actor() Object {
	if r.Process == nil {
		return warden()
	}
	return Object{"process": r.process()}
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
