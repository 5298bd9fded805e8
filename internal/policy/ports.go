package policy

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

const (
	maxPortRanges = 64 // of one rule
	dnsPort       = 53 // always answered by the gateway's resolver
)

// portRange includes both its ends.
type portRange struct{ first, last uint16 }

// portSet is nil if the rule names no port.
type portSet []portRange

func onePort(port uint16) portSet {
	if port == 0 {
		return nil
	}
	return portSet{{port, port}}
}

func (s portSet) has(port uint16) bool {
	return slices.ContainsFunc(s, func(r portRange) bool { return r.first <= port && port <= r.last })
}

func (s portSet) only(port uint16) bool {
	return s != nil && !slices.ContainsFunc(s, func(r portRange) bool { return r != portRange{port, port} })
}

func (s portSet) String() string {
	if s.only(s[0].first) {
		return fmt.Sprint("port ", s[0].first)
	}
	words := make([]string, len(s))
	for i, r := range s {
		if words[i] = fmt.Sprint(r.first); r.last != r.first {
			words[i] += fmt.Sprint("-", r.last)
		}
	}
	return "ports " + strings.Join(words, " ")
}

func (r *netRule) readPorts(f field) {
	if f.kind != kindList {
		r.readPortRange(f)
	} else if len(f.items) > maxPortRanges {
		f.failf("use ranges, as in 8000-8100", "more than %d ports and ranges", maxPortRanges)
	} else {
		eachOfSome(r.readPortRange)(f)
	}
}

func (r *netRule) readPortRange(f field) {
	from, to, isRange := strings.Cut(f.text, "-")
	if f.kind != kindText || !isRange {
		if f.kind == kindText && strings.ContainsAny(f.text, ",:.*") {
			f.failf("write 443, 8000-8100 or [80, 443]", "%q is not a port or a range of ports", f.text)
		} else if port, ok := f.integer(1, 65535); ok {
			r.ports = append(r.ports, onePort(uint16(port))...)
		}
		return
	}
	first, last := parsePort(from), parsePort(to)
	switch {
	case first == 0 || last == 0:
		f.failf("write it like 8000-8100, with ports from 1 to 65535", "%q is not a range of ports", f.text)
	case first > last:
		f.failf(fmt.Sprintf("write %d-%d", last, first), "the range %s runs backwards", f.text)
	default:
		r.ports = append(r.ports, portRange{first, last})
	}
}

// parsePort returns 0 for anything but a port in plain decimal.
func parsePort(s string) uint16 {
	n, err := strconv.ParseUint(s, 10, 16)
	if err != nil || s[0] == '0' {
		return 0
	}
	return uint16(n)
}
