package intent

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// The commands of a push stand before its pack, of which at most a little is read.
const (
	usualCommandBytes = 4 << 10
	maxCommandBytes   = 2 << 20 // some 15,000 refs
	maxPacketBytes    = 65520
)

// Push is a git-receive-pack request that changes some ref.
type Push struct {
	event.Git
	capabilities []string
}

func isPush(r Request) bool {
	const service = "receive-pack"
	if slices.ContainsFunc(r.Header["Content-Type"], func(v string) bool { return containsFold(before(v, ";"), "/x-git-"+service) }) {
		return true
	}
	disguised := strings.ContainsFunc(r.Path, func(c rune) bool { return c == '%' || c > '~' })
	return (disguised || containsFold(r.Path, service)) && endsIn(r.Path, func(s string) bool { return strings.HasPrefix(s, "git-"+service) && !strings.Contains(s, ".") })
}

func before(s, separator string) string {
	s, _, _ = strings.Cut(s, separator)
	return s
}

var errShort = errors.New("its list of refs is cut short")

// readPush returns nil for a request without commands, such as the probe that git sends before a large push.
func readPush(r Request) (*Push, error) {
	for limit := usualCommandBytes; ; limit = min(limit*8, maxCommandBytes) {
		content, whole, err := readStart(r, limit)
		if err != nil {
			return nil, err
		}
		push, err := parsePush(string(content))
		if !errors.Is(err, errShort) || whole {
			return push, err
		}
		if limit == maxCommandBytes {
			return nil, fmt.Errorf("its list of refs is longer than %d MiB", maxCommandBytes>>20)
		}
	}
}

// packets returns the pkt-lines before the first flush.
func packets(data string) (lines []string, _ error) {
	for {
		if len(data) < 4 {
			return nil, errShort
		}
		size, err := strconv.ParseUint(data[:4], 16, 16)
		switch {
		case err != nil || size > maxPacketBytes || size > 0 && size <= 4:
			return nil, fmt.Errorf("%q is not the length of a pkt-line", data[:4])
		case size == 0:
			return lines, nil
		case int(size) > len(data):
			return nil, errShort
		}
		lines, data = append(lines, data[4:size]), data[size:]
	}
}

// The parts of a push certificate, in their order.
const (
	noCertificate = iota
	certificateHeader
	certificateCommands
	certificateSignature
)

func parsePush(data string) (*Push, error) {
	lines, err := packets(data)
	if err != nil {
		return nil, err
	}
	push, part := &Push{}, noCertificate
	for _, packet := range lines {
		line, capabilities, hasNUL := strings.Cut(strings.TrimSuffix(packet, "\n"), "\x00")
		if hasNUL {
			push.capabilities = strings.Fields(capabilities)
		}
		old, next, ref, isCommand := parseCommand(line)
		switch {
		// Git joins the packets of a certificate before it divides them into lines.
		case part != noCertificate && (hasNUL || strings.IndexByte(packet, '\n') != len(packet)-1):
			return nil, errors.New("a packet of its certificate is not one line")
		case isCommand && (part == noCertificate || part == certificateCommands):
			if err := push.add(old, next, ref); err != nil {
				return nil, err
			}
		case part == noCertificate && line == "push-cert":
			part = certificateHeader
		case part == certificateHeader && line == "":
			part = certificateCommands
		case part == certificateCommands && strings.HasPrefix(line, "-----BEGIN "):
			part = certificateSignature
		case part >= certificateCommands && line == "push-cert-end":
			part = noCertificate
		case part == noCertificate && strings.HasPrefix(line, "shallow ") && isObjectID(line[len("shallow "):]):
		case isCommand || part == noCertificate || part == certificateCommands:
			return nil, fmt.Errorf("the line %.120q is out of place", line)
		}
	}
	if part != noCertificate {
		return nil, errors.New("its certificate has no end")
	}
	if len(push.refs()) == 0 {
		return nil, nil
	}
	return push, nil
}

func parseCommand(line string) (old, next, ref string, ok bool) {
	old, line, _ = strings.Cut(line, " ")
	next, ref, _ = strings.Cut(line, " ")
	return old, next, ref, isObjectID(old) && isObjectID(next) && len(old) == len(next)
}

func isObjectID(s string) bool {
	return (len(s) == 40 || len(s) == 64) && strings.Trim(s, "0123456789abcdefABCDEF") == ""
}

// badRef is what git refuses in a name. A server that did not could take refs/heads/a/../main for main.
var badRef = regexp.MustCompile(`[\x00-\x20\x7f\\]|\.\.|//|/\.|/$`)

func (p *Push) add(old, next, ref string) error {
	if !strings.HasPrefix(ref, "refs/") || badRef.MatchString(ref) {
		return fmt.Errorf("%.120q is not the full name of a ref", ref)
	}
	list := &p.Updates
	if strings.Trim(next, "0") == "" {
		list = &p.Deletes
	} else if strings.Trim(old, "0") == "" {
		list = &p.Creates
	}
	*list = append(*list, strings.Clone(ref)) // the event must not keep the body alive
	return nil
}

func (p *Push) refs() []string { return slices.Concat(p.Creates, p.Updates, p.Deletes) }

// Rejection returns the answer with which a server turns down each ref of the push, or nil if
// the client takes no such report. Note is for the user; both texts are one line of plain text.
func (p *Push) Rejection(why, note string) []byte {
	if !slices.ContainsFunc(p.capabilities, func(c string) bool { return strings.HasPrefix(c, "report-status") }) {
		return nil
	}
	report := appendPacket(nil, "unpack ok\n")
	for _, ref := range p.refs() {
		report = appendPacket(report, "ng "+ref+" "+why+"\n")
	}
	report = append(report, "0000"...)
	if !slices.Contains(p.capabilities, "side-band-64k") {
		return report
	}
	answer := appendPacket(nil, "\x02"+note+"\n")
	for chunk := range slices.Chunk(report, maxPacketBytes-5) {
		answer = appendPacket(answer, "\x01"+string(chunk))
	}
	return append(answer, "0000"...)
}

func appendPacket(b []byte, line string) []byte {
	line = line[:min(len(line), maxPacketBytes-4)]
	return fmt.Appendf(b, "%04x%s", len(line)+4, line)
}

// Unjudged is the decision, where Rego is in force, on a push that Read has failed on.
func Unjudged(err error) policy.Decision {
	return policy.Decision{Rule: "rego:error", Reason: "Rego cannot judge this git push: " + err.Error()}
}
