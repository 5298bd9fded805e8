package gateway_test

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/klauspost/compress/zstd"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway"
	"github.com/zariba-sandbox/zariba/internal/gateway/agent"
	"github.com/zariba-sandbox/zariba/internal/gateway/review"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

const (
	smallCall = `{"model":"small","messages":[]}`
	largeCall = `{"model":"large","messages":[]}`
	readTool  = `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"read"}}`
	dropTool  = `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"drop"}}`
)

func agentRules(t testing.TB, text string) func(*gateway.Config) {
	parsed, err := policy.Parse([]byte("version: 1\n"+text), policy.Options{Workspace: "/workspace", Home: "/home/user"})
	check(t, err)
	return func(c *gateway.Config) { c.Models = parsed.Models }
}

// toolReviewer decides each tool call by its function.
type toolReviewer struct {
	review.Nobody
	decide func(context.Context, *event.Tool) bool
}

func (toolReviewer) WantsContent() bool { return true }

func (r toolReviewer) Review(ctx context.Context, a *review.Action) policy.Decision {
	if a.Event.Tool != nil && !r.decide(ctx, a.Event.Tool) {
		return policy.Decision{Rule: "reviewer", Reason: "not that"}
	}
	return a.Decision
}

func reviewingTools(decide func(context.Context, *event.Tool) bool) func(*gateway.Config) {
	return func(c *gateway.Config) { c.Reviewer = toolReviewer{decide: decide} }
}

func sendCall(t testing.TB, client *http.Client, url string, body io.Reader, header ...string) answer {
	t.Helper()
	resp, err := client.Do(request(t, "POST", url, body, header...))
	return readAnswer(t, resp, err)
}

func echoBody(rw http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	_, _ = rw.Write(body)
}

func TestCallsAreJudgedHoweverTheyAreLabelled(t *testing.T) {
	encoder, err := zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1))
	check(t, err)
	eachVersion(t, "https", func(t *testing.T, version int) {
		w := newWorld(t, openRules, echoBody, agentRules(t, "models: {allow: [small]}\nmcp: {deny: [drop]}"))
		client := w.client(version)
		for _, c := range []struct{ path, good, bad, why string }{
			{"/team//v1%2FMessages/", smallCall, largeCall, "models.allow"}, {"/rpc", readTool, dropTool, "is in mcp.deny"},
		} {
			for _, header := range [][]string{nil, {"Content-Type", "image/png"}, {"Content-Type", "application/grpc"}, {"Content-Encoding", "zstd"}} {
				encode := func(text string) []byte {
					if text = strings.Repeat(" ", 5000) + text; len(header) > 0 && header[1] == "zstd" {
						return encoder.EncodeAll([]byte(text), nil)
					}
					return []byte(text)
				}
				w.refused(sendCall(t, client, "https://other.test"+c.path, bytes.NewReader(encode(c.bad)), header...), c.why)
				got := sendCall(t, client, "https://other.test"+c.path, bytes.NewReader(encode(c.good)), header...)
				w.allowed(got)
				equal(t, "what the server got", got.text, string(encode(c.good)))
			}
			for _, header := range [][]string{{"Content-Encoding", "gzip"}, {"Content-Encoding", "compress"}, {"Content-Encoding", "deflate"}, {"Content-Type", "application/json; charset=UTF-7"}} {
				got := sendCall(t, client, "https://other.test"+c.path, strings.NewReader(c.bad), header...)
				equal(t, fmt.Sprint("refused with ", header), got.Header.Get("Zariba-Rule") != "" && len(w.taken()) == 0, true)
			}
		}
	})
}

