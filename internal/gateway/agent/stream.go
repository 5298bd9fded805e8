package agent

import (
	"bytes"
	"io"
	"strings"
)

// reader takes in the messages of an answer.
type reader interface {
	// read may ask that the message be left out. A denial ends the answer before this message.
	read(message value) (drop bool, _ *Denial)
	// end says that the answer is complete.
	end() *Denial
	// lost says that a part of the answer could not be read.
	lost(why string) *Denial
	// holding reports whether the messages so far must wait for a verdict.
	holding() bool
	// size returns how many bytes of the answer it keeps.
	size() int
}

// What a Stream is in the middle of.
const (
	undecided = iota // nothing yet, or the space after a JSON value
	inJSON
	inEvents
	blind // it has met too much to hold, and reads no more
)

// Stream reads an answer on its way to the client: server-sent events or plain JSON, whatever its
// Content-Type says. Each piece is read before it is passed on. Only a gated Stream ever keeps a piece
// back: the start of an unfinished message, and the messages of a tool call that awaits its verdict.
type Stream struct {
	dst    io.Writer
	reader reader
	gated  bool
	api    string
	share  share

	state   int
	nesting nesting
	afterCR bool
	unit    []byte // the JSON value or the event that has begun
	line    int    // where in unit the current line starts
	data    []byte // the event's data lines so far
	held    []byte // whole messages that wait for a verdict
	out     []byte // cleared to go
	passed  bool   // the client has had something
	denial  *Denial
	err     error
}

// Answer returns the Stream through which a successful answer must go to dst, with its secrets masked.
// Its methods fail with a *Denial once the answer must not go on.
func (c *Call) Answer(dst io.Writer) *Stream {
	s := &Stream{dst: dst, reader: c.reader, gated: c.Gated(), share: share{watch: c.x.Watch}}
	if m, ok := c.reader.(*modelCall); ok {
		s.api, m.pause = m.details.API, s.flush
	}
	c.stream = s
	return s
}

func (s *Stream) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0 && s.denial == nil; {
		rest = rest[s.take(rest):]
		if len(s.unit) > MaxMessage || len(s.held) > MaxMessage {
			s.overflow()
		}
	}
	if s.denial == nil && !s.share.resize(len(s.unit)+len(s.data)+len(s.held)+s.reader.size()) {
		s.overflow()
	}
	if !s.gated && s.denial == nil && s.err == nil {
		_, s.err = s.dst.Write(p)
	}
	if err := s.result(); err != nil {
		return 0, err
	}
	return len(p), nil
}

// End says that the answer has come in full.
func (s *Stream) End() error {
	if s.denial == nil && s.state == inEvents { // some clients take an event that lacks its end
		if s.endLine(); s.denial == nil {
			s.endEvent()
		}
	} else if s.denial == nil && s.state == inJSON {
		s.denial = s.reader.lost("it is not JSON")
	}
	if s.denial == nil {
		s.denial = s.reader.end()
	}
	s.release()
	return s.result()
}

// Failure returns what tells the client of a denial, in the provider's own format: a last
// event if the answer is a stream, and else a JSON body.
func (s *Stream) Failure(d *Denial) (text []byte, isEvent bool) {
	if s.state == inEvents {
		return failureEvents(s.api, d), true
	}
	return failure(s.api, d, nil)[0], false
}

func (s *Stream) result() error {
	if s.flush(); s.err == nil && s.denial != nil {
		if m, ok := s.reader.(*modelCall); ok {
			m.withhold(s.denial)
		}
		return s.denial
	}
	return s.err
}

func (s *Stream) flush() {
	if len(s.out) > 0 && s.err == nil {
		_, s.err = s.dst.Write(s.out)
	}
	s.out = reuse(s.out)
}

// reuse empties a buffer, and lets go of one that a long message has grown.
func reuse(buffer []byte) []byte {
	if cap(buffer) > 64<<10 {
		return nil
	}
	return buffer[:0]
}

