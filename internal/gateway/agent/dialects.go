package agent

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/plain"
)

// index spells a position the same way however the stream does.
func index(v value) string { return strconv.FormatUint(v.count(), 10) }

// spelled returns arguments that should be JSON within a string, and may be JSON itself.
func spelled(v value) string {
	if v.is('"') || !v.present() {
		return v.text()
	}
	return string(v.raw)
}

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

func (m *modelCall) readOpenAIUsage(usage object, input, output string) {
	if !usage.has(input, output) {
		return
	}
	d := &m.details
	d.InputTokens, d.OutputTokens = usage.get(input).count(), usage.get(output).count()
	d.CachedTokens = usage.child(input + "_details").get("cached_tokens").count()
	m.counted = true
}

// readChat takes in a chunk of Chat Completions, or a whole answer.
func (m *modelCall) readChat(e object) (drop bool, _ *Denial) {
	m.identify(e)
	if e.get("error").present() {
		m.stopped("error")
	}
	drop = m.hideUsage && e.get("usage").present()
	for item := range e.get("choices").items() {
		choice := item.object()
		prefix, whole := index(choice.get("index"))+"/", choice.has("message")
		drop, m.counted = false, false // a count that comes before the end is not the last
		m.say(choice.get("text").text())
		for _, name := range []string{"delta", "message"} {
			if d := m.readChatMessage(prefix, choice.child(name), name == "message"); d != nil {
				return false, d
			}
		}
		why := choice.get("finish_reason").text()
		if m.stopped(why); why != "" || whole {
			if d := m.closeDrafts(func(d *draft) bool { return strings.HasPrefix(d.key, prefix) }); d != nil {
				return false, d
			}
		}
	}
	m.readOpenAIUsage(e.child("usage"), "prompt_tokens", "completion_tokens")
	return drop, nil
}

func (m *modelCall) readChatMessage(prefix string, message object, whole bool) *Denial {
	m.say(message.get("content").text())
	m.said += len(message.get("reasoning_content").raw)
	for item := range message.get("tool_calls").items() {
		call := item.object()
		key, function := prefix+index(call.get("index")), call.child("function")
		piece, freeform := spelled(function.get("arguments")), false
		if custom := call.child("custom"); custom.present() {
			if function.present() {
				call.doubtf("a tool call is of two kinds")
			}
			function, piece, freeform = custom, spelled(custom.get("input")), true
		}
		if d := m.readChatCall(&draft{key: key, id: call.word("id"), name: function.word("name"), freeform: freeform}, piece, whole); d != nil {
			return d
		}
	}
	if old := message.child("function_call"); old.present() {
		return m.readChatCall(&draft{key: prefix, name: old.word("name")}, spelled(old.get("arguments")), whole)
	}
	return nil
}

func (m *modelCall) readChatCall(next *draft, piece string, whole bool) *Denial {
	d := m.findDraft(next.key)
	switch {
	case d == nil || whole || next.id != "" && d.id != "" && next.id != d.id && next.name != "": // some servers give each call the index 0
		if denial := m.openDraft(next); denial != nil {
			return denial
		}
		d = next
	case next.name != "" && d.name != "" && next.name != d.name: // clients differ on whether it is added or replaces
		if denial := m.lost("a tool call changes its name"); denial != nil {
			return denial
		}
		d.name = clip(d.name+next.name, maxName+margin)
	default:
		d.id, d.name = cmp.Or(d.id, clip(next.id, maxName+margin)), cmp.Or(d.name, clip(next.name, maxName+margin))
	}
	return m.extend(d, piece)
}

// readResponses takes in an event of the Responses API, or a whole answer.
func (m *modelCall) readResponses(e object) *Denial {
	key := index(e.get("output_index"))
	switch kind := e.word("type"); kind {
	case "response.output_item.added", "response.output_item.done":
		return m.readItem(key, e.child("item"), kind == "response.output_item.done")
	case "response.function_call_arguments.delta", "response.custom_tool_call_input.delta":
		return m.extend(m.findDraft(key), e.word("delta"))
	case "response.function_call_arguments.done", "response.custom_tool_call_input.done":
		d := m.findDraft(key)
		if d == nil {
			return m.lost("it has arguments for a tool call that is not under way")
		}
		return m.restate(d, cmp.Or(spelled(e.get("arguments")), spelled(e.get("input"))))
	case "response.output_text.delta":
		m.say(e.get("delta").text())
	case "error":
		m.stopped("error")
	case "":
		m.over = e.has("output", "usage")
		return m.readResponse(e)
	default:
		m.said += len(e.get("delta").raw)
		m.over = kind == "response.completed" || kind == "response.incomplete" || kind == "response.failed"
		if m.over {
			m.stopped(strings.TrimPrefix(kind, "response."))
		}
		return m.readResponse(e.child("response"))
	}
	return nil
}

