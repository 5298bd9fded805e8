package learn

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

// presetsFor returns the presets that fit, and the actions that they leave. A preset fits if the run
// used at least half of its hosts, and none of them raised a finding.
func (r *Run) presetsFor(actions []action) (presets []string, rest []action, _ error) {
	for _, name := range policy.Presets() {
		p, err := probe("extends: [" + name + "]")
		if err != nil {
			return nil, nil, err
		}
		used, hosts := map[string]bool{}, p.Network.AllowedHosts()
		left := slices.DeleteFunc(slices.Clone(actions), func(a action) bool {
			covered := !a.asks && a.decide(p.Network, a.request(nil)).Allowed
			if covered {
				used[a.name] = true
			}
			return covered
		})
		flagged := slices.ContainsFunc(hosts, func(host string) bool { return r.findingOn(subject{kindHost, host}) != "" })
		if len(used) > 0 && 2*len(used) >= len(hosts) && !flagged {
			presets, actions = append(presets, name), left
		}
	}
	return presets, actions, nil
}

// rules returns the entries of network.allow or network.ask for sorted actions, as lines.
func (r *Run) rules(actions []action) (lines []string) {
	for len(actions) > 0 {
		first, n := actions[0], 1
		for n < len(actions) && actions[n].endpoint() == first.endpoint() {
			n++
		}
		group := actions[:n]
		actions = actions[n:]
		if r.base != nil && r.base.Network.DecideName(first.name).Allowed {
			lines = append(lines, "# This widens a rule of the extended policy, without its binaries, headers or rate.")
		}
		switch {
		case first.protocol == "":
			lines = append(lines, "# A guess: the look-up was denied, so the log has no request.",
				fmt.Sprintf("- {host: %s, protocol: https, methods: [GET, HEAD]}", quote(first.name)))
		case first.method != "":
			lines = append(lines, requestRules(group)...)
		case !r.actions[first].allowed:
			lines = append(lines, "# Not inspected. A guess: the flow was denied, and its bytes may be another protocol.", "- {"+first.endpoint()+"}")
		default:
			lines = append(lines, "# Not inspected.", "- {"+first.endpoint()+"}")
		}
	}
	return lines
}

var usualPorts = map[string]uint16{"http": 80, "https": 443, "tls": 443, "ssh": 22, "postgres": 5432}

// endpoint returns the fields of a rule for a, but for methods and paths.
func (a action) endpoint() string {
	text := "host: " + quote(a.name) + ", protocol: " + a.protocol
	if a.port != usualPorts[a.protocol] && a.protocol != policy.ProtocolICMP {
		text += fmt.Sprint(", port: ", a.port)
	}
	if a.upgrade != "" {
		text += ", upgrade: " + list(strings.Split(a.upgrade, ", "))
	}
	return text
}

// requestRules gives the methods that need the same paths one rule.
func requestRules(group []action) (lines []string) {
	literals, counts := map[string][]string{}, map[string]int{}
	for _, a := range group {
		literals[a.method] = append(literals[a.method], policy.LiteralPaths(a.path)...)
		counts[a.method]++
	}
	type rule struct {
		methods, paths []string
		requests       int
	}
	var rules []*rule
	for _, method := range slices.Sorted(maps.Keys(literals)) {
		paths := generalise(asSet(literals[method]), method == "GET" || method == "HEAD")
		i := slices.IndexFunc(rules, func(r *rule) bool { return slices.Equal(r.paths, paths) })
		if i < 0 {
			i, rules = len(rules), append(rules, &rule{paths: paths})
		}
		rules[i].methods, rules[i].requests = append(rules[i].methods, method), rules[i].requests+counts[method]
	}
	for _, r := range rules {
		if strings.Contains(strings.Join(r.paths, ""), "*") {
			lines = append(lines, fmt.Sprintf("# Generalised from %d different requests.", r.requests))
		}
		head := fmt.Sprintf("- {%s, methods: [%s], paths: ", group[0].endpoint(), strings.Join(r.methods, ", "))
		if line := head + list(r.paths) + "}"; len(line) <= 116 {
			lines = append(lines, line)
			continue
		}
		lines = append(lines, head+"[")
		for _, p := range r.paths {
			lines = append(lines, "    "+quote(p)+",")
		}
		lines[len(lines)-1] = strings.TrimSuffix(lines[len(lines)-1], ",") + "]}"
	}
	return lines
}

func compareActions(a, b action) int {
	return cmp.Or(cmp.Compare(a.kind, b.kind), cmp.Compare(a.name, b.name), cmp.Compare(a.protocol, b.protocol), cmp.Compare(a.port, b.port),
		cmp.Compare(a.upgrade, b.upgrade), cmp.Compare(a.method, b.method), cmp.Compare(a.path, b.path))
}

// quote returns printable ASCII that YAML reads as s, if s is UTF-8.
func quote(s string) string { return strconv.QuoteToASCII(s) }

func list(items []string) string {
	quoted := make([]string, len(items))
	for i, item := range items {
		quoted[i] = quote(item)
	}
	return "[" + strings.Join(quoted, ", ") + "]"
}
