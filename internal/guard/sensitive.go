package guard

import (
	"fmt"
	"slices"
	"strings"

	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/errors/linuxerr"
	"gvisor.dev/gvisor/pkg/sentry/kernel"
	"gvisor.dev/gvisor/pkg/sentry/kernel/auth"

	"github.com/zariba-sandbox/zariba/internal/ring"
)

var (
	// A mount's inner opens pass no system call, and it would give files new names.
	mountDenial = &denial{"guard:mount", "a sandbox cannot change its mounts"}
	initDenial  = &denial{"guard:init", "pid 1 belongs to Zariba"}
)

// reportCall records a sensitive call, and whether gVisor itself turned it down.
func (c call) reportCall(detail string, o outcome) outcome {
	if o.err != nil {
		detail = strings.TrimSpace(detail + " failed: " + o.err.Error())
	}
	c.report(&ring.Record{Type: ring.Syscall, Op: c.name, To: detail}, nil)
	return o
}

func (c call) observe() outcome {
	var detail string
	if strings.HasPrefix(c.name, "process_vm_") {
		detail = fmt.Sprintf("pid %d", c.args[0].Int())
	}
	return c.reportCall(detail, c.proceed())
}

func (c call) refuseMount() outcome {
	var detail string
	if c.name == "mount" {
		// These strings only describe a call that is refused whatever they say.
		target, _ := c.t.CopyInString(c.args[1].Pointer(), linux.PATH_MAX)
		fsType, _ := c.t.CopyInString(c.args[2].Pointer(), linux.PATH_MAX)
		detail = strings.TrimSpace(fsType + " on " + target)
	}
	return c.refuse(detail, mountDenial)
}

func (c call) refuse(detail string, d *denial) outcome {
	c.report(&ring.Record{Type: ring.Syscall, Op: c.name, To: detail}, d)
	return failure(linuxerr.EPERM)
}

// isInit reports whether id, as the caller numbers threads, is one of pid 1's.
func (c call) isInit(id int32) bool {
	target := c.t.PIDNamespace().TaskWithID(kernel.ThreadID(id))
	return target != nil && target.ThreadGroup() == c.t.Kernel().GlobalInit()
}

// ptrace records the start of tracing, not each step that follows.
func (c call) ptrace() outcome {
	switch c.args[0].Int64() {
	case linux.PTRACE_TRACEME:
		return c.reportCall("traceme", c.proceed())
	case linux.PTRACE_ATTACH, linux.PTRACE_SEIZE:
		detail := fmt.Sprintf("attach to pid %d", c.args[1].Int())
		if c.isInit(c.args[1].Int()) {
			return c.refuse(detail, initDenial)
		}
		return c.reportCall(detail, c.proceed())
	}
	return c.proceed()
}

func (c call) unshare() outcome {
	o := c.proceed()
	c.reportNamespaces(uint64(c.uint(0)), o)
	return o
}

var namespaces = []struct {
	flag uint64
	name string
}{
	{linux.CLONE_NEWUSER, "user"}, {linux.CLONE_NEWNS, "mount"}, {linux.CLONE_NEWPID, "pid"}, {linux.CLONE_NEWNET, "network"},
	{linux.CLONE_NEWIPC, "ipc"}, {linux.CLONE_NEWUTS, "uts"}, {linux.CLONE_NEWCGROUP, "cgroup"},
}

func (c call) reportNamespaces(flags uint64, o outcome) {
	var names []string
	for _, ns := range namespaces {
		if flags&ns.flag != 0 {
			names = append(names, ns.name)
		}
	}
	if names != nil {
		c.reportCall("new namespaces: "+strings.Join(names, ", "), o)
	}
}

// changePrivilege records a change of credentials, or a refused attempt at one.
// Programs often set the ids that they already have; that is no event.
func (c call) changePrivilege() outcome {
	before := c.t.Credentials()
	o := c.proceed()
	detail := describeChange(before, c.t.Credentials())
	if linuxerr.Equals(linuxerr.EPERM, o.err) {
		detail = "failed: " + o.err.Error()
	}
	if detail != "" {
		c.report(&ring.Record{Type: ring.Privilege, Op: c.name, To: detail, Num2: uidOf(c.t)}, nil)
	}
	return o
}

func describeChange(a, b *auth.Credentials) string {
	var changes []string
	note := func(what string, before, after any) {
		if before != after {
			changes = append(changes, fmt.Sprintf("%s %v to %v", what, before, after))
		}
	}
	note("uid", a.EffectiveKUID, b.EffectiveKUID)
	note("real uid", a.RealKUID, b.RealKUID)
	note("saved uid", a.SavedKUID, b.SavedKUID)
	note("gid", a.EffectiveKGID, b.EffectiveKGID)
	note("real gid", a.RealKGID, b.RealKGID)
	note("saved gid", a.SavedKGID, b.SavedKGID)
	if !slices.Equal(a.ExtraKGIDs, b.ExtraKGIDs) {
		note("groups", fmt.Sprint(a.ExtraKGIDs), fmt.Sprint(b.ExtraKGIDs))
	}
	note("capabilities", fmt.Sprintf("%#x", uint64(a.EffectiveCaps)), fmt.Sprintf("%#x", uint64(b.EffectiveCaps)))
	note("permitted capabilities", fmt.Sprintf("%#x", uint64(a.PermittedCaps)), fmt.Sprintf("%#x", uint64(b.PermittedCaps)))
	return strings.Join(changes, ", ")
}

// signal shields pid 1. Each of these calls names a process or a thread first.
func (c call) signal() outcome {
	signal := c.args[1].Int()
	if strings.Contains(c.name, "tg") {
		signal = c.args[2].Int()
	}
	if signal == 0 || !c.isInit(c.args[0].Int()) {
		return c.proceed()
	}
	return c.refuse(fmt.Sprintf("signal %d to pid 1", signal), initDenial)
}

// setpgid keeps the workload out of pid 1's process group, which it could then signal.
func (c call) setpgid() outcome {
	if c.isInit(c.args[1].Int()) {
		return failure(linuxerr.EPERM)
	}
	return c.proceed()
}
