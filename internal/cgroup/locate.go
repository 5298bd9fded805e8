package cgroup

import (
	"errors"
	"fmt"
	"iter"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
)

// node is a cgroup in the hierarchy that holds a controller.
type node struct {
	controller string
	v2         bool
	mount      string // the highest directory of the hierarchy that is in sight
	dir        string
}

func (n node) hint() string {
	if n.v2 {
		return hintV2
	}
	return hintV1
}

// lineage yields n's directory and those of its ancestors that are in sight.
func (n node) lineage() iter.Seq[string] {
	return func(yield func(string) bool) {
		for dir := n.dir; yield(dir) && len(dir) > len(n.mount); {
			dir = filepath.Dir(dir)
		}
	}
}

// locate returns the cgroup that this process is in for each controller.
func locate(controllers []string) ([]node, error) {
	membership, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, refuse(err, hintMount, controllers...)
	}
	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup", "cgroup2"))
	if err != nil {
		return nil, refuse(err, hintMount, controllers...)
	}
	var nodes []node
	for _, controller := range controllers {
		// A mount may be covered by another, so believe only a cgroup that lists us.
		found := candidates(controller, string(membership), mounts)
		i := slices.IndexFunc(found, func(n node) bool {
			pids, err := words(n.dir, "cgroup.procs")
			return err == nil && slices.Contains(pids, strconv.Itoa(os.Getpid()))
		})
		if i < 0 {
			cause := errors.New("no mounted cgroup file system shows this process's cgroup")
			return nil, refuse(cause, hintMount, controller)
		}
		nodes = append(nodes, found[i])
	}
	return nodes, nil
}

// candidates returns, newest mount first, where mounts show the cgroup that membership
// (the content of /proc/self/cgroup) names for controller.
func candidates(controller, membership string, mounts []*mountinfo.Info) (nodes []node) {
	var path string
	v2 := true
	for line := range strings.Lines(membership) {
		fields := strings.SplitN(strings.TrimSuffix(line, "\n"), ":", 3)
		if len(fields) == 3 && slices.Contains(strings.Split(fields[1], ","), controller) {
			path, v2 = fields[2], false
			break
		}
		if len(fields) == 3 && fields[0] == "0" {
			path = fields[2]
		}
	}
	for _, m := range slices.Backward(mounts) {
		holds := m.FSType == "cgroup2"
		if !v2 {
			holds = m.FSType == "cgroup" && slices.Contains(strings.Split(m.VFSOptions, ","), controller)
		}
		// Both paths are relative to our cgroup namespace, and start with "/.." when
		// they lie outside it. They are compared uncleaned, to keep that meaning.
		rest, below := strings.CutPrefix(path+"/", strings.TrimSuffix(m.Root, "/")+"/")
		if holds && below && path != "" && !slices.Contains(strings.Split(rest, "/"), "..") {
			nodes = append(nodes, node{controller, v2, m.Mountpoint, filepath.Join(m.Mountpoint, rest)})
		}
	}
	return nodes
}

// isTrueRoot reports whether a version 2 cgroup is the root of the whole hierarchy,
// and not just of a namespace. Only that one may hold both processes and limited children.
func isTrueRoot(dir string) bool {
	_, err := os.Stat(filepath.Join(dir, "cgroup.type"))
	return errors.Is(err, os.ErrNotExist)
}

// checkAlone fails if a version 2 cgroup cannot be emptied by moving this process.
func checkAlone(dir string) error {
	pids, err := words(dir, "cgroup.procs")
	if err == nil && len(pids) > 1 && !isTrueRoot(dir) {
		return fmt.Errorf("other processes share the cgroup %s", dir)
	}
	return err
}
