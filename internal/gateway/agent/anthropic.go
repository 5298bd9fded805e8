package agent

import (
	"cmp"
	"strings"
)

// readAnthropic takes in an event of the Messages API, or a whole answer.
func (m *modelCall) readAnthropic(e object) *Denial {
	key := index(e.get("index"))
	switch e.word("type") {
	case "message_start":
		return m.readMessage(e.child("message"), false)
	case "content_block_start":
		return m.readBlock(key, e.child("content_block"))
	case "content_block_delta":
		delta := e.child("delta")
		m.say(delta.get("text").text())
		m.said += len(delta.get("thinking").raw)
		if piece := delta.word("partial_json"); piece != "" {
			return m.extend(m.findDraft(key), piece)
		}
	case "content_block_stop":
		return m.closeDraft(key)
	case "message_delta":
		m.stopped(e.child("delta").get("stop_reason").text())
		m.readAnthropicUsage(e.child("usage"), true)
	case "message_stop":
		m.over = true
	case "error":
		m.stopped("error")
	default:
		if e.has("content") {
			m.over = true
			return m.readMessage(e, true)
		}
		if e.has("content_block", "delta", "message") && !e.has("type") { // a client may go by the event's name
			return m.lost("an event has no type")
		}
	}
	return nil
}

func (m *modelCall) readMessage(message object, whole bool) *Denial {
	m.identify(message)
	m.stopped(message.get("stop_reason").text())
	m.readAnthropicUsage(message.child("usage"), whole)
	for block := range message.get("content").items() {
		if d := cmp.Or(m.readBlock("", block.object()), m.closeDraft("")); d != nil {
			return d
		}
	}
	return nil
}

func (m *modelCall) readBlock(key string, block object) *Denial {
	kind := block.word("type")
	m.say(block.get("text").text())
	if !strings.HasSuffix(kind, "tool_use") {
		return nil
	}
	d := &draft{key: key, id: block.word("id"), name: block.word("name"), remote: kind != "tool_use"}
	if denial := m.openDraft(d); denial != nil {
		return denial
	}
	// In a stream the input is empty here. If it is not, pieces that follow would replace it.
	if input := block.get("input"); len(input.object().members) > 0 || input.present() && !input.is('{') {
		whole := *d
		whole.arguments, m.said = input.raw, m.said+len(input.raw)
		if denial := m.judgeDraft(&whole); denial != nil {
			return denial
		}
		m.drafts = m.drafts[:max(0, len(m.drafts)-1)]
	}
	return nil
}

// readAnthropicUsage takes in counts that are cumulative, and leave the cached tokens out of the input.
func (m *modelCall) readAnthropicUsage(usage object, final bool) {
	d := &m.details
	m.cache.fresh = max(m.cache.fresh, usage.get("input_tokens").count())
	m.cache.written = max(m.cache.written, usage.get("cache_creation_input_tokens").count())
	d.CachedTokens = max(d.CachedTokens, usage.get("cache_read_input_tokens").count())
	d.InputTokens = max(d.InputTokens, m.cache.fresh+m.cache.written+d.CachedTokens)
	d.OutputTokens = max(d.OutputTokens, usage.get("output_tokens").count())
	// Compaction and advice are paid for, and are only in the list.
	var in, out uint64
	for item := range usage.get("iterations").items() {
		step := item.object()
		in += step.get("input_tokens").count() + step.get("cache_creation_input_tokens").count() + step.get("cache_read_input_tokens").count()
		out += step.get("output_tokens").count()
	}
	d.InputTokens, d.OutputTokens = max(d.InputTokens, min(in, 1<<42)), max(d.OutputTokens, min(out, 1<<42))
	m.counted = m.counted || final && usage.has("output_tokens")
}
