package agent

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

const (
	boundedRequest = `{"model":"m","messages":[],"max_tokens":50}`
	costs60        = `{"choices":[],"usage":{"prompt_tokens":10,"completion_tokens":50}}`
)

func TestCallsAtOnceOverrunTheLimitNoMoreThanOneDoes(t *testing.T) {
	f := newFixture(t, "limits: {tokens: 200}")
	var admitted atomic.Int32
	var calls sync.WaitGroup
	for range 50 {
		calls.Go(func() {
			if call, _ := f.exchange(chat).Open([]byte(boundedRequest), true); call != nil {
				admitted.Add(1)
				_, _ = answer(call, costs60)
			}
		})
	}
	calls.Wait()
	story := f.story()
	same(t, fmt.Sprint(admitted.Load(), strings.Count(story, "model.call deny"), strings.Count(story, "sandbox.limit")), "4 46 1")
	f.watch.SetRules(policy.Models{Tokens: 240})
	f.expect([][3]string{{chat, boundedRequest, "limits.tokens: the sandbox has used 240"}, {messages + "/count_tokens", boundedRequest, "unread"}})
	f.watch.SetRules(policy.Models{Tokens: 241})
	f.expect([][3]string{{chat, boundedRequest, "call"}})
}

func TestACallWaitsForThoseThatMayUseTheRest(t *testing.T) {
	f := newFixture(t, "limits: {tokens: 55}")
	first, impatient := f.open(chat, boundedRequest), f.exchange(chat)
	var cancel context.CancelFunc
	impatient.Context, cancel = context.WithCancel(t.Context())
	cancel()
	_, d := impatient.Open([]byte(boundedRequest), true)
	holds(t, "the second call", fmt.Sprint(d), "the calls in flight")
	go func() {
		first.Refused(429)
		first.End(true)
	}()
	f.expect([][3]string{{chat, boundedRequest, "call"}})
	same(t, f.story(), "model.call deny 0/0/0\nmodel.call allow http-429 0/0/0")
}

func TestWorkCannotGoUncounted(t *testing.T) {
	const streamed = `{"model":"m", "stream":true,"stream_options":{"include_usage":false,"a":1}}`
	text, f := `{"choices":[{"delta":{"content":"12345678"}}]}`, newFixture(t, "limits: {tokens: 1000}")
	call := f.open(chat, streamed)
	same(t, string(call.Body), `{"model":"m","stream":true,"stream_options":{"a":1,"include_usage":true}}`)
	got, err := answer(call, events(text, costs60, "[DONE]"))
	same(t, fmt.Sprint(got, " ", err), events(text)+"\n"+events("[DONE]")+" <nil>")
	same(t, f.story(), "model.call allow 10/0/50")

	call = f.open(chat, streamed)
	_, _ = call.Answer(new(strings.Builder)).Write([]byte(events(text)))
	call.End(true)
	same(t, f.story(), "model.call allow 19/0/2 estimated")

	_, _ = answer(f.open(chat, streamed), events(text, `{"usage":{"prompt_tokens":30}}`))
	same(t, f.story(), "model.call allow 30/0/2 estimated")

	x := f.exchange(chat)
	var hangUp context.CancelFunc
	x.Context, hangUp = context.WithCancel(t.Context())
	call, _ = x.Open([]byte(boundedRequest), true)
	hangUp()
	call.End(true)
	same(t, f.story(), "model.call allow 11/0/50 estimated")

	const background, batch = `{"model":"m","input":"","background":true}`, `{"requests":[{"params":{"model":"m"}}]}`
	f.expect([][3]string{{responses, background, ruleTokens}, {messages + "/batches", batch, ruleTokens}, {chat, `{"model":"m","stream":1}`, ruleUnjudged}})
	f = newFixture(t, "")
	f.expect([][3]string{{responses, background, "call"}, {messages + "/batches", batch, "unread"}})
	same(t, string(f.open(chat, streamed).Body), "")
}
