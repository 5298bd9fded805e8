package tree

import (
	"archive/tar"
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// stream makes a tar from lines of a type (d, f, s or h), a name and a link's target.
func stream(lines string) []byte {
	var b bytes.Buffer
	out := tar.NewWriter(&b)
	for line := range strings.SplitSeq(lines, ";") {
		words := append(strings.Fields(line), "", "", "")
		kind := map[string]byte{"d": tar.TypeDir, "f": tar.TypeReg, "s": tar.TypeSymlink, "h": tar.TypeLink}[words[0]]
		if kind == 0 {
			kind = tar.TypeFifo
		}
		_ = out.WriteHeader(&tar.Header{Typeflag: kind, Name: words[1], Linkname: words[2], Mode: 0o6777}) // one that cannot be written is left out
	}
	return b.Bytes()
}

// unpackBeside unpacks next to a victim, and fails if anything but the copy has changed.
func unpackBeside(t *testing.T, lines string) error {
	dir := t.TempDir()
	if err := errors.Join(os.Mkdir(dir+"/victim", 0o750), os.WriteFile(dir+"/victim/key", []byte("key"), 0o600)); err != nil {
		t.Fatal(err)
	}
	before, _ := os.Stat(dir + "/victim/key")
	unpacked := Unpack(bytes.NewReader(stream(strings.ReplaceAll(lines, "$V", dir+"/victim"))), dir, "copy", nil)
	err := filepath.Walk(dir, func(p string, info fs.FileInfo, err error) error {
		switch name := strings.TrimPrefix(p, dir); {
		case err != nil:
		case name == "" || name == "/victim" && info.Mode().Perm() == 0o750:
		case name == "/victim/key" && info.Size() == 3 && info.Mode() == 0o600 && info.ModTime().Equal(before.ModTime()):
		case !strings.HasPrefix(name+"/", "/copy/") || os.SameFile(info, before) || info.Mode()&(fs.ModeSetuid|fs.ModeSetgid|fs.ModeNamedPipe) != 0:
			t.Errorf("%q has left %s as %v", lines, name, info.Mode())
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return unpacked
}

var hostile = []string{
	"f ../victim/key", "d .; f ../victim/key", "d .; f $V/key", "d .; d ..; f ../x", "d .; d a; f a/../../x", "d .; s a $V; f a/key",
	"d .; s a ../victim; d a; f a/key", "d .; h a ../victim/key", "d .; s a $V; h b a/key", "s . $V; f key", "d .; p fifo", "h . victim/key", "d .; d .",
}

func TestAHostileStreamIsRefused(t *testing.T) {
	for _, lines := range hostile {
		if unpackBeside(t, lines) == nil {
			t.Errorf("%q gives no error", lines)
		}
	}
	for _, lines := range []string{"f .", "d .; d a; f a/b; h c a/b; s d $V/key; f d", "d .; s a $V/key; h b a; f b"} {
		if err := unpackBeside(t, lines); err != nil {
			t.Errorf("%q: %v", lines, err)
		}
	}
}

func FuzzUnpackStaysInside(f *testing.F) {
	for _, lines := range hostile {
		f.Add(lines)
	}
	f.Fuzz(func(t *testing.T, lines string) {
		// Should a fault lead out of the copy, it must not lead out of the test's folder.
		if strings.Count(lines, "..") > 1 || strings.Contains(lines, " /") || strings.Count(lines, "$V") > 0 && strings.Contains(lines, "$V/..") {
			return
		}
		_ = unpackBeside(t, lines) // which checks
	})
}
