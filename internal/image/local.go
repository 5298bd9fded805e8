package image

import (
	"archive/tar"
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// maxMembers bounds the entries of an archive, apart from those within its layers.
const maxMembers = 100_000

// parseLocal recognises a path, and the name that picks one of several images there. It
// goes by the text alone: a folder that an agent has made must not stand in for a registry's image.
func parseLocal(text string) (file, pick string, ok bool) {
	for _, prefix := range []string{"oci:", "oci-archive:", "docker-archive:"} {
		if rest, ok := strings.CutPrefix(text, prefix); ok {
			file, pick, _ = strings.Cut(rest, ":")
			return file, pick, true
		}
	}
	isArchive := slices.ContainsFunc([]string{".tar", ".tar.gz", ".tgz", ".tar.zst"}, func(end string) bool { return strings.HasSuffix(text, end) })
	return text, "", isArchive && !strings.Contains(text, ":") || strings.HasPrefix(text, "/") || strings.HasPrefix(text, ".")
}

// Anchor returns a reference in which a relative path starts from dir.
func Anchor(text, dir string) string {
	file, _, ok := parseLocal(text)
	if !ok || file == "" || filepath.IsAbs(file) {
		return text
	}
	at := 0
	if file != text {
		at = strings.Index(text, ":") + 1
	}
	return text[:at] + filepath.Join(dir, file) + text[at+len(file):]
}

func localName(file, pick string) (string, error) {
	if file == "" {
		return "", errors.New("the image's path is empty")
	}
	file, err := filepath.Abs(file)
	if pick != "" {
		file += ":" + pick
	}
	return file, err
}

// local is an OCI layout, in a folder or an archive, or a Docker archive.
type local struct {
	folder  *os.Root
	archive *os.File
	members map[string]member
}

type member struct {
	offset, size int64
	link         string
}

// openLocal uses the folder scratch if an archive is compressed.
func openLocal(file, scratch string) (l *local, err error) {
	l = new(local)
	info, err := os.Stat(file)
	switch {
	case err != nil:
	case info.IsDir():
		l.folder, err = os.OpenRoot(file)
	case !info.Mode().IsRegular():
		err = errors.New("it is neither a folder nor a regular file")
	default:
		if l.archive, err = os.Open(file); err == nil {
			err = l.inflate(scratch)
		}
		if err == nil {
			err = l.index()
		}
	}
	if err != nil {
		l.close()
		return nil, err
	}
	return l, nil
}

func (l *local) close() {
	if l.archive.Close(); l.folder != nil {
		l.folder.Close()
	}
}

// inflate replaces a compressed archive with a nameless plain one, which can be read in any order.
func (l *local) inflate(scratch string) error {
	packed := l.archive
	r := bufio.NewReader(packed)
	if head, _ := r.Peek(len(zstdMagic)); !bytes.HasPrefix(head, gzipMagic) && !bytes.HasPrefix(head, zstdMagic) {
		return nil
	}
	defer packed.Close()
	unpacked, err := decompress(r)
	if err != nil {
		return err
	}
	defer unpacked.Close()
	if l.archive, err = os.OpenFile(scratch, os.O_RDWR|unix.O_TMPFILE, 0o600); err != nil {
		return err
	}
	n, err := io.Copy(l.archive, io.LimitReader(unpacked, standardLimits.bytes+1))
	if n > standardLimits.bytes {
		return fmt.Errorf("the archive is larger than %s", Size(standardLimits.bytes))
	}
	return err
}

func (l *local) index() error {
	l.members = map[string]member{}
	if _, err := l.archive.Seek(0, io.SeekStart); err != nil {
		return err
	}
	archive := tar.NewReader(l.archive)
	for range maxMembers {
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("it is no tar archive, or a damaged one: %w", err)
		}
		m := member{size: h.Size}
		if m.offset, err = l.archive.Seek(0, io.SeekCurrent); err != nil {
			return err
		}
		switch h.Typeflag { // docker save links a layer that occurs twice
		case tar.TypeSymlink:
			m.link = path.Join(path.Dir(h.Name), h.Linkname)
		case tar.TypeLink:
			m.link = path.Clean(h.Linkname)
		}
		if max(len(h.Name), len(m.link)) <= maxPath {
			l.members[strings.Clone(path.Clean(h.Name))] = m
		}
	}
	return fmt.Errorf("the archive has more than %d entries", maxMembers)
}

