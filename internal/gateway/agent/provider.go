package agent

import (
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

// maxRemote bounds the distinct provider's tools and URLs of one request, and the hosts and tools of each.
const maxRemote = 4096

// remoteTool is something that a request asks the provider to do on its own side.
type remoteTool struct {
	kind   string   // as the request has it
	hosts  []string // that it reaches; nil if it may reach any
	domain bool     // their subdomains too
	except []string // domains that it does not reach
	tools  []string // of a remote MCP server; nil if it may call any
}

var dated = regexp.MustCompile(`(_preview)?(_\d{8}|_\d{4}_\d\d_\d\d)?$`)

// family is a tool's type without its version.
func family(kind string) string { return dated.ReplaceAllString(kind, "") }

// runsInClient reports whether the provider only describes the tool to the model, and leaves its calls to the agent.
func runsInClient(api string, tool object) bool {
	switch kind := tool.word("type"); family(kind) {
	case "":
		return kind == "" && tool.has("name", "function")
	case "function", "custom", "namespace", "local_shell", "apply_patch", "computer", "computer_use":
		return true
	case "bash", "text_editor", "memory", "computer_toolset", "browser_toolset", "wait":
		return api == anthropicMessages
	case "shell":
		environment := tool.child("environment")
		return !environment.present() || environment.word("type") == "local"
	case "tool_search", "video_read":
		return tool.word("execution") == "client"
	case "mcp_toolset": // it configures an entry of mcp_servers, which is judged
		return !tool.has("url", "server_url")
	}
	return false
}

func (r *request) readTools(list value, depth int) {
	if depth > maxDepth/8 {
		list.doubtf("tools nest more than %d deep", maxDepth/8)
		return
	}
	for item := range list.items() {
		tool := item.object()
		if r.readTools(tool.get("tools"), depth+1); runsInClient(r.api, tool) {
			continue
		}
		remote := remoteTool{kind: tool.word("type"), domain: true, except: words(tool.get("blocked_domains"))}
		if remote.kind == "" {
			remote.kind = "untyped"
		}
		if model := tool.word("model"); model != "" && len(r.remote) <= maxRemote {
			r.models = append(r.models, model)
		}
		switch family(remote.kind) {
		case "mcp":
			remote = remoteServer(tool.get("server_url"), tool.get("allowed_tools"))
		case "web_fetch", "web_search":
			if r.api == anthropicMessages {
				remote.hosts = domains(tool.get("allowed_domains"))
			} else {
				remote.hosts, remote.except = domains(tool.child("filters").get("allowed_domains")), nil
			}
		default:
			remote.hosts = nil
			for _, holder := range []string{"container", "environment"} {
				remote.hosts = append(remote.hosts, domains(tool.child(holder).child("network_policy").get("allowed_domains"))...)
			}
		}
		r.addRemote(remote)
	}
}

// readOptions finds the provider's tools that are not in a list of tools.
func (r *request) readOptions(body object) {
	for item := range body.get("mcp_servers").items() {
		server := item.object()
		r.addRemote(remoteServer(server.get("url"), server.child("tool_configuration").get("allowed_tools")))
	}
	for _, option := range [][2]string{
		{"web_search_options", "web_search"}, {"search_parameters", "web_search"}, {"container", "code_execution"},
		{"plugins", "plugins"}, {"data_sources", "data_sources"},
	} {
		if v := body.get(option[0]); v.present() && string(v.raw) != "[]" {
			r.addRemote(remoteTool{kind: option[1]})
		}
	}
	if r.api == openAIResponses && body.get("prompt").present() { // a stored prompt brings its own tools
		r.addRemote(remoteTool{kind: "prompt"})
	}
	for _, model := range r.models {
		if model = strings.ToLower(model); strings.Contains(model, "-search-") || strings.HasSuffix(model, ":online") {
			r.addRemote(remoteTool{kind: "web_search"})
		}
	}
}

func remoteServer(address, allowed value) remoteTool {
	remote := remoteTool{kind: "mcp"}
	if address.present() { // else it is one of the provider's connectors
		remote.hosts = []string{hostOf(address)}
	}
	if allowed.is('{') {
		allowed = allowed.object().get("tool_names")
	}
	remote.tools = words(allowed)
	return remote
}

func (r *request) addRemote(tool remoteTool) {
	if len(r.remote) > maxRemote { // judge refuses that many
		return
	}
	r.remote = append(r.remote, tool)
}

func words(list value) (all []string) {
	for item := range list.items() {
		if len(all) == maxRemote || !item.is('"') {
			list.doubtf("a list of names has something else in it, or more than %d", maxRemote)
			break
		}
		all = append(all, item.text())
	}
	return all
}

func domains(list value) []string {
	all := words(list)
	for i, domain := range all {
		host, err := policy.NormalizeHost(before(strings.TrimPrefix(domain, "*."), "/"))
		if err != nil {
			list.doubtf("%.80q is not a domain", domain)
		}
		all[i] = host
	}
	return all
}

// hostOf returns the host of a URL that every parser reads alike.
func hostOf(link value) string {
	text := link.text()
	u, err := url.Parse(before(text, "?#"))
	if err != nil || u.User != nil || strings.Contains(u.Host, `\`) {
		link.doubtf("a URL for the provider is malformed or has credentials")
		return ""
	}
	host, err := policy.NormalizeHost(u.Hostname())
	if err != nil {
		link.doubtf("a URL for the provider has no valid host")
	}
	return host
}

func (x *Exchange) judgeRemote(rules *policy.Models, tool remoteTool) *Denial {
	name := family(tool.kind)
	_, named := rules.ProviderTools.Match(name)
	if _, exact := rules.ProviderTools.Match(tool.kind); !named && !exact {
		return deny(ruleProvider, "the request asks the provider to run %.64q, which reaches past the network rules; to allow that, set models: {provider_tools: [%.64s]} in the policy%s", tool.kind, name, x.advice(name))
	}
	network := x.Network()
	if d := network.DecidePublished(); !d.Allowed {
		return deny(d.Rule, "a provider's tool such as %.64q is never trusted, and %s", tool.kind, d.Reason)
	}
	if tool.hosts == nil {
		if d := network.DecideAnyHost(name == "web_fetch", tool.except); !d.Allowed {
			return deny(d.Rule, "the provider's tool %.64q could reach any host unless it has allowed_domains, and %s", tool.kind, d.Reason)
		}
	}
	for _, host := range tool.hosts {
		if d := network.DecideRemote(host, tool.domain); !d.Allowed {
			return deny(d.Rule, "the provider would reach %s, and %s", host, d.Reason)
		}
	}
	if name == "mcp" && tool.tools == nil && x.Watch.RestrictsMCP() {
		return deny(ruleMCP, "the policy restricts MCP tools, so a server that the provider calls needs a list of allowed_tools")
	}
	for _, name := range tool.tools {
		if _, d := judgeMCPName(rules, name); d != nil {
			return d
		}
	}
	return nil
}

func (x *Exchange) advice(tool string) string {
	if tool == "web_search" && strings.HasPrefix(x.Header.Get("User-Agent"), "codex") {
		return `, or run Codex with -c 'web_search="disabled"'`
	}
	return ""
}

// Of a provider's other services, the first keep or run tools, and the second use no model.
var (
	hostedServices = []string{
		"agents", "assistants", "chatkit", "containers", "conversations", "deployments", "dreams", "evals", "live", "realtime", "sessions", "threads",
	}
	freeServices = []string{"files", "uploads", "models", "moderations", "oauth", "organization", "organizations", "skills", "vaults"}
)

// JudgeService judges a request that starts work at Anthropic or OpenAI in an API whose bodies are not read.
func (x *Exchange) JudgeService() *Denial {
	service, rules := x.Route.service, x.Watch.current()
	if service == "" || x.Route.Model() || slices.Contains(freeServices, service) {
		return nil
	}
	if slices.Contains(hostedServices, service) {
		if d := x.judgeRemote(rules, remoteTool{kind: service}); d != nil {
			return d
		}
	}
	return unread(rules, "/v1/"+service)
}

// unread refuses work whose model and cost cannot be seen, if the policy cares about either.
func unread(rules *policy.Models, what string) *Denial {
	switch {
	case rules.Tokens > 0:
		return deny(ruleTokens, "the sandbox has a limit of tokens, and those of %.64s cannot be counted", what)
	case rules.Allow.Set:
		return deny(ruleModels, "the policy allows only some models, and that of %.64s cannot be seen", what)
	}
	return nil
}
