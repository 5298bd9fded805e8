package guard

import (
	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/hostarch"
)

// cwd stands for the missing folder argument of the calls that predate openat.
const cwd = -1

// pathArg is a path as a call passed it: a folder's descriptor and a pointer.
type pathArg struct {
	dir  int32
	addr hostarch.Addr
}

// path picks a path out of the call's arguments, given their positions.
func (c call) path(dir, addr int) pathArg {
	if dir == cwd {
		return pathArg{linux.AT_FDCWD, c.args[addr].Pointer()}
	}
	return pathArg{c.args[dir].Int(), c.args[addr].Pointer()}
}

func (c call) uint(i int) uint32 { return c.args[i].Uint() }

// handlers names every system call that the guard takes over. A test lists all the
// others that gVisor implements, so that a new one cannot go unexamined.
func (g *guard) handlers() map[string]func(call) outcome {
	h := map[string]func(call) outcome{
		"open":   func(c call) outcome { return c.open(c.path(cwd, 0), c.uint(1), c.uint(2)) },
		"openat": func(c call) outcome { return c.open(c.path(0, 1), c.uint(2), c.uint(3)) },
		"creat": func(c call) outcome {
			return c.open(c.path(cwd, 0), linux.O_WRONLY|linux.O_CREAT|linux.O_TRUNC, c.uint(1))
		},

		"mkdir":     func(c call) outcome { return c.mkdir(c.path(cwd, 0), c.uint(1)) },
		"mkdirat":   func(c call) outcome { return c.mkdir(c.path(0, 1), c.uint(2)) },
		"mknod":     func(c call) outcome { return c.mknod(c.path(cwd, 0), c.uint(1), c.uint(2)) },
		"mknodat":   func(c call) outcome { return c.mknod(c.path(0, 1), c.uint(2), c.uint(3)) },
		"symlink":   func(c call) outcome { return c.symlink(c.path(cwd, 1)) },
		"symlinkat": func(c call) outcome { return c.symlink(c.path(1, 2)) },
		"link":      func(c call) outcome { return c.link(c.path(cwd, 0), c.path(cwd, 1), 0) },
		"linkat":    func(c call) outcome { return c.link(c.path(0, 1), c.path(2, 3), c.uint(4)) },
		"unlink":    func(c call) outcome { return c.remove(c.path(cwd, 0), 0) },
		"unlinkat":  func(c call) outcome { return c.remove(c.path(0, 1), c.uint(2)) },
		"rmdir":     func(c call) outcome { return c.remove(c.path(cwd, 0), linux.AT_REMOVEDIR) },
		"rename":    func(c call) outcome { return c.rename(c.path(cwd, 0), c.path(cwd, 1), 0) },
		"renameat":  func(c call) outcome { return c.rename(c.path(0, 1), c.path(2, 3), 0) },
		"renameat2": func(c call) outcome { return c.rename(c.path(0, 1), c.path(2, 3), c.uint(4)) },

		"truncate":  call.truncate,
		"chmod":     func(c call) outcome { return c.setByPath(c.path(cwd, 0), 0, modeChange(c.uint(1))) },
		"fchmodat":  func(c call) outcome { return c.setByPath(c.path(0, 1), 0, modeChange(c.uint(2))) },
		"fchmod":    func(c call) outcome { return c.setByDescriptor(modeChange(c.uint(1))) },
		"chown":     func(c call) outcome { return c.setByPath(c.path(cwd, 0), 0, c.ownerChange(1)) },
		"lchown":    func(c call) outcome { return c.setByPath(c.path(cwd, 0), linux.AT_SYMLINK_NOFOLLOW, c.ownerChange(1)) },
		"fchownat":  func(c call) outcome { return c.setByPath(c.path(0, 1), c.uint(4), c.ownerChange(2)) },
		"fchown":    func(c call) outcome { return c.setByDescriptor(c.ownerChange(1)) },
		"utime":     func(c call) outcome { return c.setTimes(c.path(cwd, 0), 0, c.timesChange(1, seconds)) },
		"utimes":    func(c call) outcome { return c.setTimes(c.path(cwd, 0), 0, c.timesChange(1, microseconds)) },
		"futimesat": func(c call) outcome { return c.setTimes(c.path(0, 1), 0, c.timesChange(2, microseconds)) },
		"utimensat": func(c call) outcome { return c.setTimes(c.path(0, 1), c.uint(3), c.timesChange(2, nanoseconds)) },

		"stat":       func(c call) outcome { return c.look(c.path(cwd, 0), 0) },
		"access":     func(c call) outcome { return c.look(c.path(cwd, 0), 0) },
		"statfs":     func(c call) outcome { return c.look(c.path(cwd, 0), 0) },
		"faccessat":  func(c call) outcome { return c.look(c.path(0, 1), 0) },
		"faccessat2": func(c call) outcome { return c.look(c.path(0, 1), c.uint(3)) },
		"newfstatat": func(c call) outcome { return c.look(c.path(0, 1), c.uint(3)) },
		"statx":      func(c call) outcome { return c.look(c.path(0, 1), c.uint(2)) },
		"lstat":      func(c call) outcome { return c.look(c.path(cwd, 0), linux.AT_SYMLINK_NOFOLLOW) },
		"readlink":   func(c call) outcome { return c.look(c.path(cwd, 0), linux.AT_SYMLINK_NOFOLLOW) },
		"readlinkat": func(c call) outcome { return c.look(c.path(0, 1), linux.AT_SYMLINK_NOFOLLOW) },
		"chdir":      call.chdir,

		"mmap":     call.mmap,
		"execve":   func(c call) outcome { return c.exec(c.path(cwd, 0), 1, 0) },
		"execveat": func(c call) outcome { return c.exec(c.path(0, 1), 2, c.uint(4)) },
		"fork":     func(c call) outcome { return c.spawn(0, c.proceed) },
		"vfork":    func(c call) outcome { return c.spawn(0, c.proceed) },
		"clone":    func(c call) outcome { return c.spawn(uint64(c.uint(0)&^linux.CSIGNAL), c.proceed) },
		"clone3":   call.clone3,

		"connect":  call.connect,
		"bind":     call.bind,
		"listen":   call.listen,
		"accept":   call.accept,
		"accept4":  call.accept,
		"sendto":   call.send,
		"sendmsg":  call.send,
		"sendmmsg": call.send,

		"ptrace":  call.ptrace,
		"unshare": call.unshare,
		"setpgid": call.setpgid,
	}
	for _, group := range []struct {
		handler func(call) outcome
		names   []string
	}{
		{call.changePrivilege, []string{"setuid", "setgid", "setreuid", "setregid", "setresuid", "setresgid", "setgroups", "capset"}},
		{call.signal, []string{"kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo"}},
		{call.refuseMount, []string{"mount", "umount2", "pivot_root", "open_tree", "move_mount", "fsopen", "fsconfig", "fsmount", "fspick"}},
		{call.observe, []string{"setns", "chroot", "process_vm_readv", "process_vm_writev", "bpf", "init_module", "finit_module", "delete_module", "kexec_load", "kexec_file_load", "open_by_handle_at"}},
	} {
		for _, name := range group.names {
			h[name] = group.handler
		}
	}
	return h
}
