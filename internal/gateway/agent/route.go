package agent

import (
	"net/http"
	"slices"
	"strconv"
	"strings"
)

// The APIs, as model.call names them.
const (
	anthropicMessages = "anthropic-messages"
	openAIChat        = "openai-chat"
	openAIResponses   = "openai-responses"
	openAICompletions = "openai-completions"
	openAIEmbeddings  = "openai-embeddings"
)

// Route is what a request's path says that it may be. The body decides whether it is.
type Route struct {
	api        string
	free       bool   // it only counts tokens
	batch      bool   // it queues calls whose answers are fetched later
	deployment string // the path picks the model, as at Azure
	ambiguous  bool   // it can also be read as the path of another API
	provider   bool   // the host is Anthropic's or OpenAI's own
	service    string // the first segment after the version
}

// Model reports whether the path is that of a model's API.
func (r Route) Model() bool { return r.api != "" || r.batch }

// Socket reports whether a WebSocket on the path would carry the Responses API.
func (r Route) Socket() bool { return r.api == openAIResponses || r.ambiguous }

var endings = []struct {
	path string
	Route
}{
	{"/messages", Route{api: anthropicMessages}},
	{"/messages/count_tokens", Route{api: anthropicMessages, free: true}},
	{"/messages/batches", Route{api: anthropicMessages, batch: true}},
	{"/batches", Route{batch: true}},
	{"/chat/completions", Route{api: openAIChat}},
	{"/completions", Route{api: openAICompletions}},
	{"/embeddings", Route{api: openAIEmbeddings}},
	{"/responses", Route{api: openAIResponses}},
	{"/responses/compact", Route{api: openAIResponses}},
	{"/responses/input_tokens", Route{api: openAIResponses, free: true}},
}

// Find returns the route of a path under any prefix, however a server may normalise it.
func Find(host, path string) Route {
	route := find(host, path)
	if !strings.ContainsAny(path, "%;") {
		return route
	}
	once := unescape(path)
	for _, decoded := range []string{path, once, unescape(unescape(once))} {
		// Servers differ on which of these end the path.
		for _, reading := range []string{decoded, before(decoded, "?#\x00"), before(decoded, "?#\x00;")} {
			switch other := find(host, reading); {
			case !route.Model() && (other.Model() || reading == once):
				route = other
			case other.Model() && (other.api != route.api || other.free != route.free || other.batch != route.batch):
				route.ambiguous = true
			}
		}
	}
	return route
}

func find(host, path string) (r Route) {
	var segments []string
	for segment := range strings.FieldsFuncSeq(strings.ToLower(path), func(c rune) bool { return c == '/' || c == '\\' }) {
		if segment = strings.TrimSpace(before(segment, ";")); segment == ".." {
			segments = segments[:max(0, len(segments)-1)]
		} else if segment != "." && segment != "" {
			segments = append(segments, segment)
		}
	}
	clean := strings.TrimRight(strings.TrimSuffix("/"+strings.Join(segments, "/"), ".json"), ".")
	for _, ending := range endings {
		if strings.HasSuffix(clean, ending.path) {
			r = ending.Route
			break
		}
	}
	if i := slices.Index(segments, "deployments"); i >= 0 && i+2 < len(segments) && r.api != "" {
		r.deployment = segments[i+1]
	}
	r.provider = host == "api.anthropic.com" || host == "api.openai.com" || strings.HasSuffix(host, ".api.openai.com")
	if r.provider && len(segments) > 1 && segments[len(segments)-1] != "cancel" && segments[0] == "v1" {
		r.service = segments[1]
	}
	return r
}

func before(s, stops string) string {
	if i := strings.IndexAny(s, stops); i >= 0 {
		return s[:i]
	}
	return s
}

// unescape decodes the escapes that are valid, and leaves the others.
func unescape(path string) string {
	if !strings.Contains(path, "%") {
		return path
	}
	var out []byte
	for i := 0; i < len(path); i++ {
		c := path[i]
		if c == '%' && i+2 < len(path) {
			if code, err := strconv.ParseUint(path[i+1:i+3], 16, 8); err == nil {
				c, i = byte(code), i+2
			}
		}
		out = append(out, c)
	}
	return string(out)
}

// isCall tells a call to a model from a request to some other API with a like path.
func (r Route) isCall(body object) bool {
	named := body.has("model", "models") || r.deployment != "" || r.provider
	if r.ambiguous {
		return named || body.has("messages", "input", "requests", "input_file_id")
	}
	switch r.api {
	case anthropicMessages:
		if r.batch {
			return body.has("requests") && (r.provider || mentions(body.raw, "model"))
		}
		return body.has("messages") && (named || body.has("max_tokens", "tools", "mcp_servers")) || r.provider
	case openAIChat:
		return named || body.has("messages")
	case openAICompletions:
		return named && body.has("prompt", "messages") || r.provider
	case openAIEmbeddings:
		return named && body.has("input")
	case openAIResponses:
		return named && (r.provider || body.has("input", "instructions", "tools", "prompt", "conversation")) ||
			body.has("previous_response_id") || body.has("input") && body.has("tools")
	}
	return r.batch && body.has("input_file_id")
}

// LooksLikeMCP reports whether a request with a body has the head that an MCP client sends.
func LooksLikeMCP(header http.Header, path, query string) bool {
	return header["Mcp-Protocol-Version"] != nil || header["Mcp-Session-Id"] != nil || header["Mcp-Method"] != nil ||
		AcceptsEvents(header) || strings.HasSuffix(strings.TrimSuffix(path, "/"), "/mcp") ||
		strings.Contains(path, "/message") && strings.Contains(query, "session")
}

// AcceptsEvents reports whether a request asks for server-sent events.
func AcceptsEvents(header http.Header) bool {
	return slices.ContainsFunc(header["Accept"], func(v string) bool { return strings.Contains(v, "text/event-stream") })
}
