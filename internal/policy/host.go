package policy

import (
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"unicode/utf8"

	"golang.org/x/net/idna"
)

// Limits on host names, in bytes.
const (
	maxHostSpelling = 1024 // before normalisation
	maxHostName     = 253
	maxHostLabel    = 63
)

// lookupProfile maps names as browsers do. Underscores and "r3---sn" labels exist in the
// wild, so it leaves the choice of characters to checkLabels.
var lookupProfile = idna.New(idna.MapForLookup(), idna.BidiRule(),
	idna.StrictDomainName(false), idna.CheckHyphens(false))

// NormalizeHost returns the one spelling of a host that rules are matched against: a lower-case
// ASCII name without a trailing dot, a dotted IPv4 address, or a short IPv6 address without
// brackets. The host carries no port.
func NormalizeHost(host string) (string, error) {
	if len(host) > maxHostSpelling {
		return "", fmt.Errorf("host is longer than %d bytes", maxHostSpelling)
	}
	normal, err := normalizeHost(host)
	if err != nil {
		return "", fmt.Errorf("%q is not a host name or address: %w", host, err)
	}
	return normal, nil
}

func normalizeHost(host string) (string, error) {
	if strings.ContainsAny(host, ":[") {
		return normalizeIPv6(host)
	}
	name, err := asciiName(host)
	if err != nil {
		return "", err
	}
	name = strings.TrimSuffix(name, ".")
	if err := checkLabels(name); err != nil {
		return "", err
	}
	if isNumeric(name[strings.LastIndexByte(name, '.')+1:]) {
		return normalizeIPv4(name)
	}
	return name, nil
}

func asciiName(host string) (string, error) {
	if !strings.ContainsFunc(host, func(r rune) bool { return r >= utf8.RuneSelf }) {
		return strings.ToLower(host), nil
	}
	if !utf8.ValidString(host) {
		return "", errors.New("it is not UTF-8")
	}
	return lookupProfile.ToASCII(host)
}

func checkLabels(name string) error {
	if len(name) > maxHostName {
		return fmt.Errorf("it is longer than %d bytes", maxHostName)
	}
	for label := range strings.SplitSeq(name, ".") {
		if label == "" || len(label) > maxHostLabel {
			return fmt.Errorf("each part between dots needs 1 to %d characters", maxHostLabel)
		}
		for _, c := range label {
			if (c < 'a' || c > 'z') && (c < '0' || c > '9') && c != '-' && c != '_' {
				return fmt.Errorf("it holds %q", c)
			}
		}
	}
	return nil
}

func isNumeric(label string) bool {
	if digits, ok := strings.CutPrefix(label, "0x"); ok {
		return strings.Trim(digits, "0123456789abcdef") == ""
	}
	return strings.Trim(label, "0123456789") == ""
}

// normalizeIPv4 reads what inet_aton reads: one to four numbers in decimal, octal or hex,
// of which the last fills the remaining bytes.
func normalizeIPv4(name string) (string, error) {
	errNumber := errors.New("it ends in a number but is no IPv4 address")
	parts := strings.Split(name, ".")
	if len(parts) > 4 {
		return "", errNumber
	}
	var v uint64
	for i, part := range parts {
		base, bits := 10, 8
		if digits, ok := strings.CutPrefix(part, "0x"); ok {
			base, part = 16, "0"+digits
		} else if part[0] == '0' {
			base = 8
		}
		if i == len(parts)-1 {
			bits = 32 - 8*i
		}
		n, err := strconv.ParseUint(part, base, bits)
		if err != nil {
			return "", errNumber
		}
		v = v<<bits | n
	}
	return netip.AddrFrom4([4]byte{byte(v >> 24), byte(v >> 16), byte(v >> 8), byte(v)}).String(), nil
}

func normalizeIPv6(host string) (string, error) {
	if strings.HasPrefix(host, "[") && strings.HasSuffix(host, "]") {
		host = host[1 : len(host)-1]
	}
	addr, err := netip.ParseAddr(host)
	switch {
	case err != nil || !addr.Is6():
		return "", errors.New("only an IPv6 address holds colons or brackets")
	case addr.Zone() != "":
		return "", errors.New("it names a zone")
	}
	return addr.Unmap().String(), nil
}

// literalAddr returns the address that a normalised host spells, or the zero Addr for a name.
func literalAddr(host string) netip.Addr {
	addr, _ := netip.ParseAddr(host) // the zero Addr on error
	return addr
}

// normalizeHostPattern is NormalizeHost for a host that may be "*" or begin with "*.".
func normalizeHostPattern(pattern string) (string, error) {
	if pattern == "*" {
		return pattern, nil
	}
	suffix, wild := strings.CutPrefix(pattern, "*.")
	host, err := NormalizeHost(suffix)
	switch {
	case err == nil && !wild:
		return host, nil
	case err == nil && literalAddr(host).IsValid():
		return "", hinted("use cidr for a range of addresses", "%q puts a wildcard before an address", pattern)
	case err == nil:
		return "*." + host, nil
	case strings.Contains(pattern, "://"):
		return "", hinted("give the host alone; a rule has protocol, port and paths for the rest", "a URL is not a host")
	case strings.Contains(pattern, "/"):
		return "", hinted("a rule has cidr for a range, and paths for paths", "%w", err)
	case strings.Contains(suffix, "*") || strings.HasPrefix(pattern, "."):
		return "", hinted(`a wildcard is a whole first label, as in "*.example.com"`, "%w", err)
	case strings.Count(pattern, ":") == 1 || strings.Contains(pattern, "]:"):
		return "", hinted("give the host alone; a rule has port for the port", "%w", err)
	}
	return "", err
}

// MatchHost reports whether a normalised pattern covers a host in any spelling.
// "*.example.com" covers the names at any depth below example.com, but not example.com itself.
// "*" covers every name. No wildcard covers an address.
func MatchHost(pattern, host string) bool {
	host, err := NormalizeHost(host)
	return err == nil && (pattern == host || !literalAddr(host).IsValid() && matchName(pattern, host))
}

func matchName(pattern, name string) bool {
	if suffix, wild := strings.CutPrefix(pattern, "*"); wild {
		return strings.HasSuffix(name, suffix)
	}
	return pattern == name
}

// splitHostPort splits HOST[:PORT]. The port is 0 when absent; a bare IPv6 address has none.
func splitHostPort(s string) (host string, port uint16, err error) {
	i := strings.LastIndexByte(s, ':')
	if i < 0 || strings.Contains(s, "/") || strings.Count(s, ":") > 1 && !strings.HasSuffix(s[:i], "]") {
		return s, 0, nil
	}
	n, err := strconv.ParseUint(s[i+1:], 10, 16)
	if err != nil || n == 0 {
		return "", 0, fmt.Errorf("%q is not a port from 1 to 65535", s[i+1:])
	}
	return s[:i], uint16(n), nil
}
