package evidence

import (
	"bytes"
	"crypto/ed25519"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"sync"

	"github.com/klauspost/compress/zstd"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// ErrUnfinished means that all events so far have been read and that the log is still
// open: its warden is running, or has died and the log is not sealed yet.
var ErrUnfinished = errors.New("the log is not finished")

// Reader reads a log, which it treats as hostile: it unpacks no block before the
// block's signature and place in the chain have been checked.
type Reader struct {
	id   string
	key  ed25519.PublicKey
	data io.ReaderAt
	file *os.File  // nil for a copy
	head *position // how far the log had come before it was opened; nil if it was finished

	end    position // behind the last block that was checked
	ending Ending
	buf    []byte

	raw       []byte
	block     decoder
	start     position // of block
	seq       uint64
	stopAfter *int64 // see OneBlock
	err       error
}

// Open opens the log l, which key must have signed. It returns a *Damage if the log
// is missing, or is not that sandbox's, or names another key.
func Open(l Log, key ed25519.PublicKey) (*Reader, error) { return open(l, key, os.O_RDONLY) }

func open(l Log, key ed25519.PublicKey, flag int) (*Reader, error) {
	if len(key) != ed25519.PublicKeySize {
		return nil, errors.New("open the log: no key to check it with")
	}
	// The head is read first: if it is gone by now, the last block is there.
	head, err := l.readHead(key)
	if err != nil {
		return nil, fmt.Errorf("read the log's head: %w", err)
	}
	f, _, err := openRegular(l.Path(), flag)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, position{}.damage("the file is missing")
	} else if err != nil {
		return nil, fmt.Errorf("open the log: %w", err)
	}
	r := &Reader{id: l.ID, key: key, data: f, file: f, head: head}
	if err := r.readHeader(); err != nil {
		_ = f.Close()
		return nil, err
	}
	return r, nil
}

func (r *Reader) readHeader() error {
	b := make([]byte, headerBytes)
	if n, err := r.data.ReadAt(b, 0); errors.Is(err, io.EOF) {
		return r.end.damage("the file is cut short: it has only %d bytes", n)
	} else if err != nil {
		return err
	}
	version := binary.LittleEndian.Uint32(b[len(magic):])
	id := string(bytes.TrimRight(b[idOffset:keyOffset], "\x00"))
	key := ed25519.PublicKey(b[keyOffset:nonceOffset])
	switch {
	case string(b[:len(magic)]) != magic:
		return r.end.damage("the file is not a Zariba log")
	case version != formatVersion:
		return r.end.damage("it claims format version %d, and this release reads version %d", version, formatVersion)
	case id != r.id:
		return r.end.damage("it belongs to sandbox %q", id)
	case !key.Equal(r.key):
		return r.end.damage("it is signed by key %s, not by the trusted key %s", Fingerprint(key), Fingerprint(r.key))
	}
	return r.advance(startOf(b))
}

// advance moves behind a part that has been checked, unless the head contradicts it.
func (r *Reader) advance(to position) error {
	if r.head != nil && r.end.size < r.head.size && to.size >= r.head.size && to != *r.head {
		return r.end.damage("it is not what its warden wrote")
	}
	r.end = to
	return nil
}

