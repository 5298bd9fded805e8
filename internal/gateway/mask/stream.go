package mask

import (
	"io"
	"sync"
)

// Writer masks a stream that comes in pieces. It is not safe for concurrent use.
type Writer struct {
	masker *Masker
	dst    io.Writer
	eager  bool

	tail, out []byte // the end of the input so far, and the output's buffer
	done      int    // how much of tail is out already
}

// Writer returns a Writer to dst, which gets at most one write for each piece and no
// empty one. Bytes that could begin a secret wait for the next piece or for End.
//
// Set eager for a protocol whose messages can end in any byte and whose sender then
// waits for a reply. No tail as short as a trigger waits then; the price is that a
// secret cut just there keeps those first bytes.
func (m *Masker) Writer(dst io.Writer, eager bool) *Writer {
	return &Writer{masker: m, dst: dst, eager: eager}
}

// Write masks the next piece.
func (w *Writer) Write(p []byte) (int, error) {
	if err := w.write(p, false); err != nil {
		return 0, err
	}
	return len(p), nil
}

// End writes the bytes that were waiting, and readies w for another stream or message.
// Do not call it for a stream that broke off, which may have done so within a secret.
func (w *Writer) End() error { return w.write(nil, true) }

func (w *Writer) write(in []byte, last bool) (err error) {
	if len(w.tail) > 0 {
		w.tail = append(w.tail, in...)
		in = w.tail
	}
	ready, keep, done := in[w.done:], len(in), len(in)
	if t := w.masker.now(); t != nil {
		limit := len(in)
		if !last {
			keep, limit = t.unfinished(in, w.eager)
		}
		ready, done = t.replace(&w.out, in, w.done, limit)
	}
	if len(ready) > 0 {
		_, err = w.dst.Write(ready)
	}
	w.tail, w.done = append(w.tail[:0], in[keep:]...), done-keep // ready may have been a part of tail
	return err
}

const chunkSize = 32 << 10

var chunks = sync.Pool{New: func() any { return new([chunkSize]byte) }}

// Copy masks src into dst, writing after each read. If src fails, bytes that were
// waiting are dropped. See Writer for eager.
func (m *Masker) Copy(dst io.Writer, src io.Reader, eager bool) error {
	chunk := chunks.Get().(*[chunkSize]byte)
	defer chunks.Put(chunk)
	w := Writer{masker: m, dst: dst, eager: eager}
	for {
		n, err := src.Read(chunk[:])
		if n > 0 || err == io.EOF {
			if err := w.write(chunk[:n], err == io.EOF); err != nil {
				return err
			}
		}
		if err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
	}
}