func TestABodyThatCannotBeHeldPassesUnlessItCallsATool(t *testing.T) {
	received := make(chan string, 1)
	w := newWorld(t, openRules, func(_ http.ResponseWriter, r *http.Request) {
		var tail []byte
		for lines := bufio.NewScanner(r.Body); lines.Scan(); {
			tail = append(tail[:0], lines.Bytes()...)
		}
		received <- string(tail)
	}, agentRules(t, "mcp: {deny: [drop]}"))
	client, padding := w.client(2), strings.Repeat(strings.Repeat(" ", 1023)+"\n", agent.MaxMessage>>10)
	equal(t, "status", sendCall(t, client, "http://other.test/", strings.NewReader(padding+smallCall)).StatusCode, http.StatusOK)
	equal(t, "the end of a long upload", <-received, smallCall)

	start, rest := io.Pipe()
	go func() {
		send(t, rest, " \n")
		eventually(t, "the stream has begun", func() bool { w.mu.Lock(); defer w.mu.Unlock(); return len(w.received) == 2 }, w.dump)
		send(t, rest, dropTool)
		drop(rest)
	}()
	equal(t, "rule", sendCall(t, client, "http://other.test/", start).Header.Get("Zariba-Rule"), "gateway:agent")
	equal(t, "the server got the tool's name", strings.Contains(<-received, "drop"), false)
}

func TestAnMCPCallIsLoggedWithNoRulesAndNoHeaders(t *testing.T) {
	w := newWorld(t, openRules, func(rw http.ResponseWriter, _ *http.Request) { say(rw, `{"id":1,"result":{}}`) })
	w.allowed(sendCall(t, w.client(1), "https://other.test/rpc", strings.NewReader(readTool), "Content-Type", "application/json"))
	equal(t, "tool", w.expect(event.ToolCall, event.Allow, "").Tool.Name, "read")
	equal(t, "result", w.expect(event.ToolResult, "", "").Tool.Name, "read")
}

func TestAnAnswerStreamsMaskedWhileItsToolCallWaits(t *testing.T) {
	const text = `data: {"choices":[{"delta":{"content":"hello"}}]}` + "\n\n"
	const call = `data: {"choices":[{"delta":{"tool_calls":[{"id":"t","function":{"name":"sh","arguments":"{\"cmd\":\"echo %s\"}"}}]},"finish_reason":"tool_calls"}]}` + "\n\n"
	eachVersion(t, "https", func(t *testing.T, version int) {
		verdicts := make(chan bool)
		w := newWorld(t, openRules, func(rw http.ResponseWriter, r *http.Request) {
			rw.Header().Set("Content-Type", "text/event-stream")
			rw.Header().Set("Content-Encoding", "gzip")
			out := gzip.NewWriter(rw)
			_, _ = fmt.Fprintf(out, text+call, r.Header.Get("X-Key"))
			drop(out)
		}, agentRules(t, "models: {store_text: true}"), reviewingTools(func(context.Context, *event.Tool) bool { return <-verdicts }))
		for _, allow := range []bool{true, false} {
			resp, err := w.client(version).Do(request(t, "POST", "https://api.test/v1/chat/completions", strings.NewReader(smallCall), "X-Key", w.key))
			check(t, err)
			receives(t, resp.Body, text)
			verdicts <- allow
			want := fmt.Sprintf(call, w.key)
			if !allow {
				want = "\n\n" + `data: {"error":{"code":"zariba_denied","message":"Zariba denied this. Rule: reviewer. Reason: not that","type":"permission_error"},"type":"error"}` + "\n\n"
			}
			equal(t, "the rest", readAnswer(t, resp, nil).text, want)
		}
		equal(t, "command", w.expect(event.ToolCall, event.Deny, "reviewer: not that").Tool.Command, "echo "+w.key)
		equal(t, "reply", w.expect(event.ModelCall, event.Allow, "cut short (reviewer)").Model.Reply, "hello")
	})
}

func TestAnAnswerThatCannotBeDecodedIsWithheldOnlyFromAReview(t *testing.T) {
	for _, status := range []int{http.StatusOK, http.StatusBadGateway} {
		t.Run(http.StatusText(status), func(t *testing.T) {
			adjust := func(*gateway.Config) {}
			if status != http.StatusOK {
				adjust = reviewingTools(func(context.Context, *event.Tool) bool { return true })
			}
			w := newWorld(t, openRules, func(rw http.ResponseWriter, _ *http.Request) {
				rw.Header().Set("Content-Encoding", "compress")
				say(rw, "opaque")
			}, adjust)
			equal(t, "status", sendCall(t, w.client(1), "https://other.test/v1/messages", strings.NewReader(smallCall)).StatusCode, status)
			equal(t, "estimated", w.expect(event.ModelCall, event.Allow, "").Model.Estimated, true)
		})
	}
}

