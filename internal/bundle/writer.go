package bundle

import (
	"archive/tar"
	"bufio"
	"bytes"
	"crypto/ed25519"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"hash"
	"io"
	"io/fs"
	"slices"
	"time"
)

// File is what a bundle is written to. A member's header is filled in after its data.
type File interface {
	io.WriterAt
	Truncate(size int64) error
}

// Writer writes a bundle. A member that fails leaves no trace, and others may follow it.
type Writer struct {
	// Manifest is the caller's to fill in, but for Version, Members and Framing.
	Manifest Manifest

	file    File
	end     int64
	framing hash.Hash
	names   map[string]bool
	buffer  *bufio.Writer
}

// NewWriter starts the bundle of a sandbox in an empty file.
func NewWriter(file File, sandbox string) *Writer {
	return &Writer{
		Manifest: Manifest{Version: version, Sandbox: sandbox, Taken: time.Now().UTC(), Missing: []Missing{}},
		file:     file, framing: sha256.New(), names: map[string]bool{}, buffer: bufio.NewWriterSize(nil, 256<<10),
	}
}

// Add adds what fill writes, unless there is a member of that name already.
func (w *Writer) Add(name string, fill func(io.Writer) error) error {
	if w.names[name] {
		return nil
	}
	_, err := w.add(func(string) (string, error) { return name, nil }, fill)
	return err
}

// AddFrom is Add for a member of another bundle, whose data pass through the writer that via returns.
// It returns a *Damage if they are not what is signed there.
func (w *Writer) AddFrom(b *Bundle, m Member, via func(io.Writer) io.Writer) error {
	if w.names[m.Name] {
		return nil
	}
	_, err := w.add(func(sum string) (string, error) { return m.Name, m.check(sum) }, func(to io.Writer) error {
		_, err := io.Copy(via(to), io.NewSectionReader(b.file, m.Offset, m.Size))
		return err
	})
	return err
}

// AddByHash adds what fill writes to a folder, under its SHA-256, which it returns. Equal contents are stored once.
func (w *Writer) AddByHash(folder string, fill func(io.Writer) error) (string, error) {
	return w.add(func(sum string) (string, error) { return folder + "/" + sum, nil }, fill)
}

func (w *Writer) add(name func(sum string) (string, error), fill func(io.Writer) error) (string, error) {
	if len(w.Manifest.Members) == MaxMembers {
		return "", fmt.Errorf("a bundle holds at most %d files", MaxMembers)
	}
	m := Member{Offset: w.end + block}
	data, sum := io.NewOffsetWriter(w.file, m.Offset), sha256.New()
	w.buffer.Reset(io.MultiWriter(data, sum))
	err := fill(w.buffer)
	if err == nil {
		err = w.buffer.Flush()
	}
	m.Size, _ = data.Seek(0, io.SeekCurrent) // that cannot fail
	m.SHA256 = hex.EncodeToString(sum.Sum(nil))
	if err == nil {
		m.Name, err = name(m.SHA256)
	}
	if err == nil && !w.names[m.Name] {
		if err = w.frame(m); err == nil {
			return m.SHA256, nil
		}
	}
	return m.SHA256, errors.Join(err, w.file.Truncate(w.end))
}

// frame writes the header and the padding around a member's data.
func (w *Writer) frame(m Member) error {
	header, err := w.header(m.Name, m.Size)
	if err != nil {
		return err
	}
	padding := make([]byte, padded(m.Size)-m.Size)
	if _, err := w.file.WriteAt(header, w.end); err != nil {
		return err
	}
	if _, err := w.file.WriteAt(padding, m.Offset+m.Size); err != nil {
		return err
	}
	w.framing.Write(header)
	w.framing.Write(padding)
	w.end, w.names[m.Name], w.Manifest.Members = m.Offset+padded(m.Size), true, append(w.Manifest.Members, m)
	return nil
}

func (w *Writer) header(name string, size int64) ([]byte, error) {
	name = w.Manifest.Sandbox + "/" + name
	var b bytes.Buffer
	// GNU's format has room for any size in one block.
	err := tar.NewWriter(&b).WriteHeader(&tar.Header{Name: name, Size: size, Mode: 0o400, ModTime: w.Manifest.Taken.Truncate(time.Second), Format: tar.FormatGNU})
	if err == nil && (b.Len() != block || !fs.ValidPath(name)) {
		err = fmt.Errorf("%q cannot be a name in a bundle", name)
	}
	return b.Bytes(), err
}

// Sign ends the bundle, and returns its digest.
func (w *Writer) Sign(key ed25519.PrivateKey) (string, error) {
	w.Manifest.Framing = hex.EncodeToString(w.framing.Sum(nil))
	text, err := json.MarshalIndent(&w.Manifest, "", " ")
	if text = append(text, '\n'); err != nil {
		return "", err
	}
	s := &seal{key: key.Public().(ed25519.PublicKey), offset: w.end, size: int64(len(text)), signature: make([]byte, ed25519.SignatureSize)}
	if s.size > maxManifestBytes {
		return "", errors.New("the bundle's manifest is too long")
	}
	first, err1 := w.header(manifestName, s.size)
	second, err2 := w.header(sealName, int64(len(s.text())))
	if err := errors.Join(err1, err2); err != nil {
		return "", err
	}
	signed := slices.Concat(first, text, make([]byte, padded(s.size)-s.size), second)
	message := s.message(signed)
	s.signature = ed25519.Sign(key, message)
	_, err = w.file.WriteAt(append(signed, s.tail()...), w.end)
	return digestOf(message), err
}

func digestOf(message []byte) string { return fmt.Sprintf("sha256:%x", message[len(domain):]) }