func (s *Stream) overflow() {
	if s.denial = s.reader.lost("too much of it would have to be held"); s.denial == nil {
		s.release()
		s.state, s.data = blind, nil
		if m, ok := s.reader.(*modelCall); ok {
			m.drafts = nil
		}
		s.share.resize(0)
	}
}

// take reads the start of p, and returns how much.
func (s *Stream) take(p []byte) int {
	switch s.state {
	case undecided:
		if strings.IndexByte(space+bom, p[0]) >= 0 {
			if s.unit = append(s.unit, p[0]); s.passed || len(s.unit) > 1024 {
				s.release()
			}
			return 1
		}
		if s.state, s.line = inEvents, len(s.unit); p[0] == '{' || p[0] == '[' {
			s.state, s.nesting = inJSON, nesting{}
		}
		return 0
	case inJSON:
		size, closed := s.nesting.scan(p)
		if s.unit = append(s.unit, p[:size]...); closed {
			if s.dispatch(s.unit[s.line:], false); s.denial == nil && s.api != openAIResponses && s.api != anthropicMessages {
				s.denial = s.reader.end() // the others' answers say for themselves when they are over
			}
			if s.release(); s.denial == nil {
				s.state = undecided
			}
		}
		return size
	case inEvents:
		return s.takeLine(p)
	}
	if m, ok := s.reader.(*modelCall); ok && m.details.API != openAIEmbeddings {
		m.said += len(p) / 16 // about that much of a stream is text
	}
	s.unit = append(s.unit, p...)
	s.release()
	return len(p)
}

func (s *Stream) takeLine(p []byte) int {
	if s.afterCR {
		if s.afterCR = false; p[0] == '\n' {
			if s.unit = append(s.unit, '\n'); s.line == 0 {
				s.release()
			}
			s.line = len(s.unit)
			return 1
		}
	}
	end := bytes.IndexAny(p, "\r\n")
	if end < 0 {
		s.unit = append(s.unit, p...)
		return len(p)
	}
	s.unit, s.afterCR = append(s.unit, p[:end+1]...), p[end] == '\r'
	s.endLine()
	return end + 1
}

func (s *Stream) endLine() {
	start := s.line
	line := bytes.TrimRight(s.unit[start:], "\r\n")
	s.line = len(s.unit)
	// Clients that decode each line by itself drop a byte order mark from each.
	field, content, _ := bytes.Cut(bytes.TrimPrefix(line, []byte(bom)), []byte(":"))
	switch {
	case len(line) == 0:
		s.endEvent()
	case string(bytes.TrimSpace(field)) == "data":
		first := len(s.data) == 0
		s.data = append(append(s.data, content...), '\n')
		// Some clients do not wait for the blank line, and some servers send none.
		if first && s.dispatch(s.data, true) {
			s.data = reuse(s.data)
			s.release()
		}
	case bytes.IndexByte(line, 0) >= 0:
		s.denial = s.reader.lost("it is not in UTF-8")
	case len(field) == 0 && start == 0: // a comment, which keeps the connection alive
		s.release()
	}
}

func (s *Stream) endEvent() {
	if !blank(s.data) {
		s.dispatch(s.data, false)
	}
	s.data = reuse(s.data)
	s.release()
}

// dispatch gives a message to the reader. If it is tentative, more may follow that makes it one.
func (s *Stream) dispatch(text []byte, tentative bool) bool {
	message, valid := parse(text)
	switch {
	case valid:
		var drop bool
		if drop, s.denial = s.reader.read(message); drop && s.state == inEvents {
			s.unit = s.unit[:0]
		}
	case string(bytes.Trim(text, space)) == "[DONE]":
		s.denial = s.reader.end()
	case tentative:
		return false
	default:
		s.denial = s.reader.lost("a part of it is not JSON")
	}
	return true
}

// release lets the current unit go, once nothing before it waits for a verdict.
func (s *Stream) release() {
	switch {
	case !s.gated || s.denial != nil:
	case s.reader.holding():
		s.held = append(s.held, s.unit...)
	default:
		s.out, s.held = append(append(s.out, s.held...), s.unit...), nil
	}
	s.passed = s.passed || len(s.unit) > 0
	s.unit, s.line = reuse(s.unit), 0
}