func TestASocketToAModelPassesOnlyAllowedCalls(t *testing.T) {
	const small, large = `{"type":"response.create","model":"small","input":""}`, `{"type":"response.create","model":"large","input":""}`
	got := make(chan string, 1)
	w := newWorld(t, tunnelRules, takingOver(socketAccept, "", got), agentRules(t, "models: {allow: [small]}"))
	conn := w.dial("other.test:80")
	src := opens(t, conn, "GET /v1/responses HTTP/1.1\r\nHost: other.test\r\nSec-WebSocket-Extensions: permessage-deflate\r\n"+socketOffer+"\r\n", "101")
	equal(t, "extensions", w.taken()[0].Header.Get("Sec-WebSocket-Extensions"), "")
	send(t, conn, clientFrame(0x01, large[:40])+clientFrame(0x80, large[40:])+clientFrame(0x81, small))
	halfClose(t, conn)
	frame := []byte(<-got)
	for i := range frame[6:] {
		frame[6+i] ^= frame[2+i%4]
	}
	equal(t, "what the server got", string(frame[6:]), small)
	reply, err := io.ReadAll(src)
	check(t, err)
	equal(t, "the client is told why", strings.Contains(string(reply), "Rule: models.allow"), true)
	equal(t, "the denied model", w.expect(event.ModelCall, event.Deny, "models.allow").Model.Name, "large")
	equal(t, "the unanswered call is estimated", w.expect(event.ModelCall, event.Allow, "").Model.Estimated, true)
}

func TestACallThatReachesNoServerCostsNothing(t *testing.T) {
	w := newWorld(t, "allow: [{host: other.test, port: 81, protocol: http}]", nil, agentRules(t, "limits: {tokens: 5}"))
	for range 2 {
		equal(t, "status", sendCall(t, w.client(1), "http://other.test:81/v1/messages", strings.NewReader(smallCall)).StatusCode, http.StatusBadGateway)
	}
	equal(t, "calls", len(w.logged(event.ModelCall, event.Allow, "")), 0)
}

// streams checks that a request reaches the server while its body has only begun.
func streams(t *testing.T, w *world, path, kind, start string, length int64) {
	t.Helper()
	upload, feed := io.Pipe()
	defer drop(feed)
	go func() { _, _ = io.WriteString(feed, start) }() // the server need not read it
	req := request(t, "POST", "https://other.test"+path, upload, "Content-Type", kind)
	req.ContentLength = length
	late := time.AfterFunc(patience, func() { feed.CloseWithError(context.DeadlineExceeded) })
	defer late.Stop()
	resp, err := w.client(2).Do(req)
	check(t, err)
	drop(feed)
	check(t, resp.Body.Close())
	equal(t, "status", resp.StatusCode, http.StatusOK)
}

func TestAGRPCMethodIsNoCallToAModel(t *testing.T) {
	w := newWorld(t, openRules, nil)
	streams(t, w, "/chat.v1.Rooms/Messages", "application/grpc", "", -1)
	streams(t, w, "/chat.v1.Rooms/Messages", "application/grpc", "\x00\x00\x00\x09\x60"+strings.Repeat("x", 0x960), -1)
}

func TestJSONLinesStreamUnderRulesForTools(t *testing.T) {
	w := newWorld(t, openRules, nil, reviewingTools(func(context.Context, *event.Tool) bool { return true }))
	streams(t, w, "/feed", "application/jsonl", "{\"a\":1}\n", -1)
}

func TestAVideoIsNotHeldForItsBlankStart(t *testing.T) {
	w := newWorld(t, openRules, nil, agentRules(t, "mcp: {deny: [drop]}"))
	streams(t, w, "/clip.mp4", "video/mp4", "\x00\x00\x00\x20ftypisom"+strings.Repeat("x", 64<<10), 32<<20)
}
