package policy

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"

	"github.com/zariba-sandbox/zariba/internal/policy/access"
)

// DriftRule is the id of the findings for what a profile does not have.
const DriftRule = "profile-drift"

// ActClass is a kind of thing that a profile lists.
type ActClass int

// The classes.
const (
	ActProgram ActClass = iota
	ActLibrary
	ActRead
	ActWrite
	ActDestination
	ActRequest
	ActClasses // their number
)

// Act is something that a run does, in a profile's terms.
type Act struct {
	Class  ActClass
	Denied bool
	// Path is that of a file or a request. SHA256 is empty if the file was not hashed.
	Path, SHA256 string
	Host         string
	// Port is 0 for the look-up of a name. Protocol is tcp, udp or icmp, or the scheme of a request.
	Port             uint16
	Protocol, Method string
}

// Profile says what is normal for a run.
type Profile struct {
	Name   string // its file, as the policy names it
	digest string
	// roots are the workspace and the home. No pattern reaches into one from outside, or else
	// /tmp/** would cover all of a project that lies there.
	roots          []string
	done, refusals behaviour
}

// behaviour is the body of a profile, or its part "denied".
type behaviour struct {
	paths        [ActWrite + 1]patternSet
	destinations []*site
	requests     []*site
}

// site is a destination, or a method at an origin with its paths.
type site struct {
	host, protocol, method string
	port                   uint16
	paths                  patternSet
}

// patternSet holds patterns by the folder that their literal beginning spells.
type patternSet map[string][]profileEntry

type profileEntry struct {
	pattern string
	hashes  []string // nil for any
}

func (s *patternSet) add(pattern string, hashes []string) {
	if *s == nil {
		*s = patternSet{}
	}
	base, _ := access.SplitPattern(pattern)
	(*s)[base] = append((*s)[base], profileEntry{pattern, hashes})
}

// find reports whether a pattern matches p, and whether one that does allows the hash.
func (s patternSet) find(p, hash string, roots []string) (named, ok bool) {
	if len(s) == 0 || !path.IsAbs(p) {
		return false, false
	}
	for base := path.Clean(p); ; base = base[:max(1, strings.LastIndexByte(base, '/'))] {
		for _, e := range s[base] {
			if doublestar.MatchUnvalidated(e.pattern, p) {
				if named = true; e.hashes == nil || hash == "" || slices.Contains(e.hashes, hash) {
					return true, true
				}
			}
		}
		if base == "/" || slices.Contains(roots, base) {
			return named, false
		}
	}
}

// Has reports whether the profile has an act. If not, changed says that it has the file with other contents.
func (p *Profile) Has(a Act) (ok, changed bool) {
	if changed, ok = p.done.find(a, p.roots); !ok && a.Denied {
		_, ok = p.refusals.find(a, p.roots)
	}
	return ok, changed && !ok
}

func (b *behaviour) find(a Act, roots []string) (named, ok bool) {
	switch a.Class {
	case ActProgram, ActLibrary, ActWrite:
		return b.paths[a.Class].find(a.Path, a.SHA256, roots)
	case ActRead: // whatever may be run or changed may be read
		return false, slices.ContainsFunc(b.paths[:], func(s patternSet) bool {
			_, ok := s.find(a.Path, "", roots)
			return ok
		})
	case ActDestination:
		return false, slices.ContainsFunc(b.destinations, func(s *site) bool {
			return matchName(s.host, a.Host) && (a.Protocol == "" || s.protocol == a.Protocol && s.port == a.Port)
		})
	default:
		return false, slices.ContainsFunc(b.requests, func(s *site) bool {
			if s.method != a.Method || s.protocol != a.Protocol || s.port != a.Port || !matchName(s.host, a.Host) {
				return false
			}
			_, ok := s.paths.find(RequestShape(a.Path), "", nil)
			return ok
		})
	}
}

// RequestShape returns the path of a request as a profile has it: clean, so that /a/../b is not below /a.
// A segment that hides a step up, as in 1%2f..%2fb, is read as a server that decodes it would.
func RequestShape(p string) string {
	p = dotEscapes.Replace(p)
	if decoded := otherSeparators.Replace(p); strings.Contains("/"+decoded+"/", "/../") {
		p = decoded
	}
	return path.Clean("/" + p)
}

var (
	dotEscapes      = strings.NewReplacer("%2e", ".", "%2E", ".")
	otherSeparators = strings.NewReplacer("%2f", "/", "%2F", "/", "%5c", "/", "%5C", "/", `\`, "/", "..;", "../")
)

// Profiled reports whether the policy names a profile.
func (d Detections) Profiled() bool {
	return slices.ContainsFunc(d.Rules, func(r DetectionRule) bool { return len(r.Cases) > 0 && r.Cases[0].Profile != nil })
}

// Place names what an act is done to, as a profile writes it. For a request that is its method and origin.
func (a Act) Place() string {
	host := a.Host
	if strings.Contains(host, ":") {
		host = "[" + host + "]"
	}
	switch {
	case a.Class == ActRequest && a.Port == schemePort(a.Protocol):
		return fmt.Sprintf("%s %s://%s", a.Method, a.Protocol, host)
	case a.Class == ActRequest:
		return fmt.Sprintf("%s %s://%s:%d", a.Method, a.Protocol, host, a.Port)
	case a.Class != ActDestination:
		return a.Path
	case a.Protocol == "":
		return host
	case a.Protocol == ProtocolICMP:
		return "icmp://" + host
	}
	return fmt.Sprintf("%s://%s:%d", a.Protocol, host, a.Port)
}

func schemePort(scheme string) uint16 {
	return map[string]uint16{ProtocolHTTP: 80, ProtocolHTTPS: 443}[scheme]
}
