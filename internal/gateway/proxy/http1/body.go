package http1

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"strconv"

	"golang.org/x/net/http/httpguts"
)

const maxChunkLine = 4 << 10

// framing reads a body to its end, and not a byte beyond.
type framing struct {
	src     *bufio.Reader
	left    int64 // of the body, or of the current chunk
	chunked bool
	lenient bool        // a server's: spaces may follow a size, and a forbidden trailer is dropped
	started bool        // a chunk has come, so CRLF precedes the next size
	trailer http.Header // gets the trailer fields
	err     error
}

func (f *framing) Read(p []byte) (n int, err error) {
	if f.err == nil && f.left == 0 {
		f.err = f.nextChunk()
	}
	if f.err != nil {
		return 0, f.err
	}
	n, err = f.src.Read(p[:min(int64(len(p)), f.left)])
	if f.left -= int64(n); f.left == 0 && !f.chunked {
		f.err = io.EOF
	} else {
		f.err = unexpected(err)
	}
	return n, f.err
}

func unexpected(err error) error {
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}

// nextChunk reads a chunk's size. After the last it reads the trailer and returns io.EOF.
func (f *framing) nextChunk() error {
	if f.started {
		end, err := f.src.Peek(2)
		if err != nil {
			return unexpected(err)
		}
		if string(end) != "\r\n" {
			return malformed("a chunk is longer than its size")
		}
		_, _ = f.src.Discard(2) // they are buffered
	}
	f.started = true
	line, err := appendLine(make([]byte, 0, 32), f.src, maxChunkLine)
	if err != nil {
		return unexpected(err)
	}
	digits, extension, extended := bytes.Cut(line[:len(line)-2], []byte(";"))
	if extended || f.lenient {
		digits = bytes.TrimRight(digits, " \t")
	}
	size, err := strconv.ParseUint(string(digits), 16, 63)
	if err != nil || len(digits) > 16 || !httpguts.ValidHeaderFieldValue(string(extension)) {
		return malformed("a chunk has no valid size")
	}
	if f.left = int64(size); size > 0 {
		return nil
	}
	block, lines, err := readBlock(f.src)
	if err != nil {
		return unexpected(err)
	}
	fields := http.Header{}
	if err := parseFields(block, lines, fields, nil); err != nil {
		return err
	}
	for name := range fields {
		if !httpguts.ValidTrailerHeader(name) && f.lenient {
			delete(fields, name)
		} else if !httpguts.ValidTrailerHeader(name) {
			return malformed(fmt.Sprintf("%.64s cannot be a trailer", name))
		}
	}
	maps.Copy(f.trailer, fields)
	return io.EOF
}

// checkBuffered looks for a fault in the chunks that came with the head, without taking them.
func checkBuffered(src *bufio.Reader) error {
	ahead, _ := src.Peek(src.Buffered()) // never fails
	trial := framing{src: bufio.NewReaderSize(bytes.NewReader(ahead), 256), chunked: true, trailer: http.Header{}}
	if _, err := io.Copy(io.Discard, &trial); !errors.Is(err, io.ErrUnexpectedEOF) {
		return err
	}
	return nil
}

// body is a request's Body. One goroutine may read it, until the handler returns.
type body struct {
	framing
	w       *Response
	invited bool // the client does not wait for 100 Continue
}

func (b *body) Read(p []byte) (int, error) {
	if b.err != nil {
		return 0, b.err
	}
	if !b.invited {
		b.invited = true
		b.w.invite()
	}
	n, err := b.framing.Read(p)
	if err == io.EOF { //nolint:errorlint // only a bare EOF ends a body
		b.w.conn.enter(answering)
	}
	return n, err
}

func (*body) Close() error { return nil }
