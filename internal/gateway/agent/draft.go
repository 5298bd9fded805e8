package agent

import (
	"slices"
	"strconv"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/event"
)

const (
	maxDrafts = 256  // tool calls that are under way in one answer
	maxCalls  = 4096 // in one answer, or in one batch for an MCP server
)

// draft is a tool call in a model's answer, whose arguments may still be coming.
type draft struct {
	key       string // by which the stream refers to it
	id, name  string
	remote    bool // the provider runs it
	freeform  bool // its arguments are text, not JSON
	arguments []byte
	nesting   nesting
	closed    bool // its arguments have been whole once
}

func (m *modelCall) findDraft(key string) *draft {
	if i := slices.IndexFunc(m.drafts, func(d *draft) bool { return d.key == key }); i >= 0 {
		return m.drafts[i]
	}
	return nil
}

func (m *modelCall) openDraft(d *draft) *Denial {
	if denial := m.closeDraft(d.key); denial != nil {
		return denial
	}
	if len(m.drafts) == maxDrafts {
		return m.lost("it has too many tool calls under way")
	}
	d.key, d.id, d.name = clip(d.key, maxName), clip(d.id, maxName+margin), clip(d.name, maxName+margin)
	m.drafts = append(m.drafts, d)
	return nil
}

// lost ends an answer that has to be judged and cannot be.
func (m *modelCall) lost(why string) *Denial {
	if m.reviewed {
		return unjudged("the model's answer cannot be judged: %s", why)
	}
	return nil
}

// extend adds to a call's arguments. If the call is not being held, it is logged as soon as they are whole.
func (m *modelCall) extend(d *draft, piece string) *Denial {
	m.said += len(piece)
	if d == nil {
		return m.lost("it has arguments for a tool call that is not under way")
	}
	if len(d.arguments)+len(piece) > maxArguments {
		d.closed = true
		return m.lost("the arguments of a tool call are too long")
	}
	start := len(d.arguments)
	d.arguments = append(d.arguments, piece...)
	if m.reviewed || d.freeform || d.closed {
		return nil
	}
	if _, d.closed = d.nesting.scan(d.arguments[start:]); d.closed {
		return m.judgeDraft(d)
	}
	return nil
}

func (m *modelCall) closeDraft(key string) *Denial {
	return m.closeDrafts(func(d *draft) bool { return d.key == key })
}

func (m *modelCall) closeDrafts(which func(*draft) bool) *Denial {
	for _, d := range m.drafts {
		if which(d) {
			if denial := m.judgeDraft(d); denial != nil {
				return denial
			}
		}
	}
	m.drafts = slices.DeleteFunc(m.drafts, which)
	return nil
}

// judgeDraft logs a call and has it reviewed, unless the answer only repeats it.
func (m *modelCall) judgeDraft(d *draft) *Denial {
	text := string(d.arguments)
	if !d.freeform {
		if text = strings.Trim(text, space); text == "" {
			text = "{}"
		}
	}
	key := digestOf(d.id, d.name, text)
	if d.remote { // its details fill in as it runs
		key = digestOf(d.id, d.name)
	} else if d.name == "" && m.reviewed {
		return m.lost("a tool call has no name")
	}
	if m.judged[key] {
		return nil
	}
	if len(m.judged) == maxCalls {
		return m.lost("it has too many tool calls")
	}
	if m.judged == nil {
		m.judged = map[digest]bool{}
	}
	m.judged[key] = true
	call := toolCall{Tool: event.Tool{Call: m.details.Call, Source: sourceModel, ID: d.id, Name: d.name}, text: text, freeform: d.freeform}
	if d.remote {
		call.Source = sourceProvider
	} else if m.reviewed {
		m.pause()
	}
	m.x.Watch.results.take(digestOf(m.x.Host, d.id)) // some models use an id again
	denial := m.x.judgeTool(&call, m.x.Rule, nil)
	if denial == nil && m.x.Recheck() != nil {
		denial = unjudged("the request has been stopped")
	}
	return denial
}

// index spells a position the same way however the stream does.
func index(v value) string { return strconv.FormatUint(v.count(), 10) }

// spelled returns arguments that should be JSON within a string, and may be JSON itself.
func spelled(v value) string {
	if v.is('"') || !v.present() {
		return v.text()
	}
	return string(v.raw)
}
