package summary

import (
	"cmp"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/policy/access"
)

const (
	maxDenials   = 256 // different ones; the rest are only counted
	shownDenials = 5
	maxPrograms  = 3 // named for one denial
)

// denial stands for all refusals of one thing by one rule.
type denial struct {
	what, advice string
	programs     []string
	n            uint64
}

type denialKey struct{ rule, what string }

// denials holds refusals in the order in which they first came.
type denials struct {
	workspace string
	list      []*denial
	byKey     map[denialKey]*denial
	others    uint64
}

func (d *denials) observe(e *event.Event) {
	key := denialKey{clip(e.Rule, maxNameBytes), clip(d.describe(e), 2*shownRunes)}
	entry := d.byKey[key]
	if entry == nil {
		if len(d.list) >= maxDenials {
			d.others++
			return
		}
		if d.byKey == nil {
			d.byKey = make(map[denialKey]*denial)
		}
		entry = &denial{what: key.what, advice: d.advise(e)}
		d.byKey[key], d.list = entry, append(d.list, entry)
	}
	// One look-up asks for several types of address.
	if e.DNS == nil || e.DNS.Type != "AAAA" || entry.n == 0 {
		entry.n++
	}
	by := program(e.Process)
	if e.Kind == event.ProcessExec { // its Process is the program that was refused
		by = ""
		if e.Process != nil && len(e.Process.Ancestors) > 0 {
			by = program(&event.Process{Exe: e.Process.Ancestors[0]})
		}
	}
	if by = clip(by, shownRunes); by != "" && len(entry.programs) < maxPrograms && !slices.Contains(entry.programs, by) {
		entry.programs = append(entry.programs, by)
	}
}

// describe says what was refused.
func (d *denials) describe(e *event.Event) string {
	_, verb, _ := strings.Cut(string(e.Kind), ".")
	switch {
	case e.File != nil:
		if e.Kind == event.FileOpen {
			verb = cmp.Or(e.File.Op, verb)
		}
		text := verb + " " + plain.Word(relative(d.workspace, e.File.Path))
		if e.File.To != "" {
			text += " → " + plain.Word(relative(d.workspace, e.File.To))
		}
		return text
	case e.DNS != nil:
		return "look up " + e.DNS.Name
	case e.HTTP != nil && e.Rule == "default":
		return "request to " + hostPort(e.HTTP.Host, e.HTTP.Port)
	case e.HTTP != nil:
		return e.HTTP.Method + " " + hostPort(e.HTTP.Host, e.HTTP.Port) + e.HTTP.Path
	case e.Net != nil:
		if e.Kind == event.NetConnect {
			verb = e.Net.Protocol + " to"
		}
		return verb + " " + hostPort(netHost(e.Net), e.Net.Port)
	case e.Secret != nil:
		return "secret " + e.Secret.Name + " for " + e.Secret.Host
	case e.Kind == event.ProcessExec && e.Process != nil:
		return "run " + plain.Word(e.Process.Exe)
	case e.Process != nil && e.Process.Syscall != "":
		return "call " + e.Process.Syscall
	}
	return string(e.Kind)
}

func netHost(n *event.Net) string { return cmp.Or(n.Host, n.Addr) }

// advise says what would allow e. People paste it, so what the workload chose goes in
// only where it means itself and nothing more: no wildcard, no shell or YAML syntax.
func (d *denials) advise(e *event.Event) string {
	switch {
	case e.Rule == "default" && e.DNS != nil:
		return adviseHost(e.DNS.Name, 0)
	case e.Rule == "default" && e.HTTP != nil:
		return adviseHost(e.HTTP.Host, e.HTTP.Port)
	case e.Rule == "default" && e.Net != nil && e.Kind == event.NetConnect:
		return adviseConnection(e.Net)
	case (e.Rule == "builtin:secrets" || e.Rule == "builtin:git") && e.File != nil:
		return d.adviseFile(e)
	case e.Rule == "processes.allow" && e.Process != nil:
		if item, ok := yamlPattern(e.Process.Exe); ok {
			return "to allow: add " + item + " to processes.allow"
		}
		return "to allow: add it to processes.allow"
	}
	text := "to allow: change the rule " + clip(e.Rule, shownRunes)
	switch {
	case e.Rule == "", e.Rule == "default":
		text = "no rule allows it"
	case strings.HasPrefix(e.Rule, "guard:"), strings.HasPrefix(e.Rule, "gateway:"):
		text = "fixed rule " + clip(e.Rule, shownRunes)
	}
	if e.Reason != "" {
		text += " (" + clip(e.Reason, 2*shownRunes) + ")"
	}
	return text
}

