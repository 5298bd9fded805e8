package agent

import (
	"cmp"
	"strings"
)

// readResponses takes in an event of the Responses API, or a whole answer.
func (m *modelCall) readResponses(e object) *Denial {
	key := index(e.get("output_index"))
	switch kind := e.word("type"); kind {
	case "response.output_item.added", "response.output_item.done":
		return m.readItem(key, e.child("item"), kind == "response.output_item.done")
	case "response.function_call_arguments.delta", "response.custom_tool_call_input.delta":
		if m.findDraft(key) == nil && m.reviewed { // the item that ends it will say what it is
			if d := m.openDraft(&draft{key: key}); d != nil {
				return d
			}
		}
		return m.extend(m.findDraft(key), e.word("delta"))
	case "response.function_call_arguments.done", "response.custom_tool_call_input.done":
		d, arguments := m.findDraft(key), cmp.Or(spelled(e.get("arguments")), spelled(e.get("input")))
		if d != nil && d.name != "" {
			return m.restate(d, arguments)
		}
		if d == nil || string(d.arguments) != arguments {
			return m.lost("it has arguments for a tool call that is not under way")
		}
	case "response.output_text.delta":
		m.say(e.get("delta").text())
	case "error":
		m.stopped("error")
	case "":
		if m.over = e.has("output", "usage"); e.has("item", "response", "delta") {
			return m.lost("an event has no type")
		}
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
	if len(d.arguments) > 0 && m.reviewed && !d.remote {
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
	if d != nil && d.name == "" {
		d.id, d.name, d.remote, d.freeform = next.id, next.name, next.remote, next.freeform
	}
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
