package agent

import (
	"cmp"
	"encoding/base64"
	"fmt"
	"strings"
	"unicode"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

const toolsCall = "tools/call"

// isToolCall reports whether any server could take a JSON-RPC message for a call to a tool.
func isToolCall(message object) bool {
	for _, m := range message.members {
		if m.folded == "method" {
			for method := range m.value.items() { // JavaScript takes a list of one for its element
				if fold(method.text()) == fold(toolsCall) {
					return true
				}
			}
		}
	}
	return false
}

// mcpCalls reads the results of calls to MCP tools.
type mcpCalls struct {
	x    *Exchange
	mine map[digest]event.Tool // nil on a stream that only listens
}

// Listen returns a Call for a stream of events on which the results of other requests' calls may come,
// as they do in MCP's first version and when a stream is resumed.
func (x *Exchange) Listen() *Call { return &Call{x: x, reader: &mcpCalls{x: x}} }

func (x *Exchange) openMCP(body value) (*Call, *Denial) {
	var calls []*toolCall
	rules := x.Watch.rules.Load()
	for item := range body.items() {
		message := item.object()
		if item.is('[') {
			body.doubtf("a batch nests")
		}
		if !isToolCall(message) {
			continue
		}
		if len(calls) == maxCalls {
			return nil, unjudged("a batch may have at most %d tool calls", maxCalls)
		}
		params := message.child("params")
		call := &toolCall{Tool: event.Tool{Source: sourceMCP, ID: spelled(message.get("id")), Name: params.word("name")}, text: "{}"}
		if arguments := params.get("arguments"); arguments.present() {
			call.text = string(arguments.raw)
		}
		if message.word("method") != toolsCall || call.Name == "" {
			body.doubtf("a call misspells its method or names no tool")
		}
		calls = append(calls, call)
	}
	if *body.doubt != "" && x.GuardsTools() && (len(calls) > 0 || mentions(body.raw, toolsCall)) {
		return nil, unjudged("the MCP request cannot be judged: %s", *body.doubt)
	}
	if d := x.checkMCPHeader(calls); d != nil || len(calls) == 0 {
		return nil, d
	}
	// A batch leaves whole or not at all, so names come first: nobody is asked about a call that is doomed.
	for _, call := range calls {
		if _, d := judgeMCPName(rules, call.Name); d != nil {
			return nil, x.judgeTool(call, "", d)
		}
	}
	reader := &mcpCalls{x: x, mine: map[digest]event.Tool{}}
	for _, call := range calls {
		key := digestOf(x.Host, call.ID)
		rule, _ := judgeMCPName(rules, call.Name)
		if d := x.judgeTool(call, cmp.Or(rule, x.Rule), nil); d != nil {
			return nil, d
		}
		awaited := event.Tool{Host: x.Host, Source: sourceMCP, ID: call.ID, Name: call.Name, Request: x.ID}
		reader.mine[key] = awaited
		x.Watch.awaited.update(key, func(event.Tool, bool) event.Tool { return awaited })
	}
	return &Call{x: x, reader: reader}, nil
}

// checkMCPHeader refuses a header by which a server or its proxy would pick another tool than the body's.
func (x *Exchange) checkMCPHeader(calls []*toolCall) *Denial {
	if !x.GuardsTools() || !strings.EqualFold(x.Header.Get("Mcp-Method"), toolsCall) && len(calls) == 0 {
		return nil
	}
	for _, name := range x.Header["Mcp-Name"] {
		if len(calls) != 1 || name != calls[0].Name && name != wrapped(calls[0].Name) {
			return unjudged("the header Mcp-Name and the body do not name the same tool")
		}
	}
	return nil
}

func wrapped(name string) string {
	return "=?base64?" + base64.StdEncoding.EncodeToString([]byte(name)) + "?="
}

// DecideTool applies mcp.deny and mcp.allow to a tool's name. An allowance has a Rule only if an entry gives it.
func DecideTool(rules policy.Models, name string) policy.Decision {
	rule, d := judgeMCPName(&rules, name)
	if d != nil {
		return policy.Decision{Rule: d.Rule, Reason: d.Reason}
	}
	if rule == policy.LearnRule {
		return policy.Decision{Allowed: true, Rule: rule, Reason: policy.NotEnforced + fmt.Sprintf(unlistedTool, name)}
	}
	return policy.Decision{Allowed: true, Rule: rule}
}

const unlistedTool = "the MCP tool %.128q is not in mcp.allow"

// judgeMCPName returns the entry that allows a tool, if there is one, or else perhaps a denial.
func judgeMCPName(rules *policy.Models, name string) (rule string, _ *Denial) {
	odd := name != strings.TrimSpace(name) || strings.ContainsFunc(name, func(r rune) bool { return !unicode.IsPrint(r) || r == unicode.ReplacementChar })
	if odd && (rules.MCPDeny.Set || rules.MCPAllow.Set) {
		return "", unjudged("the name of the MCP tool %.128q has characters that a server may drop", name)
	}
	if id, denied := rules.MCPDeny.MatchFold(name); denied {
		return "", deny(id, "the MCP tool %.128q is in mcp.deny", name)
	}
	rule, allowed := rules.MCPAllow.Match(name)
	if rules.MCPAllow.Set && !allowed {
		if rules.Learn {
			return policy.LearnRule, nil
		}
		return "", deny(ruleMCP, unlistedTool, name)
	}
	return rule, nil
}

// read implements reader.
func (c *mcpCalls) read(data value) (drop bool, _ *Denial) {
	for item := range data.items() {
		message := item.object()
		result := message.get("result")
		if !result.present() {
			result = message.get("error")
		}
		if !result.present() {
			continue
		}
		key := digestOf(c.x.Host, spelled(message.get("id")))
		call, found := c.x.Watch.awaited.take(key)
		if c.mine != nil {
			call, found = c.mine[key]
			delete(c.mine, key)
		}
		if found {
			call.Hints = hintsFor(result)
			if d := c.x.record(&event.Event{Kind: event.ToolResult, Tool: &call}); d != nil {
				return false, d
			}
			if call.Hints != nil && c.x.Recheck() != nil {
				return false, unjudged("the request has been stopped")
			}
		}
	}
	return false, nil
}

func (*mcpCalls) end() *Denial        { return nil }
func (*mcpCalls) lost(string) *Denial { return nil }
func (*mcpCalls) holding() bool       { return false }
func (*mcpCalls) size() int           { return 0 }
