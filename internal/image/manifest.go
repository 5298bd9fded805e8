package image

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"hash"
	"io"
	"path"
	"runtime"
	"slices"
	"strings"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
)

const (
	maxDocument = 8 << 20 // a manifest, an index or a configuration
	maxLayers   = 512
	maxNesting  = 4 // indexes within indexes
	maxWindow   = 256 << 20
)

// descriptor points to a blob.
type descriptor struct {
	Digest      string
	Size        int64
	Annotations map[string]string
	Platform    *platform
	// file is where a Docker archive has a layer, of which it gives no digest.
	file string
}

type platform struct{ OS, Architecture, Variant string }

func (p platform) String() string { return path.Join(p.OS, p.Architecture, p.Variant) }
func (p platform) isOurs() bool   { return p.OS == "linux" && p.Architecture == runtime.GOARCH }

// manifest is a manifest or an index, in OCI's form or Docker's.
type manifest struct {
	Manifests []descriptor
	Config    descriptor
	Layers    []descriptor
}

type configFile struct {
	OS, Architecture string
	Config           Config
	RootFS           struct {
		DiffIDs []string `json:"diff_ids"`
	}
}

// source is where an image's blobs are. It need not verify them.
type source interface {
	open(d descriptor, isManifest bool) (io.ReadCloser, error)
}

// found is an image whose layers are yet to be read.
type found struct {
	source
	digest string
	// id is the configuration's digest, which covers the content of every layer.
	id     string
	config configFile
	layers []descriptor
}

func digestOf(content []byte) string { return fmt.Sprintf("sha256:%x", sha256.Sum256(content)) }

func isDigest(s string) bool {
	hex, ok := strings.CutPrefix(s, "sha256:")
	return ok && len(hex) == 2*sha256.Size && strings.Trim(hex, "0123456789abcdef") == ""
}

func checkDigest(got hash.Hash, want string) error {
	if sum := fmt.Sprintf("sha256:%x", got.Sum(nil)); sum != want {
		return fmt.Errorf("it is corrupt: its digest is %s, not %.80s", sum, want)
	}
	return nil
}

func openBlob(s source, d descriptor, isManifest bool) (io.ReadCloser, error) {
	if d.file == "" && !isDigest(d.Digest) {
		return nil, fmt.Errorf("%.80q is no SHA-256 digest", d.Digest)
	}
	return s.open(d, isManifest)
}

// readAll reads and closes a document.
func readAll(r io.ReadCloser, err error) ([]byte, error) {
	if err != nil {
		return nil, err
	}
	defer r.Close()
	content, err := io.ReadAll(io.LimitReader(r, maxDocument+1))
	if len(content) > maxDocument {
		return nil, fmt.Errorf("a manifest or configuration is larger than %s", Size(maxDocument))
	}
	return content, err
}

func readVerified(s source, d descriptor, isManifest bool) ([]byte, error) {
	content, err := readAll(openBlob(s, d, isManifest))
	if err == nil && digestOf(content) != d.Digest {
		err = fmt.Errorf("%s is corrupt: its digest is %s", d.Digest, digestOf(content))
	}
	return content, err
}

// descend goes from a manifest or an index to the image for this machine.
func descend(s source, document []byte) (*found, error) {
	digest := digestOf(document)
	for range maxNesting {
		var m manifest
		if err := json.Unmarshal(document, &m); err != nil {
			return nil, fmt.Errorf("reading the manifest: %w", err)
		}
		if len(m.Manifests) == 0 {
			if m.Config.Digest == "" {
				return nil, errors.New("the manifest is neither OCI's nor Docker's schema 2")
			}
			config, err := readVerified(s, m.Config, false)
			if err != nil {
				return nil, err
			}
			return newFound(s, digest, config, m.Layers)
		}
		d, err := choosePlatform(m.Manifests)
		if err == nil {
			document, err = readVerified(s, d, true)
		}
		if err != nil {
			return nil, err
		}
	}
	return nil, fmt.Errorf("indexes are nested more than %d deep", maxNesting-1)
}

