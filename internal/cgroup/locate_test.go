package cgroup

import (
	"slices"
	"strings"
	"testing"

	"github.com/moby/sys/mountinfo"
)

func TestCandidates(t *testing.T) {
	v2 := func(root, at string) string { return "1 0 0:1 " + root + " " + at + " rw - cgroup2 none rw\n" }
	v1 := func(root, at, options string) string {
		return "1 0 0:1 " + root + " " + at + " rw - cgroup none rw," + options + "\n"
	}
	for name, c := range map[string]struct {
		membership, mounts string
		want               []string
	}{
		"v2":                      {"0::/a/b\n", v2("/", "/cg"), []string{"v2 /cg/a/b"}},
		"v1, mounted together":    {"3:cpuset:/x\n2:cpu,cpuacct:/a\n", v1("/", "/set", "cpuset") + v1("/", "/c", "cpu,cpuacct"), []string{"v1 /c/a"}},
		"hybrid, on v1":           {"0::/b\n1:cpu:/a\n", v2("/", "/u") + v1("/", "/c", "cpu"), []string{"v1 /c/a"}},
		"hybrid, on v2":           {"1:memory:/a\n0::/b\n", v2("/", "/u") + v1("/", "/m", "memory"), []string{"v2 /u/b"}},
		"v1, not mounted":         {"1:cpu:/a\n0::/b\n", v2("/", "/u"), nil},
		"in no hierarchy":         {"1:memory:/a\n", v2("/", "/u"), nil},
		"container's subtree":     {"1:cpu:/docker/c1/x\n", v1("/docker/c1", "/c", "cpu"), []string{"v1 /c/x"}},
		"another's subtree":       {"1:cpu:/docker/c12\n", v1("/docker/c1", "/c", "cpu"), nil},
		"namespace":               {"0::/\n", v2("/", "/cg"), []string{"v2 /cg"}},
		"namespace, host's mount": {"0::/a\n", v2("/../..", "/cg"), nil},
		"outside the namespace":   {"0::/../a\n", v2("/", "/cg"), nil},
		"outside, and in sight":   {"0::/../a\n", v2("/..", "/cg"), []string{"v2 /cg/a"}},
		"colons and spaces":       {"0::/a:b c\n", v2("/", `/c\040g`), []string{"v2 /c g/a:b c"}},
		"newest first":            {"0::/a\n", v2("/", "/old") + v2("/a", "/new"), []string{"v2 /new", "v2 /old/a"}},
	} {
		mounts, err := mountinfo.GetMountsFromReader(strings.NewReader(c.mounts), nil)
		if err != nil {
			t.Fatal(err)
		}
		var got []string
		for _, n := range candidates(cpuController, c.membership, mounts) {
			got = append(got, map[bool]string{false: "v1 ", true: "v2 "}[n.v2]+n.dir)
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func FuzzCandidates(f *testing.F) {
	f.Add("0::/a/b\n", "/a")
	f.Add("1:cpu:/../x\n", "/")
	f.Fuzz(func(t *testing.T, membership, root string) {
		mounts := []*mountinfo.Info{
			{Root: root, Mountpoint: "/cg", FSType: "cgroup2"},
			{Root: root, Mountpoint: "/cg", FSType: "cgroup", VFSOptions: "cpu"},
		}
		for _, n := range candidates(cpuController, membership, mounts) {
			if !strings.HasPrefix(n.dir+"/", "/cg/") {
				t.Errorf("%s lies outside the mount", n.dir)
			}
		}
	})
}