func (m *modelCall) readResponse(response object) *Denial {
	if m.identify(response); m.over {
		m.stopped(cmp.Or(response.child("incomplete_details").get("reason").text(), response.get("status").text()))
		m.readOpenAIUsage(response.child("usage"), "input_tokens", "output_tokens")
	}
	for item := range response.get("output").items() {
		if d := m.readItem("", item.object(), true); d != nil {
			return d
		}
	}
	return nil
}

// restate takes in a call's arguments in full. A client may go by them or by the pieces, so both are judged.
func (m *modelCall) restate(d *draft, arguments string) *Denial {
	if len(d.arguments) > 0 && m.reviewed {
		if denial := m.judgeDraft(d); denial != nil {
			return denial
		}
	}
	if arguments != "" {
		m.said += max(0, len(arguments)-len(d.arguments))
		d.arguments = []byte(arguments)
	}
	return m.judgeDraft(d)
}

func (m *modelCall) readItem(key string, item object, done bool) *Denial {
	kind := item.word("type")
	if kind == "message" && done && (m.said == 0 || m.rules.StoreText && len(m.reply) == 0) {
		m.say(textOf(item.value, MaxMessage))
	}
	tool, isCall := strings.CutSuffix(kind, "_call")
	if !isCall {
		return nil
	}
	next := &draft{key: key, id: cmp.Or(item.word("call_id"), item.word("id")), name: cmp.Or(item.word("name"), tool), freeform: tool == "custom_tool"}
	switch tool {
	case "web_search", "file_search", "code_interpreter", "image_generation", "mcp", "clock":
		next.remote = true
	case "shell":
		next.remote = item.child("environment").word("type") == "container_reference"
	case "tool_search", "video_read", "video_metadata":
		next.remote = item.word("execution") == "server"
	}
	var arguments string
	for _, name := range []string{"arguments", "input", "action", "actions", "operation", "queries", "code"} {
		if text := spelled(item.get(name)); text != "" && (arguments != "" || name == "input" && tool == "function") && !next.remote {
			item.doubtf("a tool call has arguments in two places")
		} else if text != "" {
			arguments = text
		}
	}
	d := m.findDraft(key)
	if !done || d == nil || d.name != next.name || d.id != next.id {
		if denial := m.openDraft(next); denial != nil {
			return denial
		}
		d = next
	}
	if done {
		if denial := m.restate(d, arguments); denial != nil {
			return denial
		}
		return m.closeDraft(key)
	}
	if tool == "function" || d.freeform { // the others' are no text that pieces go on with
		return m.extend(d, arguments)
	}
	return nil
}

// failure returns the messages with which the API's own server would end an answer. A stream gets
// each as an event of its type; a plain answer is the first.
func failure(api string, d *Denial, extra map[string]any) (messages [][]byte) {
	text := plain.Text(d.Error())
	details := map[string]any{"type": "permission_error", "code": "zariba_denied", "message": text}
	all := []map[string]any{{"type": "error", "error": details}}
	if api == openAIResponses {
		all[0]["code"], all[0]["message"] = details["code"], text
		// This code tells a client that the same call would fail again.
		failed := map[string]any{"object": "response", "status": "failed", "output": []any{}, "error": map[string]any{"code": "invalid_prompt", "message": text}}
		all = append(all, map[string]any{"type": "response.failed", "response": failed})
	}
	for _, message := range all {
		for name, v := range extra {
			message[name] = v
		}
		encoded, _ := json.Marshal(message) // it holds only strings and numbers
		messages = append(messages, encoded)
	}
	return messages
}

func failureEvents(api string, d *Denial) []byte {
	text := []byte("\n\n") // in case the last event has not had its blank line
	for i, message := range failure(api, d, nil) {
		if api == anthropicMessages || api == openAIResponses {
			text = fmt.Appendf(text, "event: %s\n", []string{"error", "response.failed"}[i])
		}
		text = fmt.Appendf(text, "data: %s\n\n", message)
	}
	return text
}
