package tape

import (
	"bufio"
	"bytes"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"unicode/utf8"

	"golang.org/x/net/http/httpguts"
)

// maxNames is how many different secrets a tape may name.
const maxNames = 4096

// errCut is a last line that stops in the middle, as after a crash.
var errCut = errors.New("the line is cut short")

// scanner reads the lines of a tape.
type scanner struct {
	r      *bufio.Reader
	number int   // of the last line read
	offset int64 // of the next line
}

// next returns the next line that is not blank, or io.EOF.
func (s *scanner) next() (*line, error) {
	for {
		var text []byte
		err := bufio.ErrBufferFull
		for errors.Is(err, bufio.ErrBufferFull) && len(text) <= maxLine {
			var part []byte
			part, err = s.r.ReadSlice('\n')
			text = append(text, part...)
		}
		s.number, s.offset = s.number+1, s.offset+int64(len(text))
		if len(text) > maxLine {
			return nil, fmt.Errorf("the line is longer than %d MiB", maxLine>>20)
		}
		if err != nil && !errors.Is(err, io.EOF) {
			return nil, err
		}
		if text = bytes.TrimSpace(bytes.TrimPrefix(text, []byte("\ufeff"))); len(text) > 0 {
			return parseLine(text, err != nil)
		}
		if err != nil {
			return nil, err
		}
	}
}

func parseLine(text []byte, last bool) (*line, error) {
	if bytes.HasPrefix(text, []byte("\xff\xfe")) || bytes.HasPrefix(text, []byte("\xfe\xff")) || bytes.HasPrefix(text, []byte("{\x00")) {
		return nil, errors.New("the file is in UTF-16; save it as UTF-8")
	}
	l := new(line)
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields()
	err := decoder.Decode(l)
	var mismatch *json.UnmarshalTypeError
	switch {
	case l.Version != nil && *l.Version > version:
		return nil, fmt.Errorf("the recording has version %d: a later release of Zariba wrote it", *l.Version)
	case errors.Is(err, io.ErrUnexpectedEOF) && last:
		return nil, errCut
	case errors.Is(err, io.ErrUnexpectedEOF):
		return nil, errors.New("the JSON does not end on this line; each line holds one whole object")
	case errors.As(err, &mismatch) && mismatch.Field == "":
		return nil, fmt.Errorf("each line holds one JSON object, and this is a JSON %s", mismatch.Value)
	case mismatch != nil && strings.Contains(mismatch.Type.String(), "[]string"):
		return nil, fmt.Errorf(`each value in %s must be a list, such as ["text/plain"]`, mismatch.Field)
	case mismatch != nil:
		return nil, fmt.Errorf("%s cannot be a JSON %s", mismatch.Field, mismatch.Value)
	case err != nil:
		return nil, errors.New(shorten(strings.TrimPrefix(err.Error(), "json: ")))
	case decoder.InputOffset() < int64(len(text)):
		return nil, errors.New("something follows the object; each line holds one")
	case !utf8.Valid(text):
		return nil, errors.New("the line is not UTF-8; save the file as UTF-8")
	case count(l.Version != nil, l.Request != nil, l.Response != nil, l.Text != nil, l.Base64 != nil, l.End != nil) != 1:
		return nil, errors.New("a line has exactly one of request, response, text, base64 and end")
	case l.Version != nil && *l.Version != version:
		return nil, fmt.Errorf("there is no version %d", *l.Version)
	case l.Request != nil:
		return l, l.Request.check()
	case l.Response != nil && (l.Response.Status < http.StatusOK || l.Response.Status > 999):
		return nil, fmt.Errorf("the status must be from 200 to 999, and is %d", l.Response.Status)
	case l.Response != nil:
		return l, checkHeader(&l.Response.Header)
	case l.End != nil:
		return l, checkHeader(&l.End.Trailer)
	}
	return l, nil
}

func count(conditions ...bool) (n int) {
	for _, holds := range conditions {
		if holds {
			n++
		}
	}
	return n
}

func (q *request) check() error {
	if !httpguts.ValidHeaderFieldName(q.Method) {
		return fmt.Errorf("%q is not a method", shorten(q.Method))
	}
	if count(q.Text != "", len(q.Base64) > 0, q.SHA256 != "", q.AnyBody) > 1 {
		return errors.New("a request has at most one of text, base64, sha256 and any_body")
	}
	if sum, err := hex.DecodeString(q.SHA256); err != nil || q.SHA256 != "" && len(sum) != len(digest{}) {
		return errors.New("sha256 must be 64 hexadecimal digits")
	}
	if isText(q.Base64) && len(q.Base64) > 0 {
		q.Text, q.Base64 = string(q.Base64), nil
	}
	return checkHeader(&q.Header)
}