func (d *denials) adviseFile(e *event.Event) string {
	paths := []string{e.File.Path}
	if e.Kind == event.FileRename || e.File.Op == "link" {
		paths = append(paths, e.File.To) // the event does not say which end is protected
	}
	var items []string
	for _, p := range paths {
		item, ok := yamlPattern(relative(d.workspace, p))
		if !ok || p == d.workspace {
			return "rule " + e.Rule + "; files.except lifts it"
		}
		items = append(items, item)
	}
	return "to allow: files: {except: [" + strings.Join(items, ", ") + "]}"
}

var (
	bareYAML = sync.OnceValue(func() *regexp.Regexp {
		return regexp.MustCompile(`^[\w./][\w./-]*$`)
	})
	hostName = sync.OnceValue(func() *regexp.Regexp {
		return regexp.MustCompile(`^([a-z0-9_][a-z0-9_-]{0,62}\.)*[a-z][a-z0-9-]{0,62}$`)
	})
)

// yamlPattern returns a list item for the policy pattern that matches just the path p.
func yamlPattern(p string) (string, bool) {
	if p == "" || len(p) > maxNameBytes || plain.Text(p) != p {
		return "", false
	}
	if strings.HasPrefix(p, "~") {
		p = "./" + p
	}
	p = access.Literal(p)
	// Other bare words could be read as a number, a boolean or null.
	if bareYAML().MatchString(p) && (strings.Contains(p, "/") || strings.HasPrefix(p, ".env")) {
		return p, true
	}
	return strconv.Quote(p), true
}

func adviseHost(host string, port uint16) string {
	host = strings.ToLower(strings.TrimSuffix(host, "."))
	addr, err := netip.ParseAddr(host)
	switch addr = addr.Unmap().WithZone(""); {
	case err == nil && isPrivate(addr):
		rule := fmt.Sprintf("cidr: %q", netip.PrefixFrom(addr, addr.BitLen()))
		if hostPort(host, port) != host {
			rule += fmt.Sprintf(", port: %d", port)
		}
		return "a private address; to allow: network: {allow: [{" + rule + "}]}"
	case err == nil:
		host = addr.String()
	case len(host) > 253 || !hostName().MatchString(host):
		return "not a name that a rule can allow"
	case !strings.Contains(host, ".") || slices.Contains(privateDomains, host[strings.LastIndex(host, "."):]):
		return "to allow: --allow " + hostPort(host, port) + ", with a network.hosts entry if its address is private"
	}
	return "to allow: --allow " + plain.Word(hostPort(host, port))
}

// privateDomains are the top-level domains that never have a public address.
var privateDomains = []string{".internal", ".local", ".localhost", ".lan", ".home", ".corp"}

func isPrivate(addr netip.Addr) bool {
	return !addr.IsGlobalUnicast() || addr.IsPrivate() || netip.MustParsePrefix("100.64.0.0/10").Contains(addr)
}

// otherPorts are the ports of well-known protocols that are not HTTP.
var otherPorts = []uint16{21, 22, 23, 25, 53, 110, 143, 389, 445, 465, 587, 636, 853, 993, 995,
	1433, 3306, 3389, 5432, 5672, 6379, 9418, 11211, 27017}

func adviseConnection(n *event.Net) string {
	if n.Protocol != "tcp" || slices.Contains(otherPorts, n.Port) {
		return "only HTTP and HTTPS can be allowed"
	}
	advice := adviseHost(netHost(n), n.Port)
	if n.Port != 80 && n.Port != 443 {
		advice = strings.Replace(advice, "to allow:", "to allow HTTP or HTTPS:", 1)
	}
	return advice
}

func (d *denials) write(line func(label, text string)) {
	hidden := d.others
	for i, entry := range d.list {
		if i >= shownDenials {
			hidden += entry.n
			continue
		}
		text := entry.what + times(entry.n)
		if len(entry.programs) > 0 {
			text += " by " + strings.Join(entry.programs, ", ")
		}
		line("denied", text+"; "+entry.advice)
	}
	if hidden > 0 {
		line("denied", fmt.Sprintf(`%d more; to list them: --where 'verdict == "deny"'`, hidden))
	}
}