func (l *local) file(name string) (io.ReadCloser, int64, error) {
	if l.folder != nil {
		f, err := l.folder.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK, 0)
		if err != nil {
			return nil, 0, err
		}
		info, err := f.Stat()
		if err != nil || !info.Mode().IsRegular() {
			f.Close()
			return nil, 0, cmp.Or(err, fmt.Errorf("%s is not a regular file", name))
		}
		return f, info.Size(), nil
	}
	m, ok := l.members[path.Clean(name)]
	if m.link != "" {
		m, ok = l.members[m.link]
	}
	if !ok {
		return nil, 0, fmt.Errorf("%.200s: %w", name, fs.ErrNotExist)
	}
	return io.NopCloser(io.NewSectionReader(l.archive, m.offset, m.size)), m.size, nil
}

func (l *local) open(d descriptor, _ bool) (io.ReadCloser, error) {
	r, _, err := l.file(cmp.Or(d.file, "blobs/"+strings.Replace(d.Digest, ":", "/", 1)))
	return r, err
}

func (l *local) read(name string) ([]byte, error) {
	return readAll(l.open(descriptor{file: name}, false))
}

func (l *local) find(pick string) (*found, error) {
	if list, err := l.read("manifest.json"); err == nil {
		return l.findInDockerArchive(list, pick)
	}
	document, err := l.read("index.json")
	if errors.Is(err, fs.ErrNotExist) {
		return nil, errors.New("it is neither an OCI layout nor a Docker archive: there is no index.json and no manifest.json")
	} else if err != nil {
		return nil, err
	}
	var index manifest
	if err := json.Unmarshal(document, &index); err != nil {
		return nil, fmt.Errorf("reading index.json: %w", err)
	}
	var names []string
	matches := slices.DeleteFunc(index.Manifests, func(d descriptor) bool {
		name := d.Annotations["org.opencontainers.image.ref.name"]
		names = append(names, name)
		return pick != "" && name != pick
	})
	if slices.Sort(names); len(matches) == 0 || pick == "" && len(slices.Compact(slices.Clone(names))) > 1 {
		return nil, pickError("oci", pick, names)
	}
	d, err := choosePlatform(matches)
	if err == nil {
		document, err = readVerified(l, d, true)
	}
	if err != nil {
		return nil, err
	}
	return descend(l, document)
}

func pickError(prefix, pick string, names []string) error {
	if pick != "" {
		return fmt.Errorf("it has no image called %q, only [%.300s]", pick, strings.Join(names, " "))
	}
	return fmt.Errorf("name one of its images, as %s:PATH:NAME; it has [%.300s]", prefix, strings.Join(names, " "))
}

func (l *local) findInDockerArchive(list []byte, pick string) (*found, error) {
	type saved struct {
		Config           string
		RepoTags, Layers []string
	}
	var images []saved
	if err := json.Unmarshal(list, &images); err != nil {
		return nil, fmt.Errorf("reading manifest.json: %w", err)
	}
	var names []string
	images = slices.DeleteFunc(images, func(s saved) bool {
		names = append(names, s.RepoTags...)
		return pick != "" && !slices.Contains(s.RepoTags, pick) && !slices.Contains(s.RepoTags, pick+":latest")
	})
	if len(images) != 1 {
		return nil, pickError("docker-archive", pick, names)
	}
	config, err := l.read(images[0].Config)
	if err != nil {
		return nil, err
	}
	named := "sha256:" + strings.TrimPrefix(strings.TrimSuffix(path.Base(images[0].Config), ".json"), "sha256:")
	if isDigest(named) && named != digestOf(config) {
		return nil, fmt.Errorf("%s is corrupt: its digest is %s", named, digestOf(config))
	}
	var layers []descriptor
	for _, name := range images[0].Layers[:min(len(images[0].Layers), maxLayers+1)] {
		r, size, err := l.file(name)
		if err != nil {
			return nil, err
		}
		r.Close()
		layers = append(layers, descriptor{file: name, Size: size})
	}
	return newFound(l, digestOf(config), config, layers)
}
