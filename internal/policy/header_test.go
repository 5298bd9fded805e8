package policy

import (
	"strconv"
	"strings"
	"testing"
)

func requestWith(method string, lines ...string) Request {
	req := Request{Target: Target{Host: "a.test", Port: 443}, TLS: true, Method: method, Path: "/", Header: map[string][]string{}}
	for _, line := range lines {
		if name, value, ok := strings.Cut(line, ": "); name == "Upgrade" {
			req.Upgrade = append(req.Upgrade, value)
		} else if ok {
			req.Header[name] = append(req.Header[name], value)
		}
	}
	return req
}

func TestHeaderConditions(t *testing.T) {
	for _, tc := range []struct {
		condition, sent string
		allows, denies  bool // whether the condition holds in each kind of rule
	}{
		{"blue", "X-Team: blue", true, true},
		{"blue", "x-team: blue", true, true},
		{"blue", "", false, false},
		{"blue", "X-Team: blues", false, false},
		{"blue", "X-Team: BLUE", false, true},
		{"blue", "X-Team: blue\nX-Team: blue", true, true},
		{"blue", "X-Team: blue\nX-Team: red", false, true},
		{"blue", "X-Team: red, blue", false, true},
		{"blue", "X_Team: blue", false, true},
		{"blue", "X-Team: blue\nX_Team: red", false, true},
		{"blue", "X-Team: blue\nConnection: close, x-team", false, true},
		{"'a, b'", "X-Team: a\nX-Team: b", false, true},
		{"'b.*'", "X-Team: b.1/2", true, true},
		{"'b.*'", "X-Team: bx1", false, false},
		{"'b*'", "X-Team: blue, red", false, true},
		{"'b*'", "X-Team: b" + strings.Repeat("l", maxHeaderValue), false, true},
		{"{exact: '*/*'}", "X-Team: */*", true, true},
		{"{exact: '*/*'}", "X-Team: a/b", false, false},
		{"{regex: 'blue|red'}", "X-Team: red", true, true},
		{"{regex: 'blue|red'}", "X-Team: blues", false, false},
		{"{regex: 'blue|red'}", "X-Team: tired", false, false},
		{`{regex: '\Qa.b'}`, "X-Team: a.b", true, true},
		{"{regex: '(?i)b.+'}", "X-Team: B\xff", true, true},
		{"{present: true}", "X-Team: ", true, true},
		{"{present: true}", "Other: a", false, false},
		{"{present: false}", "Other: a", true, true},
		{"{present: false}", "X-Team: a", false, false},
		{"{present: false}", "X_Team: a", false, true},
		{"{present: false}", "X-Team: a\nConnection: X-Team", false, true},
	} {
		rule, req := "{host: a.test, headers: {X-Team: "+tc.condition+"}}", requestWith("GET", strings.Split(tc.sent, "\n")...)
		what := tc.condition + " on " + tc.sent[:min(len(tc.sent), 50)]
		wantVerdict(t, what, parse(t, "network: {allow: ["+rule+"]}", nowhere).Network.DecideRequest(req),
			map[bool]string{true: "allow allow[0]", false: "deny default … only if the header x-team"}[tc.allows])
		wantVerdict(t, what, parse(t, "network: {allow: [{host: a.test}], deny: ["+rule+"]}", nowhere).Network.DecideRequest(req),
			map[bool]string{true: "deny deny[0]", false: "allow allow[0]"}[tc.denies])
	}
}

func TestTunnelsNeedTheirOwnPermission(t *testing.T) {
	const socket, connect = "{host: a.test, upgrade: [WebSocket, spdy]}", "{host: a.test, methods: [CONNECT]}"
	for _, tc := range []struct {
		allow, deny string
		req         Request
		want        string
	}{
		{"{host: a.test}", "", requestWith("CONNECT"), "deny default … methods: [CONNECT]"},
		{"{host: a.test}", "", requestWith("connect"), "deny default"},
		{"{host: a.test}", "", requestWith("GET", "Upgrade: websocket"), "deny default … upgrade: [websocket]"},
		{connect, "", requestWith("CONNECT"), "allow allow[0]"},
		{connect, "", requestWith("GET"), "deny default"},
		{connect, "{host: a.test}", requestWith("CONNECT"), "deny deny[0]"},
		{socket, "", requestWith("GET"), "allow allow[0]"},
		{socket, "", requestWith("GET", "Upgrade: websocket"), "allow allow[0]"},
		{socket, "", requestWith("POST", "Upgrade: SPDY/3.1"), "allow allow[0]"},
		{socket, "", requestWith("GET", "Upgrade: websocket", "Upgrade: h2c"), "deny default … only with upgrades"},
		{socket, "", requestWith("GET", "Upgrade: websocket/13, h2c"), "deny default"},
		{socket, "", requestWith("CONNECT", "Upgrade: websocket"), "deny default"},
		{socket, "{upgrade: [websocket]}", requestWith("GET", "Upgrade: spdy", "Upgrade: WebSocket/13"), "deny deny[0]"},
		{socket, "{upgrade: [websocket]}", requestWith("GET"), "allow allow[0]"},
	} {
		wantVerdict(t, tc, parse(t, "network: {allow: ["+tc.allow+"], deny: ["+tc.deny+"]}", nowhere).Network.DecideRequest(tc.req), tc.want)
	}
	n, req := parse(t, "extends: [builtin:openai]", nowhere).Network, requestWith("GET", "Upgrade: websocket")
	for path, want := range map[string]string{"/v1/responses": "allow builtin:openai", "/v1/models": "deny default", "/v1/realtime": "deny default"} {
		req.Host, req.Path = "api.openai.com", path
		wantVerdict(t, path, n.DecideRequest(req), want)
	}
}

func TestTheTightestRateThatCoversARequestApplies(t *testing.T) {
	const rated = "{host: '*.test', rate: 2/s}, {host: a.test, methods: [POST], rate: 100/m}"
	n := parse(t, "network: {allow: [{host: a.test}, "+rated+"]}", nowhere).Network
	get, post := n.DecideRequest(requestWith("GET")), n.DecideRequest(requestWith("POST"))
	if get.Rate.String() != "2/s" || post.Rate.String() != "100/m" || get.Bucket == post.Bucket {
		t.Errorf("got %+v and %+v", get, post)
	}
	moved := parse(t, "network: {allow: ["+rated+"]}", nowhere).Network.DecideRequest(requestWith("GET"))
	if moved.Rule == get.Rule || moved.Bucket != get.Bucket {
		t.Errorf("%+v became %+v", get, moved)
	}
}

func FuzzHeaderCondition(f *testing.F) {
	f.Add("a*b", "a, b", false)
	f.Add(`(?i)a|\Qb`, "b", true)
	f.Fuzz(func(t *testing.T, pattern, value string, regex bool) {
		condition := strconv.QuoteToASCII(pattern)
		if regex {
			condition = "{regex: " + condition + "}"
		}
		p, err := Parse([]byte("version: 1\n"+inRule("headers: {A: "+condition+"}")), nowhere)
		if err != nil {
			return
		}
		c, header := p.Network.allow[0].headers[0], map[string][]string{"A": {value}}
		if c.holds(header, false) && !c.holds(header, true) {
			t.Error("a value that satisfies an allow rule escapes the same deny rule")
		}
	})
}
