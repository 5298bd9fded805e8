package proxy

import (
	"errors"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/gateway/agent"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/plain"
)

// inspectAnswer decides whether the answer to a call is read, and adds the codings that this must undo.
func (x *exchange) inspectAnswer(resp *http.Response, codings []string) (_ []string, read bool, _ *refusal) {
	call := x.agent.call
	if call == nil {
		return codings, false, nil
	}
	if x.agent.answered = true; resp.StatusCode >= http.StatusMultipleChoices {
		call.Refused(resp.StatusCode)
		return codings, false, nil
	}
	if !hasBody(x.r.Method, resp) || x.agent.listening && !isEventStream(resp) {
		return codings, false, nil
	}
	all := contentCodings(resp.Header)
	if len(all) <= maxCodings && !slices.ContainsFunc(all, func(c string) bool { return !isDecodable(c) }) {
		return all, true, nil
	}
	if call.Gated() {
		return nil, false, &refusal{http.StatusBadGateway, record.RuleUpstream, "the model's answer has to be read, and its Content-Encoding cannot be undone"}
	}
	return codings, false, nil
}

func isEventStream(resp *http.Response) bool {
	return strings.HasPrefix(strings.ToLower(resp.Header.Get("Content-Type")), "text/event-stream")
}

// errWithheld ends an answer whose client has been told why.
var errWithheld = errors.New("the rest of the answer is withheld")

// lateHead sends a response's header with the first bytes of its body.
type lateHead struct {
	io.Writer
	send func() // nil once it has been called
}

func (l *lateHead) Write(p []byte) (int, error) {
	l.begin()
	return l.Writer.Write(p)
}

func (l *lateHead) begin() {
	if send := l.send; send != nil {
		l.send = nil
		send()
	}
}

// relayAnswer passes on the header and the body of the answer to a call.
func (x *exchange) relayAnswer(out flusher, resp *http.Response, codings []string) error {
	header, call := x.w.Header(), x.agent.call
	client := &lateHead{out, func() { x.writeHeader(resp.StatusCode) }}
	if call.Gated() {
		delete(header, "Content-Length")
	}
	// A plain answer that is denied gets a status that says so.
	if !call.Gated() || isEventStream(resp) {
		if client.begin(); out.control.Flush() != nil {
			return http.ErrAbortHandler
		}
	}
	body, done, err := x.decoded(resp, codings)
	if err != nil {
		return err
	}
	defer done()
	stream := call.Answer(client)
	if err = x.masker.Copy(stream, body, false); err == nil {
		err = stream.End()
	}
	d, denied := errors.AsType[*agent.Denial](err)
	if !denied || !call.Gated() || x.cut.Load() != nil {
		client.begin()
		return err
	}
	d = &agent.Denial{Rule: d.Rule, Reason: x.masker.String(d.Reason)}
	text, isEvent := stream.Failure(d)
	if client.send != nil && !isEvent {
		clear(header)
		header.Set(RuleHeader, plain.Text(d.Rule))
		header.Set(ReasonHeader, plain.Text(d.Reason))
		header.Set("Content-Type", "application/json")
		header.Set("Content-Length", strconv.Itoa(len(text)))
		client.send = func() { x.writeHeader(http.StatusForbidden) }
	}
	if _, err := client.Write(text); err != nil {
		return err
	}
	return errWithheld
}
