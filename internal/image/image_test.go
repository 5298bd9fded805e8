package image

import (
	"archive/tar"
	"bytes"
	"fmt"
	"maps"
	"net/url"
	"os"
	"path"
	"reflect"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/erofs"
)

var smallLimits = limits{bytes: 4 << 20, entries: 500}

// layerOf takes "dir/", "file", "file=content", "link->target" and "hard=>target".
func layerOf(t testing.TB, entries ...string) []byte {
	var b bytes.Buffer
	archive := tar.NewWriter(&b)
	for _, e := range entries {
		name, content, _ := strings.Cut(e, "=")
		h := &tar.Header{Name: name, Mode: 0o644, Size: int64(len(content))}
		for arrow, kind := range map[string]byte{"->": tar.TypeSymlink, "=>": tar.TypeLink} {
			if name, target, ok := strings.Cut(e, arrow); ok {
				h, content = &tar.Header{Typeflag: kind, Name: name, Linkname: target}, ""
			}
		}
		if err := archive.WriteHeader(h); err != nil {
			t.Fatal(err)
		}
		_, _ = archive.Write([]byte(content))
	}
	if err := archive.Close(); err != nil {
		t.Fatal(err)
	}
	return b.Bytes()
}

// imageOf builds a file system, and checks that gVisor's reader finds the whole tree in it.
func imageOf(t *testing.T, layers ...[]byte) (*Image, error) {
	fd, err := unix.MemfdCreate("image", unix.MFD_CLOEXEC)
	if err != nil {
		t.Fatal(err)
	}
	f := os.NewFile(uintptr(fd), "image")
	t.Cleanup(func() { f.Close() })
	tr := newTree(f, smallLimits)
	for _, layer := range layers {
		if err := tr.apply(bytes.NewReader(layer)); err != nil {
			return nil, err
		}
	}
	if err := tr.finish(""); err != nil {
		return nil, err
	}
	img := new(Image)
	if img.files, err = erofs.OpenImage(f); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(img.Close)
	compare(t, img.files, img.files.RootNid(), tr.root)
	return img, nil
}

func compare(t *testing.T, files *erofs.Image, number uint64, want *node) {
	got, err := files.Inode(number)
	if err == nil {
		_, err = got.Data()
	}
	target, _ := got.Readlink()
	if err != nil || got.Mode() != want.mode || got.UID() != want.uid || got.GID() != want.gid || got.Size() != uint64(want.size) || target != want.target {
		t.Fatalf("got %+v, %v for %+v", got, err, want)
	}
	if !got.IsDir() {
		return
	}
	listed, previous := map[string]bool{}, ""
	err = got.IterDirents(func(name string, _ uint8, number uint64) error {
		if name < previous { // gVisor's kernel searches this list
			return fmt.Errorf("%q follows %q", name, previous)
		}
		if previous = name; number != 0 {
			listed[name] = true
		}
		return nil
	})
	if err != nil || len(listed) != len(want.children) {
		t.Fatalf("listed %d of %d names: %v", len(listed), len(want.children), err)
	}
	for name, c := range want.children {
		if name == "." || name == ".." {
			continue
		}
		number, err := got.Lookup(name)
		if err != nil || !listed[name] || strings.Contains(name, "/") {
			t.Fatalf("looking up %q: %v", name, err)
		}
		compare(t, files, number, c.node)
	}
}

func contents(img *Image, dir string) (all []string) {
	for _, name := range img.List(dir) {
		if p := path.Join(dir, name); img.FirstLink(p) == "" {
			if content, err := img.ReadFile(p); err == nil {
				all = append(all, p+"="+string(content))
			}
			all = append(all, contents(img, p)...)
		}
	}
	return all
}

func TestLayers(t *testing.T) {
	for name, c := range map[string]struct{ lower, upper, want string }{
		"whiteout":                {"a=1 d/b=2 c=3", ".wh.a .wh.d no/.wh.such", "/c=3"},
		"whiteout of its own":     {"d/old=1", "a=2 d/new=3 .wh.a .wh.d", "/a=2 /d/new=3"},
		"opaque, late":            {"d/a=1 d/e/b=2 k=0", "d/e/c=3 d/.wh..wh..opq", "/d/e/c=3 /k=0"},
		"opaque, early":           {"d/a=1 d/e/b=2", "d/.wh..wh..opq d/e/c=3", "/d/e/c=3"},
		"whiteout of the parent":  {"d/a=1", "d/.wh... d/.wh..", "/d/a=1"},
		"folders merge":           {"d/a=1", "d/ d/b=2", "/d/a=1 /d/b=2"},
		"types change":            {"d/a=1 f=2", "d=3 f/ f/g=4", "/d=3 /f/g=4"},
		"hard link outlives":      {"a=1 b=>a", "a=2 c=>/b", "/a=2 /b=1 /c=1"},
		"through a link":          {"usr/lib/ lib->usr/lib", "lib/a=1", "/usr/lib/a=1"},
		"links stay in the root":  {"up->../../.. abs->/etc", "up/a=1 abs/b=2 /c=3", "/a=1 /c=3 /etc/b=2"},
		"a link is replaced":      {"a=1 l->a", "l=2", "/a=1 /l=2"},
		"the sandbox's own paths": {".zariba/init=1 proc/x=2 dev->/etc tmp->/proc", "", ""},
	} {
		t.Run(name, func(t *testing.T) {
			img, err := imageOf(t, layerOf(t, strings.Fields(c.lower)...), layerOf(t, strings.Fields(c.upper)...))
			if err != nil {
				t.Fatal(err)
			}
			if got := strings.Join(contents(img, "/"), " "); got != c.want {
				t.Fatalf("got %q, want %q", got, c.want)
			}
		})
	}
}

