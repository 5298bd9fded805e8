package agent

import (
	"cmp"
	"slices"
	"strings"
)

// mediaTokens is the estimate for an image or a file, whose size says little about its cost.
const mediaTokens = 1500

// request is what a call to a model asks for.
type request struct {
	api       string
	models    []string // the first is the one that is asked; others may stand in or advise
	remote    []remoteTool
	results   []toolResult
	prompt    value // the last message
	size      int   // of the text that the model reads
	continues bool  // it builds on what the provider has kept
}

type toolResult struct {
	id      string
	content value
}

func readRequest(route Route, body object) *request {
	r := &request{api: route.api, size: len(body.raw)}
	model := body.word("model")
	if r.models = []string{cmp.Or(model, route.deployment)}; model != "" && route.deployment != "" {
		r.models = append(r.models, route.deployment)
	}
	for _, name := range []string{"fallbacks", "models"} {
		for other := range body.get(name).items() {
			if r.models = append(r.models, cmp.Or(other.text(), other.object().word("model"))); len(r.models) > maxRemote {
				body.doubtf("it names more than %d models", maxRemote)
				break
			}
		}
	}
	r.continues = body.get("previous_response_id").present() || body.get("conversation").present() || body.get("thread").present()
	r.readTools(body.get("tools"), 0)
	r.readOptions(body)
	r.prompt = body.get("prompt")
	for _, name := range []string{"system", "instructions", "messages", "input"} {
		for message := range body.get(name).items() {
			r.readContent(message, 0)
			r.prompt = message
		}
	}
	for _, variable := range body.child("prompt").child("variables").members {
		r.readContent(variable.value, 0)
	}
	return r
}

// readContent takes in a message, or a part of one.
func (r *request) readContent(v value, depth int) {
	if depth > maxDepth/8 {
		v.doubtf("a message nests more than %d deep", maxDepth/8)
		return
	}
	if v.is('[') {
		for item := range v.parts {
			r.readContent(item, depth+1)
		}
		return
	}
	part := v.object()
	if len(part.members) == 0 {
		return
	}
	kind := part.word("type")
	switch {
	case kind == "tool_result":
		r.addResult(part.word("tool_use_id"), part.get("content"))
	case strings.HasSuffix(kind, "_call_output"):
		r.addResult(cmp.Or(part.word("call_id"), part.word("id")), part.get("output"))
	case part.word("role") == "tool":
		r.addResult(part.word("tool_call_id"), part.get("content"))
	}
	// These only repeat what a remote server has offered.
	if kind != "mcp_list_tools" && kind != "mcp_tool_listing" {
		r.readTools(part.get("tools"), 0)
	}
	r.readTools(part.child("tool").get("definition"), 0)
	for _, name := range []string{"image_url", "file_url", "audio_url", "video_url", "document_url", "file_data", "file_id"} {
		link := part.get(name)
		if link.is('{') {
			link = link.object().get("url")
		}
		r.readLink(link, strings.HasSuffix(name, "_url"))
	}
	if source := part.child("source"); len(source.members) > 0 {
		if r.readLink(source.get("url"), true); source.word("type") == "base64" {
			r.discount(source.get("data"))
		}
	}
	for _, name := range []string{"content", "output", "source", "file"} {
		r.readContent(part.get(name), depth+1)
	}
}

func (r *request) addResult(id string, content value) {
	if id != "" {
		if len(r.results) == maxRecent { // more would not be remembered, and be logged each turn
			r.results = slices.Delete(r.results, 0, maxRecent/2)
		}
		r.results = append(r.results, toolResult{id, content})
	}
}

// readLink takes in a field that holds a URL, or, unless certain, may hold data or an id instead.
func (r *request) readLink(link value, certain bool) {
	if !link.present() {
		return
	}
	text := link.text()
	if len(text) >= 5 && strings.EqualFold(text[:5], "data:") || !certain && !strings.Contains(text, ":") {
		r.discount(link)
	} else if text != "" || !link.is('"') {
		r.addRemote(remoteTool{kind: "url", hosts: []string{hostOf(link)}})
	}
}

func (r *request) discount(media value) { r.size -= max(0, len(media.raw)-mediaTokens*bytesPerToken) }

// mostOutput returns how many tokens the answer is likely to have at most.
func mostOutput(api string, body object) uint64 {
	if api == openAIEmbeddings {
		return 0
	}
	bound := max(body.get("max_tokens").count(), body.get("max_output_tokens").count(), body.get("max_completion_tokens").count())
	return cmp.Or(bound, usualOutput) * min(max(body.get("n").count(), 1), 128)
}
