package sandbox

import (
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// Programs are the paths of the programs that make up Zariba.
type Programs struct{ Warden, Kernel, Init string }

// FindPrograms looks beside the running program, and nowhere else: the PATH may lead
// through folders that an agent has written to.
func FindPrograms() (Programs, error) {
	self, err := os.Executable()
	if err != nil {
		return Programs{}, err
	}
	p := Programs{Warden: self}
	for name, found := range map[string]*string{"zariba-kernel": &p.Kernel, "zariba-init": &p.Init} {
		if *found, err = filepath.EvalSymlinks(filepath.Join(filepath.Dir(self), name)); err != nil {
			return Programs{}, fmt.Errorf("%s must be installed beside zariba: %w", name, err)
		}
	}
	return p, nil
}

// namespaces describes the gofer's confinement. Users keep their own ids inside. An
// ordinary user can map only those; root maps all, so that it sees who owns what.
// Under other ids, as an image's user has, root too maps only its own.
func namespaces(insideUID, insideGID int) (*syscall.SysProcAttr, error) {
	attr := &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS,
		Setsid:     true,
		Pdeathsig:  unix.SIGKILL,
	}
	uid, gid := os.Geteuid(), os.Getegid()
	attr.UidMappings = []syscall.SysProcIDMap{{ContainerID: insideUID, HostID: uid, Size: 1}}
	attr.GidMappings = []syscall.SysProcIDMap{{ContainerID: insideGID, HostID: gid, Size: 1}}
	if uid != 0 || insideUID != uid || insideGID != gid {
		// Capabilities in the new namespace outlast an exec only for its root, or as these.
		attr.AmbientCaps = []uintptr{
			unix.CAP_SYS_ADMIN, unix.CAP_SYS_PTRACE, unix.CAP_CHOWN, unix.CAP_DAC_OVERRIDE, unix.CAP_FOWNER, unix.CAP_FSETID,
		}
		return attr, nil
	}
	if !mayMapOthers() {
		return attr, nil
	}
	var err1, err2 error
	attr.UidMappings, err1 = identityMap("/proc/self/uid_map")
	attr.GidMappings, err2 = identityMap("/proc/self/gid_map")
	return attr, errors.Join(err1, err2)
}

func mayMapOthers() bool {
	var data [2]unix.CapUserData
	const needed = 1<<unix.CAP_SETUID | 1<<unix.CAP_SETGID
	return unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &data[0]) == nil && data[0].Effective&needed == needed
}

// identityMap maps each id that this process's own namespace has to itself.
func identityMap(file string) ([]syscall.SysProcIDMap, error) {
	text, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	var ranges []syscall.SysProcIDMap
	for line := range strings.Lines(string(text)) {
		var first, outside, size int
		if _, err := fmt.Sscan(line, &first, &outside, &size); err != nil {
			return nil, fmt.Errorf("reading %s: %w", file, err)
		}
		ranges = append(ranges, syscall.SysProcIDMap{ContainerID: first, HostID: first, Size: size})
	}
	return ranges, nil
}

// keepDescriptorsOut stops the kernel from inheriting what the warden's own parent left open.
func keepDescriptorsOut() error {
	if err := unix.CloseRange(3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC); err != nil {
		return fmt.Errorf("closing inherited descriptors: %w", err)
	}
	return nil
}

// overlayStore returns the nameless file that holds what the workload writes outside the
// shares. Having no name, it cannot be left behind.
func overlayStore() (*os.File, error) {
	var errs []error
	for _, dir := range []string{"/var/tmp", os.TempDir()} {
		f, err := os.OpenFile(dir, os.O_RDWR|os.O_EXCL|unix.O_TMPFILE, 0o600)
		if err == nil {
			return f, nil
		}
		errs = append(errs, err)
	}
	return nil, fmt.Errorf("making room for the sandbox's files: %w", errors.Join(errs...))
}