func TestRefusedLayers(t *testing.T) {
	for _, c := range []struct {
		want    string
		entries []string
	}{
		{"outside the image's root", []string{"a/../../b"}},
		{"outside the image's root", []string{"/../b"}},
		{"outside the image's root", []string{"a=>../b"}},
		{"no such file", []string{"d/", "a=>d"}},
		{"too many levels", []string{"a->b", "b->a", "a/c"}},
		{"not a folder", []string{"a", "a/b"}},
		{"must be a folder", []string{".->/etc"}},
		{"too long", []string{strings.Repeat("n", 256)}},
		{"more than 500 entries", slices.Repeat([]string{"a"}, 501)},
		{"more than 500 entries", []string{strings.Repeat("d/", 501)}},
		{"more than 4.0 MiB", []string{"a=" + strings.Repeat("x", 4<<20)}},
	} {
		if _, err := imageOf(t, layerOf(t, c.entries...)); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%.40q: got %v, want %q", c.entries[0], err, c.want)
		}
	}
	if _, err := imageOf(t, make([]byte, 3<<20), make([]byte, 3<<20)); err == nil || !strings.Contains(err.Error(), "more than 4.0 MiB") {
		t.Errorf("padding after the archives' ends: %v", err)
	}
}

func TestLongNamesCanBeListed(t *testing.T) {
	for length := 3; length <= maxName; length++ {
		names := map[string]bool{}
		for i := range 2 * os.Getpagesize() / (length + erofs.DirentSize) {
			names[fmt.Sprintf("d/%0*d", length, i%400)] = true
		}
		if _, err := imageOf(t, layerOf(t, slices.Collect(maps.Keys(names))...)); err != nil && (length <= 235 || !strings.Contains(err.Error(), "cannot list")) {
			t.Fatal(length, err)
		}
	}
}

func TestAccounts(t *testing.T) {
	img, err := imageOf(t, layerOf(t, "etc/passwd=root:x:0:0::/root:/bin/sh\nbroken\napp:x:7:8::/app:/bin/sh\r\n", "etc/group=staff:x:50:app\n"))
	if err != nil {
		t.Fatal(err)
	}
	for spec, want := range map[string]Account{
		"": {Home: "/root"}, "app": {7, 8, []uint32{50}, "/app"}, "7": {7, 8, []uint32{50}, "/app"},
		"app:staff": {7, 50, nil, "/app"}, "9": {9, 0, nil, "/"}, "9:10": {9, 10, nil, "/"},
	} {
		if got, err := img.Account(spec); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%q: got %+v, %v", spec, got, err)
		}
	}
	for _, spec := range []string{"who", "app:which", "-1", "4294967295"} {
		if got, err := img.Account(spec); err == nil {
			t.Errorf("%q: got %+v", spec, got)
		}
	}
}

func TestPlainHTTPIsOnlyForLoopback(t *testing.T) {
	for _, c := range []struct {
		registry, scheme, host string
		want                   bool
	}{
		{"localhost:5000", "http", "localhost:5000", true}, {"[::1]:5000", "http", "127.0.0.2", true},
		{"10.0.0.1:5000", "http", "10.0.0.1:5000", false}, {"10.0.0.1:5000", "https", "10.0.0.1:5000", true},
		{"localhost:5000", "http", "registry.example", false}, {"registry.example", "http", "localhost", false},
	} {
		if got := (tlsOnly{registry: &url.URL{Host: c.registry}}).allows(&url.URL{Scheme: c.scheme, Host: c.host}); got != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}

func TestALayerMustMatchTheConfiguration(t *testing.T) {
	layer := layerOf(t, "a=1")
	for diffID, good := range map[string]bool{digestOf(layer): true, digestOf(nil): false} {
		dir := t.TempDir()
		out, err := os.Create(dir + "/out")
		if err != nil || os.WriteFile(dir+"/layer", layer, 0o600) != nil {
			t.Fatal(err)
		}
		l, err := openLocal(dir, dir)
		if err != nil {
			t.Fatal(err)
		}
		err = (&found{source: l}).applyLayer(newTree(out, smallLimits), descriptor{file: "layer", Size: int64(len(layer))}, diffID, newProgress(nil))
		if good != (err == nil) || !good && !strings.Contains(err.Error(), "corrupt") {
			t.Errorf("with %s: %v", diffID, err)
		}
		l.close()
		out.Close()
	}
}

// Whatever is accepted, gVisor reads back. The text form gets past tar's checksums.
func FuzzLayers(f *testing.F) {
	f.Add(layerOf(f, "d/a=1", "l->d", "h=>d/a"), "l/b=2 d/.wh..wh..opq .wh.h u->../.. u/x/ y=>l/b")
	f.Add(layerOf(f, "etc/passwd=a:x:1:1::/:/", "tmp/"), "../a")
	f.Fuzz(func(t *testing.T, lower []byte, text string) {
		entries := slices.DeleteFunc(strings.Fields(text), func(e string) bool {
			return strings.Contains(e, "\x00") || strings.Contains(e, "/=") || strings.Contains(e, "/->")
		})
		if img, err := imageOf(t, lower, layerOf(t, entries...)); err == nil {
			if _, _ = img.Account("a"); slices.Contains(img.List("/"), ".zariba") || img.FirstLink("/tmp") != "" {
				t.Fatal("the image has taken a path of the sandbox's own")
			}
		}
	})
}
