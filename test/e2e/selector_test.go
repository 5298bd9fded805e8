package e2e

import (
	"os"
	"slices"
	"strings"
	"testing"
)

// manyAtOnce starts sandboxes on node, and steers them by their labels from desk.
func manyAtOnce(node, desk *world) {
	node.needs("curl")
	n := node.internet()
	api := n.serve("api.example.test", nil)
	start := func(labels ...string) string {
		return node.detach(slices.Concat(labels, []string{n.policy(""), "--allow=api.example.test", "--", "sleep", "infinity"})...)
	}
	a, b, other := start("--label=team=red", "--label=size=big"), start("--label=team=red"), start("--label=team=blue")
	reach := func(id string, status int) {
		desk.Helper()
		desk.zariba("exec", id, "--", "sh", "-c", "curl -fsS https://api.example.test/"+id+" || exit 1").exits(status)
	}
	const red = "--selector=team=red"

	desk.zariba("isolate", red).exits(0).says(a+" is isolated", b+" is isolated").neverSays(other)
	reach(a, 1)
	reach(b, 1)
	reach(other, 0)
	api.got("GET /" + other)
	desk.zariba("release", red, "--selector=size=big").exits(0).says(a + " is released").neverSays(b)
	reach(a, 0)
	api.got("GET /" + a)

	desk.zariba("pause", red).exits(0).says(a+" is paused", b+" is paused")
	desk.eventually("both are listed as paused", func() bool { return strings.Count(desk.zariba("ls").stdout, "paused") == 2 })
	desk.zariba("resume", red).exits(0).says(a+" runs\n", b+" runs; it is still isolated")

	desk.zariba("capture", red, "-o", "packets").exits(0).says("wrote packets/" + a + ".pcapng")
	desk.isPrivateFile("packets/" + a + ".pcapng")
	desk.check(os.Symlink(desk.home, desk.path("planted")))
	desk.zariba("evidence", red, "-o", "planted/case").exits(125).says("planted is a symbolic link")
	desk.zariba("evidence", red, "-o", "-").exits(125).says("names a folder")
	if exists(desk.home+"/case") || strings.Contains(desk.zariba("ls").stdout, "paused") {
		desk.Fatal("a refused command has acted")
	}
	desk.zariba("evidence", red, "-o", "case/").exits(0)
	if files, err := os.ReadDir(desk.path("case")); len(files) != 2 {
		desk.Fatal(files, err)
	}
	for _, id := range []string{a, b} {
		desk.zariba("verify", "case/"+id+".tar").exits(0).says(".tar is intact", "sandbox "+id)
	}

	for _, command := range [][]string{{"stop"}, {"isolate"}, {"capture", "-o=none"}} {
		desk.zariba(append(command, "--selector=team=rde")...).exits(125).says("no sandbox has the label team=rde")
		desk.zariba(append(command, "--selector=")...).exits(125).says("KEY=VALUE")
		desk.zariba(append(command, red, other)...).exits(125).says("--selector")
	}
	desk.zariba("stop", red).exits(0).prints(b + "\n" + a + "\n")
	desk.zariba("stop", red).exits(0).prints("")
	desk.zariba("isolate", red).exits(125).says("no sandbox with the label team=red is running")
	reach(other, 0)
}

func TestASelectorStandsForMany(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	manyAtOnce(w, w)
}