// nextBlock checks the next block and returns its compressed events, which are valid
// until the next call. Its errors are those of Next.
func (r *Reader) nextBlock() (frame, []byte, error) {
	if r.ending != Unfinished {
		switch _, err := r.data.ReadAt(make([]byte, 1), r.end.size); {
		case err == nil && r.ending == WriteFailed && r.head != nil:
			return frame{}, nil, ErrUnfinished // the rest of a torn block, about to be dropped
		case err == nil:
			return frame{}, nil, r.end.damage("bytes were added after the end of the log")
		default:
			return frame{}, nil, err
		}
	}
	if err := r.read(frameBytes); err != nil {
		return frame{}, nil, err
	}
	f, ok := parseFrame(r.buf)
	if !ok {
		return f, nil, r.end.damage("no block starts here: bytes were changed, added or removed")
	}
	if f.first != r.end.events+1 {
		return f, nil, r.end.damage("the next block starts with event %d: blocks were removed, repeated or reordered", f.first)
	}
	signed := frameBytes + int(f.packed)
	if err := r.read(signed + ed25519.SignatureSize); err != nil {
		return f, nil, err
	}
	if again, _ := parseFrame(r.buf); again != f {
		return f, nil, r.short() // a torn block was replaced between the two reads
	}
	end := r.end.after(r.buf[:signed], f.count)
	if !ed25519.Verify(r.key, end.message(), r.buf[signed:]) {
		return f, nil, r.end.damage("the next block does not match its signature: the log was changed")
	}
	if err := r.advance(end); err != nil {
		return f, nil, err
	}
	r.ending = f.ending
	return f, r.buf[frameBytes:signed], nil
}

// read fills buf with the n bytes that follow end.
func (r *Reader) read(n int) error {
	r.buf = slices.Grow(r.buf[:0], n)[:n]
	_, err := r.data.ReadAt(r.buf, r.end.size)
	if errors.Is(err, io.EOF) {
		return r.short()
	}
	return err
}

// short says what it means that no whole block follows.
func (r *Reader) short() error {
	switch {
	case r.head == nil:
		return r.end.damage("the log is cut short: its signed end is missing")
	case r.end.size < r.head.size:
		return r.end.damage("the log is cut short: its warden had written %d events", r.head.events)
	}
	return ErrUnfinished
}

// unpacker serves all readers, since a hub has thousands.
var unpacker = sync.OnceValues(func() (*zstd.Decoder, error) {
	return zstd.NewReader(nil, zstd.WithDecoderMaxMemory(maxBlockBytes))
})

// unpack returns a decoder for a block that has been checked.
func (r *Reader) unpack(f frame, packed []byte) (decoder, error) {
	unpacker, err := unpacker()
	if err != nil {
		return decoder{}, err
	}
	if r.raw, err = unpacker.DecodeAll(packed, r.raw[:0]); err != nil {
		return decoder{}, err
	}
	if len(r.raw) != int(f.raw) {
		return decoder{}, errEncoding
	}
	return decoder{scanner: scanner{block: string(r.raw)}}, nil
}

// Next returns the next event. The error is io.EOF at the signed end of the log, a
// *Damage where the log stops being intact, or ErrUnfinished, after which a later call
// may return more. Events share their Process, and their strings keep their block in memory.
func (r *Reader) Next() (*event.Event, error) {
	for r.err == nil {
		e := r.block.event()
		if r.block.err != nil || (e == nil) != (r.seq == r.end.events) {
			r.err = r.start.damage("the next block is signed, but %v", errEncoding)
			break
		}
		if e != nil {
			r.seq++
			e.Seq, e.Sandbox = r.seq, r.id
			return e, nil
		}
		if r.stopAfter != nil && r.end.size > *r.stopAfter && r.ending == Unfinished {
			return nil, ErrUnfinished
		}
		r.start = r.end
		f, packed, err := r.nextBlock()
		if errors.Is(err, ErrUnfinished) {
			return nil, err
		}
		if r.err = err; err == nil {
			if r.block, err = r.unpack(f, packed); err != nil {
				r.err = r.start.damage("the next block is signed, but cannot be unpacked: %v", err)
			}
		}
	}
	return nil, r.err
}

// Ending says how the log was finished, once Next has returned io.EOF.
func (r *Reader) Ending() Ending { return r.ending }

// Chain returns the hash that covers every block read so far.
func (r *Reader) Chain() string { return fmt.Sprintf("sha256:%x", r.end.chain) }

// Close releases the log.
func (r *Reader) Close() error {
	if r.file == nil {
		return nil
	}
	return r.file.Close()
}