// choosePlatform prefers the variant that every processor of the architecture runs.
func choosePlatform(all []descriptor) (descriptor, error) {
	for _, fits := range []func(*platform) bool{
		func(p *platform) bool {
			return p != nil && p.isOurs() && slices.Contains([]string{"", "v1", "v8"}, p.Variant)
		},
		func(p *platform) bool { return p == nil || p.isOurs() },
	} {
		if i := slices.IndexFunc(all, func(d descriptor) bool { return fits(d.Platform) }); i >= 0 {
			return all[i], nil
		}
	}
	var others []string
	for _, d := range all {
		others = append(others, d.Platform.String())
	}
	return descriptor{}, fmt.Errorf("it has nothing for linux/%s, only %.300s", runtime.GOARCH, strings.Join(others, ", "))
}

func newFound(s source, digest string, config []byte, layers []descriptor) (*found, error) {
	f := &found{source: s, digest: digest, id: digestOf(config), layers: layers}
	if err := json.Unmarshal(config, &f.config); err != nil {
		return nil, fmt.Errorf("reading the configuration: %w", err)
	}
	switch p := (platform{OS: f.config.OS, Architecture: f.config.Architecture}); {
	case !p.isOurs():
		return nil, fmt.Errorf("it is for %.80q, not linux/%s", p, runtime.GOARCH)
	case len(layers) > maxLayers:
		return nil, fmt.Errorf("it has more than %d layers", maxLayers)
	case len(layers) != len(f.config.RootFS.DiffIDs):
		return nil, fmt.Errorf("its manifest has %d layers, and its configuration %d", len(layers), len(f.config.RootFS.DiffIDs))
	}
	room := standardLimits.bytes
	for _, d := range layers {
		if room -= d.Size; d.Size < 0 || room < 0 {
			return nil, fmt.Errorf("its layers are larger than %s", Size(standardLimits.bytes))
		}
	}
	return f, nil
}

// build writes the image's file system.
func (f *found) build(out io.WriterAt, p *progress) error {
	t := newTree(out, standardLimits)
	for i, d := range f.layers {
		p.begin(fmt.Sprintf("layer %d of %d", i+1, len(f.layers)), d.Size)
		err := f.applyLayer(t, d, f.config.RootFS.DiffIDs[i], p)
		if p.end(); err != nil {
			return fmt.Errorf("layer %d: %w", i+1, err)
		}
	}
	return t.finish(f.config.Config.WorkingDir)
}

func (f *found) applyLayer(t *tree, d descriptor, diffID string, p *progress) error {
	blob, err := openBlob(f.source, d, false)
	if err != nil {
		return err
	}
	defer blob.Close()
	packed, unpacked := sha256.New(), sha256.New()
	raw := bufio.NewReaderSize(io.TeeReader(io.LimitReader(blob, d.Size), io.MultiWriter(packed, p)), 256<<10)
	layer, applyErr := decompress(raw)
	if applyErr == nil {
		applyErr = t.apply(io.TeeReader(layer, unpacked))
		layer.Close()
	}
	// Damage shows first as nonsense in the stream, but the digest is the better explanation.
	if _, err := io.Copy(io.Discard, raw); err != nil {
		return err
	}
	if d.file == "" {
		if err := checkDigest(packed, d.Digest); err != nil {
			return err
		}
	}
	if applyErr != nil {
		return applyErr
	}
	return checkDigest(unpacked, diffID)
}

var gzipMagic, zstdMagic = []byte{0x1f, 0x8b, 8}, []byte{0x28, 0xb5, 0x2f, 0xfd}

// decompress goes by the content, since media types are often wrong and archives have none.
func decompress(r *bufio.Reader) (io.ReadCloser, error) {
	switch head, _ := r.Peek(len(zstdMagic)); { // an error comes again with the first read
	case bytes.HasPrefix(head, gzipMagic):
		return gzip.NewReader(r)
	case bytes.HasPrefix(head, zstdMagic):
		d, err := zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxWindow))
		if err != nil {
			return nil, err
		}
		return d.IOReadCloser(), nil
	}
	return io.NopCloser(r), nil
}
