package e2e

import (
	"archive/tar"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/testneed"
)

// debianLayer holds these packages and all that they depend on, as the host has installed them.
func (w *world) debianLayer(packages ...string) []byte {
	query := func(args ...string) (string, error) {
		out, err := exec.Command(testneed.Program(w, "dpkg-query"), args...).Output()
		return string(out), err
	}
	entries := []layerEntry{
		layerFile("etc/passwd", "root:x:0:0::/root:/bin/sh\n", 0o644, 0), layerFile("etc/group", "root:x:0:\n", 0o644, 0), layerFile("tmp/", "", 0o1777, 0),
	}
	seen := map[string]bool{}
	for ; len(packages) > 0; packages = packages[1:] {
		if seen[packages[0]] {
			continue
		}
		seen[packages[0]] = true
		files, err := query("-L", packages[0])
		if err != nil {
			continue // a virtual package
		}
		needs, _ := query("-W", "-f", "${Pre-Depends},${Depends},", packages[0])
		for need := range strings.SplitSeq(needs, ",") {
			if words := strings.Fields(need); len(words) > 0 {
				packages = append(packages, strings.TrimSuffix(words[0], ":any"))
			}
		}
		for file := range strings.SplitSeq(files, "\n") {
			dir, err := filepath.EvalSymlinks(filepath.Dir(file))
			file = filepath.Join(dir, filepath.Base(file))
			info, statErr := os.Lstat(file)
			if err != nil || statErr != nil || seen[file] || !strings.HasPrefix(file, "/") || strings.HasPrefix(file, "/usr/share/") {
				continue
			}
			if seen[file] = true; info.Mode().IsRegular() && info.Mode()&0o004 != 0 {
				entries = append(entries, layerFile(file[1:], w.read(file), int64(info.Mode().Perm()), 0))
			} else if target, err := os.Readlink(file); err == nil && info.Mode()&fs.ModeSymlink != 0 {
				entries = append(entries, layerLink(tar.TypeSymlink, file[1:], target))
			}
		}
	}
	return w.tarOf(entries...)
}
