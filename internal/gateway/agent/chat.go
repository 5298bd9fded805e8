package agent

import (
	"cmp"
	"strings"
)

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
