package agent

import (
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// maxSocketCalls bounds the calls on one WebSocket whose answers have not ended, and the lanes that they are on.
const maxSocketCalls = 256

// Socket reads the Responses API on a WebSocket. One goroutine may call its methods for the client's
// side while another calls those for the server's.
type Socket struct {
	x        *Exchange
	up, down share

	mu    sync.Mutex
	lanes map[string]*lane // by stream_id
	calls int
	model string // that was last asked for
}

// lane holds calls that the server answers in turn. The server's side alone uses the first of them, and held.
type lane struct {
	calls []*modelCall
	held  [][]byte
	size  int // of held
}

// Socket returns the reader of a WebSocket whose Route says that it needs one. Close must follow.
func (x *Exchange) Socket() *Socket {
	x.Route.api, x.Route.free, x.Route.batch = openAIResponses, false, false
	return &Socket{x: x, up: share{watch: x.Watch}, down: share{watch: x.Watch}, lanes: map[string]*lane{}}
}

// Room reports whether a side's next message may grow to size bytes.
func (s *Socket) Room(fromClient bool, size int) bool {
	if fromClient {
		return s.up.resize(size) && size <= MaxMessage
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	kept := 0
	for _, l := range s.lanes {
		kept += l.size + l.calls[0].size()
	}
	return s.down.resize(size+kept) && size <= MaxMessage
}

// FromClient judges a message. If it must not leave, the client is to get the reply instead.
func (s *Socket) FromClient(message []byte) (reply []byte) {
	if blank(message) || !MayBeJSON(message) {
		return nil
	}
	root, valid := parse(message)
	body := root.object()
	id := body.get("stream_id").text()
	isCall, d := s.screen(body, message, valid)
	if d != nil {
		s.x.newModelCall("").record(event.Deny, d.Rule, d.Reason)
	} else if isCall {
		d = s.admit(id, body)
	}
	if d != nil {
		return socketFailure(d, clip(id, maxName))
	}
	return nil
}

// screen judges any message but a call, for which it only sees that there is room.
func (s *Socket) screen(body object, message []byte, valid bool) (isCall bool, _ *Denial) {
	x, kind := s.x, fold(body.get("type").text())
	switch {
	case !valid || body.is('[') || body.get("response").is('{') || *body.doubt != "":
		return false, x.judgeUnparsed(message)
	case kind == "responsesteer": // its answer is a new call, under the model and tools of the last
		r := readRequest(x.Route, body)
		if r.continues = true; r.models[0] == "" {
			r.models = r.models[1:]
		}
		if d := x.judge(x.Watch.current(), r, body); d != nil {
			return false, d
		}
		return false, x.newModelCall("").reserve(0)
	case kind != "responsecreate" && (!body.has("model", "tools", "input") || !x.Route.isCall(body)):
		return false, nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.calls >= maxSocketCalls || len(body.get("stream_id").raw) > maxName {
		return false, unjudged("a WebSocket may have %d calls under way, on lanes with names of up to %d bytes", maxSocketCalls, maxName)
	}
	return true, nil
}

func (s *Socket) admit(id string, body object) *Denial {
	m, d := s.x.admit(body)
	if m != nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.model = m.details.Name
		s.add(id, m)
	}
	return d
}

func (s *Socket) add(id string, m *modelCall) *lane {
	if s.lanes[id] == nil {
		s.lanes[id] = new(lane)
	}
	s.calls++
	s.lanes[id].calls = append(s.lanes[id].calls, m)
	return s.lanes[id]
}

// FromServer reads a message, whose secrets have been masked, and returns those that the client is now
// to get. After a denial the last of them tells of it, and the connection must end.
func (s *Socket) FromServer(message []byte) (pass [][]byte, d *Denial) {
	root, valid := parse(message)
	e := root.object()
	kind, id := e.get("type").text(), e.get("stream_id").text()
	l, m := s.current(id, answers(kind))
	switch {
	case m == nil && s.x.Reviewer.WantsContent() && (l != nil || !valid && s.inUse()):
		d = unjudged("the model's answer cannot be judged: it is not JSON, or has too many lanes")
	case m == nil:
		return [][]byte{message}, nil
	case !valid:
		d = m.lost("a part of it is not JSON")
	default:
		if _, d = m.read(root); d == nil && kind == "error" {
			m.counted = m.counted || m.details.ID == "" // it never began
			d = m.end()
		}
	}
	if d != nil {
		if m == nil {
			s.x.newModelCall("").record(event.Deny, d.Rule, d.Reason)
		} else {
			m.withhold(d)
		}
		return [][]byte{socketFailure(d, id)}, d
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if l.held, l.size = append(l.held, message), l.size+cap(message)+32; !m.holding() {
		pass, l.held, l.size = l.held, nil, 0
	}
	if m.finished {
		s.calls--
		if l.calls = slices.Delete(l.calls, 0, 1); len(l.calls) == 0 {
			delete(s.lanes, id)
		}
	}
	return pass, nil
}

// answers reports whether an event of this type can bring a tool call or a count.
func answers(kind string) bool {
	return kind == "response.created" || kind == "response.completed" || kind == "response.incomplete" ||
		strings.HasPrefix(kind, "response.output_item.") || strings.HasPrefix(kind, "response.") && strings.Contains(kind, "_call")
}

// current returns the call that a lane's events are about. If answering, there must be one, even if the
// client asked for none; a lane without a call then means that there is no room for it.
func (s *Socket) current(id string, answering bool) (*lane, *modelCall) {
	s.mu.Lock()
	defer s.mu.Unlock()
	l := s.lanes[id]
	switch {
	case l == nil && !answering:
		return nil, nil
	case l == nil && (s.calls >= 2*maxSocketCalls || len(id) > maxName):
		return new(lane), nil
	case l == nil:
		l = s.add(id, s.x.newModelCall(s.model))
	}
	return l, l.calls[0]
}

func (s *Socket) inUse() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.calls > 0 || s.model != ""
}

// socketFailure has the status of a request that is not worth repeating.
func socketFailure(d *Denial, lane string) []byte {
	extra := map[string]any{"status": http.StatusBadRequest}
	if lane != "" {
		extra["stream_id"] = lane
	}
	return failure(openAIResponses, d, extra)[0]
}

// Close logs the calls whose answers were cut short. Both sides must be done.
func (s *Socket) Close() {
	for _, l := range s.lanes {
		for _, m := range l.calls {
			m.finish()
		}
	}
	s.up.resize(0)
	s.down.resize(0)
}
