package http1

import (
	"bufio"
	"errors"
	"fmt"
	"net/http"
	"net/textproto"
	"net/url"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// Limits on a request's header, and again on its trailer.
const (
	MaxHeaderBytes = 64 << 10
	MaxFields      = 1024
)

// Error says why a request is refused. It quotes nothing but field names.
type Error struct {
	Status int
	Reason string
}

func (e *Error) Error() string { return e.Reason }

func malformed(reason string) error { return &Error{http.StatusBadRequest, reason} }

// spelling is how a line of a header began.
type spelling struct {
	canonical, sent string
	index           int // among the values of that name
}

// appendLine appends a line with its CRLF. The result holds at most limit bytes.
func appendLine(buf []byte, src *bufio.Reader, limit int) ([]byte, error) {
	for start := len(buf); ; {
		part, err := src.ReadSlice('\n')
		if len(buf)+len(part) > limit {
			return nil, &Error{http.StatusRequestHeaderFieldsTooLarge, fmt.Sprintf("a header, trailer or chunk line is longer than %d bytes", limit)}
		}
		buf = append(buf, part...)
		switch {
		case errors.Is(err, bufio.ErrBufferFull):
		case err != nil:
			return nil, err
		case len(buf)-start < 2 || buf[len(buf)-2] != '\r':
			return nil, malformed("a line ends in a bare LF")
		default:
			return buf, nil
		}
	}
}

// readBlock reads lines up to an empty one, which it drops.
func readBlock(src *bufio.Reader) (block string, lines int, err error) {
	// On the stack, so that a connection that stalls in its head holds little more than it sent.
	for buf := make([]byte, 0, 1024); lines <= MaxFields; lines++ {
		start := len(buf)
		if buf, err = appendLine(buf, src, MaxHeaderBytes); err != nil {
			return "", 0, err
		}
		if len(buf) == start+2 {
			return string(buf[:start]), lines, nil
		}
	}
	return "", 0, &Error{http.StatusRequestHeaderFieldsTooLarge, fmt.Sprintf("there are more than %d fields", MaxFields)}
}

// parseFields adds the given number of lines to header.
func parseFields(block string, lines int, header http.Header, spellings *[]spelling) error {
	values := make([]string, lines)
	for i := range values {
		var line string
		line, block, _ = strings.Cut(block, "\r\n")
		sent, value, found := strings.Cut(line, ":")
		switch {
		case line[0] == ' ' || line[0] == '\t':
			return malformed("a field is folded over two lines")
		case strings.IndexByte(line, '\r') >= 0:
			return malformed("a field holds a bare CR")
		case found && (strings.HasSuffix(sent, " ") || strings.HasSuffix(sent, "\t")):
			return malformed("a field has a space before its colon")
		case !found || !httpguts.ValidHeaderFieldName(sent):
			return malformed("a field has no valid name")
		case !httpguts.ValidHeaderFieldValue(value):
			return malformed("a field holds a control character")
		}
		values[i] = textproto.TrimString(value)
		name := textproto.CanonicalMIMEHeaderKey(sent)
		earlier := header[name]
		if earlier != nil {
			header[name] = append(earlier, values[i])
		} else {
			header[name] = values[i : i+1 : i+1]
		}
		if spellings != nil {
			*spellings = append(*spellings, spelling{name, sent, len(earlier)})
		}
	}
	return nil
}

// readRequest reads a request's head into r. Host stays among the fields.
func readRequest(src *bufio.Reader, r *http.Request, spellings *[]spelling) error {
	block, lines, err := readBlock(src)
	if err == nil && lines == 0 { // some clients end a body with a spare CRLF
		block, lines, err = readBlock(src)
	}
	if err != nil {
		return err
	}
	line, block, _ := strings.Cut(block, "\r\n")
	if err := parseRequestLine(line, r); err != nil {
		return err
	}
	r.Header = make(http.Header, lines-1)
	if err := parseFields(block, lines-1, r.Header, spellings); err != nil {
		return err
	}
	switch hosts := r.Header["Host"]; {
	case len(hosts) > 1:
		return malformed("there are two Host fields")
	case len(hosts) == 0 && r.ProtoMinor == 1 && r.Method != http.MethodConnect:
		return malformed("there is no Host field")
	case len(hosts) == 1 && !httpguts.ValidHostHeader(hosts[0]):
		return malformed("the Host field is not valid")
	case len(hosts) == 1 && r.Host == "":
		r.Host = hosts[0]
	}
	connection := r.Header["Connection"]
	r.Close = httpguts.HeaderValuesContainsToken(connection, "close") ||
		r.ProtoMinor == 0 && !httpguts.HeaderValuesContainsToken(connection, "keep-alive")
	for _, name := range [...]string{"Content-Length", "Transfer-Encoding", "Host"} {
		if httpguts.HeaderValuesContainsToken(connection, name) {
			return malformed("Connection names " + name)
		}
	}
	return parseFraming(r)
}

func parseRequestLine(line string, r *http.Request) error {
	var rest string
	r.Method, rest, _ = strings.Cut(line, " ")
	r.RequestURI, r.Proto, _ = strings.Cut(rest, " ")
	major, minor, ok := http.ParseHTTPVersion(r.Proto)
	if !ok || !httpguts.ValidHeaderFieldName(r.Method) || r.RequestURI == "" ||
		strings.ContainsFunc(r.RequestURI, func(c rune) bool { return c < ' ' || c == 0x7f }) {
		return malformed("the request line is not a method, a target and a version")
	}
	if major != 1 || minor > 1 {
		return &Error{http.StatusHTTPVersionNotSupported, "the version is neither HTTP/1.0 nor HTTP/1.1"}
	}
	r.ProtoMajor, r.ProtoMinor = major, minor
	var err error
	if r.Method == http.MethodConnect {
		r.URL = &url.URL{Host: r.RequestURI}
	} else if r.URL, err = url.ParseRequestURI(r.RequestURI); err != nil {
		if r.RequestURI[0] != '/' {
			return malformed("the request target is neither a path nor a URL")
		}
		r.URL = new(url.URL) // a stray % is for the policy and the server to judge
		r.URL.Path, r.URL.RawQuery, _ = strings.Cut(r.RequestURI, "?")
	}
	r.Host = r.URL.Host
	return nil
}

// parseFraming finds where the body ends, and refuses if two readers could disagree.
func parseFraming(r *http.Request) error {
	lengths, codings := r.Header["Content-Length"], r.Header["Transfer-Encoding"]
	switch {
	case codings != nil && lengths != nil:
		return malformed("it has both Content-Length and Transfer-Encoding")
	case codings != nil && r.ProtoMinor == 0:
		return malformed("HTTP/1.0 has no Transfer-Encoding")
	case codings != nil:
		// The length keeps out the letters that Unicode folds to ASCII.
		if len(codings) > 1 || len(codings[0]) != len("chunked") || !strings.EqualFold(codings[0], "chunked") {
			return &Error{http.StatusNotImplemented, "Transfer-Encoding is not just chunked"}
		}
		delete(r.Header, "Transfer-Encoding")
		r.ContentLength, r.TransferEncoding, r.Trailer = -1, []string{"chunked"}, http.Header{}
		for name := range strings.SplitSeq(strings.Join(r.Header["Trailer"], ","), ",") {
			if name = textproto.CanonicalMIMEHeaderKey(textproto.TrimString(name)); name == "" {
				continue
			}
			if !httpguts.ValidHeaderFieldName(name) || !httpguts.ValidTrailerHeader(name) {
				return malformed("Trailer announces a field that cannot be a trailer")
			}
			r.Trailer[name] = nil
		}
		delete(r.Header, "Trailer")
	case lengths != nil:
		n, err := strconv.ParseUint(lengths[0], 10, 63)
		if err != nil {
			return malformed("Content-Length is not a number")
		}
		for _, other := range lengths[1:] {
			if other != lengths[0] {
				return malformed("two Content-Length fields differ")
			}
		}
		r.ContentLength, r.Header["Content-Length"] = int64(n), lengths[:1]
	}
	if r.Method == http.MethodConnect && r.ContentLength != 0 {
		return malformed("CONNECT has a body")
	}
	return nil
}
