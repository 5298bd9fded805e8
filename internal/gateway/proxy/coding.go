package proxy

import (
	"bufio"
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"encoding/binary"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"
)

const (
	maxCodings    = 2       // applied one over the other
	maxZstdWindow = 8 << 20 // the most that RFC 9659 lets a server use
)

// tokens returns the elements of a list header, trimmed and in lower case.
func tokens(header http.Header, name string) []string {
	var list []string
	for _, value := range header[name] {
		for token := range strings.SplitSeq(value, ",") {
			if token = strings.TrimSpace(token); token != "" {
				list = append(list, strings.ToLower(token))
			}
		}
	}
	return list
}

// codingName strips the weight from an element of Accept-Encoding.
func codingName(token string) string {
	name, _, _ := strings.Cut(token, ";")
	if name = strings.TrimSpace(name); name == "x-gzip" {
		return "gzip"
	}
	return name
}

func isDecodable(coding string) bool {
	return coding == "gzip" || coding == "deflate" || isHeavy(coding)
}

// isHeavy reports whether decoding takes megabytes of memory.
func isHeavy(coding string) bool { return coding == "br" || coding == "zstd" }

// contentCodings lists the codings of a body in the order in which they were applied.
func contentCodings(header http.Header) []string {
	var codings []string
	for _, token := range tokens(header, "Content-Encoding") {
		if name := codingName(token); name != "identity" {
			codings = append(codings, name)
		}
	}
	return codings
}

// accepts reports whether a request offered the coding.
func accepts(header http.Header, coding string) bool {
	return slices.ContainsFunc(tokens(header, "Accept-Encoding"), func(token string) bool {
		return codingName(token) == coding || codingName(token) == "*"
	})
}

// askScannable changes a request so that it asks for nothing that cannot be masked:
// no part of a body, which could be part of a secret, and no coding that we cannot undo.
func askScannable(header http.Header) {
	for _, name := range []string{"Range", "If-Range", "Request-Range"} {
		delete(header, name)
	}
	if header["Grpc-Accept-Encoding"] != nil {
		header.Set("Grpc-Accept-Encoding", "identity")
	}
	if header["Connect-Accept-Encoding"] != nil {
		header.Set("Connect-Accept-Encoding", "identity")
	}
	offered := tokens(header, "Accept-Encoding")
	kept := slices.DeleteFunc(slices.Clone(offered), func(token string) bool {
		return codingName(token) != "identity" && !isDecodable(codingName(token))
	})
	if len(kept) == 0 && len(offered) > 0 {
		header.Set("Accept-Encoding", "identity")
	} else if len(kept) < len(offered) {
		header.Set("Accept-Encoding", strings.Join(kept, ", "))
	}
}

// decode undoes one coding. It waits for the first bytes of body.
func decode(body io.Reader, coding string) (io.ReadCloser, error) {
	src := bufio.NewReader(body)
	head, err := src.Peek(2)
	if len(head) == 0 && err == io.EOF {
		return http.NoBody, nil
	}
	if err != nil && err != io.EOF {
		return nil, err
	}
	switch coding {
	case "gzip":
		return &gzipMembers{src: src}, nil
	case "deflate":
		// Servers disagree on whether this means zlib or bare DEFLATE.
		if len(head) == 2 && head[0]&0x0f == 8 && binary.BigEndian.Uint16(head)%31 == 0 {
			return zlib.NewReader(src)
		}
		return flate.NewReader(src), nil
	case "br":
		return io.NopCloser(brotli.NewReader(src)), nil
	case "zstd":
		decoder, err := zstd.NewReader(src, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxZstdWindow))
		if err != nil {
			return nil, err
		}
		return decoder.IOReadCloser(), nil
	}
	return nil, errors.New("unknown content coding")
}

// gzipMembers reads one gzip member after another. A gzip.Reader by itself keeps the
// end of one member back until the next has begun, which would delay a stream.
type gzipMembers struct {
	src    *bufio.Reader
	member gzip.Reader
	open   bool
}

func (g *gzipMembers) Read(p []byte) (int, error) {
	for {
		if !g.open {
			if err := g.member.Reset(g.src); err != nil {
				return 0, err
			}
			g.member.Multistream(false)
			g.open = true
		}
		n, err := g.member.Read(p)
		if !errors.Is(err, io.EOF) {
			return n, err
		}
		if g.open = false; n > 0 {
			return n, nil
		}
	}
}

func (*gzipMembers) Close() error { return nil }