// checkHeader also puts the names in their usual case.
func checkHeader(header *http.Header) error {
	checked := make(http.Header, len(*header))
	for name, values := range *header {
		if !httpguts.ValidHeaderFieldName(name) {
			return fmt.Errorf("%q is not the name of a header", shorten(name))
		}
		for _, value := range values {
			if !httpguts.ValidHeaderFieldValue(value) {
				return fmt.Errorf("the header %s holds a line break or a control character", shorten(name))
			}
			checked.Add(name, value)
		}
	}
	*header = checked
	return nil
}

// entry is where an exchange lies in the file, and what it answers.
type entry struct {
	address
	body, variant digest
	anyBody       bool
	status        int
	line          int
	offset        int64 // of what follows the request
	size          int64 // of the response's body
	marked        bool  // the body has marks, so its size depends on the placeholders
	broken        bool
	trailers      []string
	served        bool // guarded by Player.mu
}

// load checks a whole tape and indexes it. An exchange that the file ends in is left out.
func (p *Player) load() error {
	s := &scanner{r: bufio.NewReaderSize(io.NewSectionReader(p.src, 0, MaxTape+1), 64<<10)}
	l, err := s.next()
	switch {
	case errors.Is(err, io.EOF):
		return fmt.Errorf("%s is empty; make a recording with 'zariba run --record'", p.name)
	case err == nil && l.Version == nil:
		err = fmt.Errorf(`a recording begins with {"zariba_tape":%d}`, version)
	}
	var e *entry
	for err == nil {
		if l, err = s.next(); s.offset > MaxTape {
			err = fmt.Errorf("a recording holds at most %d GiB", MaxTape>>30)
		}
		if errors.Is(err, io.EOF) || errors.Is(err, errCut) {
			if e != nil {
				p.unfinished = e.line
			} else if errors.Is(err, errCut) {
				p.unfinished = s.number
			}
			return nil
		}
		if err == nil {
			e, err = p.add(e, l, s)
		}
	}
	return fmt.Errorf("%s:%d: %w", p.name, s.number, err)
}

// add takes the next line. It is given the exchange that is open, if any, and returns the same.
func (p *Player) add(e *entry, l *line, s *scanner) (_ *entry, err error) {
	switch {
	case e == nil && l.Version != nil: // recordings may be joined end to end
	case e == nil && l.Request == nil:
		err = errors.New("a request must come here")
	case e == nil && len(p.entries) == MaxExchanges:
		err = fmt.Errorf("a recording holds at most %d exchanges", MaxExchanges)
	case e == nil:
		q := l.Request
		e = &entry{body: q.bodyDigest(), variant: q.variant(), anyBody: q.AnyBody, line: s.number, offset: s.offset}
		e.address, err = q.address()
		e.path = strings.Clone(e.path) // or it keeps the whole URL
	case e.status == 0 && l.Response == nil:
		err = fmt.Errorf("the response to the request on line %d must come here", e.line)
	case e.status == 0:
		e.status = l.Response.Status
		err = p.noteNames(fmt.Append(nil, l.Response.Header))
	case l.Text != nil || l.Base64 != nil:
		chunk := l.chunk()
		e.size, e.marked = e.size+int64(len(chunk)), e.marked || bytes.Contains(chunk, []byte(markStart))
		err = p.noteNames(chunk)
	case l.End == nil:
		err = fmt.Errorf(`the exchange on line %d lacks its {"end":{}}`, e.line)
	default:
		for name := range l.End.Trailer {
			e.trailers = append(e.trailers, name)
		}
		e.broken = l.End.Broken
		p.entries, p.index[e.address] = append(p.entries, e), append(p.index[e.address], e)
		return nil, p.noteNames(fmt.Append(nil, l.End.Trailer))
	}
	return e, err
}

// noteNames gives each secret that text names a placeholder, for a run that has none for it.
func (p *Player) noteNames(text []byte) error {
	if !bytes.Contains(text, []byte(markStart)) {
		return nil
	}
	for _, mark := range markPattern().FindAllSubmatch(text, -1) {
		if name := string(mark[1]); name != "" {
			if p.standIns[name] = "zariba-replayed-" + hex.EncodeToString(mark[1]) + "-"; len(p.standIns) > maxNames {
				return fmt.Errorf("a recording names at most %d secrets", maxNames)
			}
		}
	}
	return nil
}
