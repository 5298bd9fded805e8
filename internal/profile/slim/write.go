package slim

import (
	"archive/tar"
	"bufio"
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/klauspost/compress/gzip"
	"golang.org/x/sys/unix"

	"github.com/zariba-sandbox/zariba/internal/image"
	"github.com/zariba-sandbox/zariba/internal/profile/used"
)

const (
	tarBlock  = 512
	mediaType = "application/vnd.oci.image."
)

type object = map[string]any

// Written sums up an image.
type Written struct {
	Files int
	Bytes int64 // unpacked
}

// Write writes an OCI layout as an archive, with the manifest that docker load reads. Out must be empty.
func (m *Image) Write(out *os.File, tag string) (w Written, err error) {
	// The layer goes first, and its header, which names it by its digest, is filled in afterwards.
	buffer, packed, plain := bufio.NewWriterSize(io.NewOffsetWriter(out, tarBlock), 256<<10), sha256.New(), sha256.New()
	packer := gzip.NewWriter(io.MultiWriter(buffer, packed))
	if w, err = m.writeLayer(io.MultiWriter(packer, plain)); err != nil {
		return w, err
	}
	if err := errors.Join(packer.Close(), buffer.Flush()); err != nil {
		return w, err
	}
	end, err := out.Seek(0, io.SeekEnd)
	if err != nil {
		return w, err
	}
	layer := describe("layer.v1.tar+gzip", packed.Sum(nil), end-tarBlock)
	if err := tar.NewWriter(io.NewOffsetWriter(out, 0)).WriteHeader(fileHeader(blobPath(layer), end-tarBlock)); err != nil {
		return w, err
	}

	archive := tar.NewWriter(io.NewOffsetWriter(out, end+-end&(tarBlock-1)))
	var errs []error
	add := func(name, kind string, value any) object {
		content, err := json.Marshal(value)
		sum := sha256.Sum256(content)
		descriptor := describe(kind, sum[:], int64(len(content)))
		errs = append(errs, err, archive.WriteHeader(fileHeader(cmp.Or(name, blobPath(descriptor)), int64(len(content)))))
		_, err = archive.Write(content)
		errs = append(errs, err)
		return descriptor
	}
	config := add("", "config.v1+json", object{
		"os": "linux", "architecture": runtime.GOARCH, "created": m.run.Began.UTC().Truncate(time.Second), "config": m.config(),
		"rootfs": object{"type": "layers", "diff_ids": []string{fmt.Sprintf("sha256:%x", plain.Sum(nil))}},
	})
	manifest := add("", "manifest.v1+json", object{"schemaVersion": 2, "mediaType": mediaType + "manifest.v1+json", "config": config, "layers": []object{layer}})
	manifest["platform"] = object{"os": "linux", "architecture": runtime.GOARCH}
	manifest["annotations"] = object{"io.containerd.image.name": tag, "org.opencontainers.image.ref.name": tag[strings.LastIndexByte(tag, ':')+1:]}
	add("index.json", "", object{"schemaVersion": 2, "mediaType": mediaType + "index.v1+json", "manifests": []object{manifest}})
	add("oci-layout", "", object{"imageLayoutVersion": "1.0.0"})
	add("manifest.json", "", []object{{"Config": blobPath(config), "RepoTags": []string{tag}, "Layers": []string{blobPath(layer)}}})
	return w, cmp.Or(append(errs, archive.Close())...)
}

func describe(kind string, sum []byte, size int64) object {
	return object{"mediaType": mediaType + kind, "digest": fmt.Sprintf("sha256:%x", sum), "size": size}
}

func blobPath(descriptor object) string {
	return "blobs/" + strings.Replace(descriptor["digest"].(string), ":", "/", 1)
}

// fileHeader takes one block, whatever the size.
func fileHeader(name string, size int64) *tar.Header {
	return &tar.Header{Name: name, Size: size, Mode: 0o644, Format: tar.FormatGNU}
}

func (m *Image) config() image.Config {
	t, command := m.run.Files, m.run.Start.Command
	c := t.Config
	if t.Image == "" {
		c.User, c.Env = fmt.Sprintf("%d:%d", t.UID, t.GID), t.Env
	}
	c.Cmd, c.WorkingDir, c.Labels = command[min(len(command), len(c.Entrypoint)):], t.Dir, map[string]string{"dev.zariba.sandbox": m.run.ID}
	if !slices.Equal(c.Command(c.Cmd), command) {
		c.Entrypoint, c.Cmd = nil, command
	}
	if t.Dir == m.run.Start.Workspace && !m.shares {
		c.Labels[image.InWorkspaceLabel] = t.Dir
	}
	return c
}

func (m *Image) writeLayer(out io.Writer) (w Written, _ error) {
	archive := tar.NewWriter(out)
	for _, p := range used.Sorted(m.entries) {
		e := m.entries[p]
		// Python compares a source's date, to the second, with that in its compiled form.
		h := &tar.Header{Name: p[1:], Mode: int64(e.Mode & 0o1777), Uid: int(e.UID), Gid: int(e.GID), ModTime: time.Unix(max(0, e.Modified.Unix()), 0)}
		var content io.Reader = bytes.NewReader(e.data)
		file := new(used.File)
		switch {
		case e.Is(unix.S_IFDIR):
			h.Typeflag, h.Name = tar.TypeDir, h.Name+"/"
		case e.Is(unix.S_IFLNK):
			h.Typeflag, h.Linkname = tar.TypeSymlink, e.Link
		case e.data != nil:
			h.Size = e.Size
		case e.hollow():
			h.Mode = 0
		default:
			if f, err := m.run.Files.Open(p); err == nil {
				file, content, h.Size = f, f, f.Size()
				w.Files++
			} else if h.Mode = 0; e.need == opened || !errors.Is(err, os.ErrPermission) {
				return w, fmt.Errorf("%s: %w", p, err)
			}
		}
		err := archive.WriteHeader(h)
		if err == nil {
			_, err = io.CopyN(archive, content, h.Size)
		}
		if file.Close(); err != nil {
			return w, fmt.Errorf("%s: %w", p, err)
		}
		w.Bytes += h.Size
	}
	return w, archive.Close()
}
