package policy

import (
	"fmt"
	"regexp"
	"regexp/syntax"
	"slices"
	"strings"
)

// Limits on header conditions.
const (
	maxHeaderConditions = 32   // of one rule
	maxHeaderPattern    = 1024 // bytes
	maxRegexSteps       = 2000 // instructions of one compiled pattern; matching costs this times the value's length at worst
	maxHeaderValue      = 8192 // bytes; a longer value is not matched against a pattern, and counts against the request
	maxHeaderRepeats    = 32   // likewise for the values of one name
)

// headerCondition is one entry of a rule's headers.
type headerCondition struct {
	name    string // lower case
	words   string
	absent  bool
	pattern *regexp.Regexp // nil if any value will do
	// eachItem makes an allow rule match each item of a comma-separated value, since
	// "a, b" means the same to a server as two headers.
	eachItem bool
}

// holds judges a request's headers. Where servers could differ on what was sent, an allow
// rule needs every reading to match, and a deny rule any.
func (c *headerCondition) holds(header map[string][]string, denies bool) bool {
	var values []string
	exact, dropped := false, false
	for name, all := range header {
		if sameHeader(name, c.name) {
			values = append(values, all...)
			exact = exact || len(all) > 0 && strings.EqualFold(name, c.name)
		} else if strings.EqualFold(name, "connection") { // a proxy removes the headers that it names
			dropped = dropped || slices.ContainsFunc(all, func(v string) bool {
				return anyItem(v, func(item string) bool { return strings.EqualFold(item, c.name) })
			})
		}
	}
	surely, possibly := exact && !dropped, len(values) > 0
	switch {
	case c.absent && denies:
		return !surely
	case c.absent:
		return !possibly
	case !possibly || !denies && !surely:
		return false
	case c.pattern == nil:
		return true
	case len(values) > maxHeaderRepeats || len(strings.Join(values, "")) > maxHeaderValue:
		return denies
	case denies:
		return len(values) > 1 && c.matches(strings.Join(values, ", ")) ||
			slices.ContainsFunc(values, func(v string) bool { return c.matches(v) || anyItem(v, c.matches) })
	}
	differs := func(v string) bool { return !c.matches(v) }
	return !slices.ContainsFunc(values, func(v string) bool { return differs(v) || c.eachItem && anyItem(v, differs) })
}

func (c *headerCondition) matches(value string) bool {
	return c.pattern.MatchString(strings.Trim(value, " \t"))
}

func anyItem(list string, is func(string) bool) bool {
	for item := range strings.SplitSeq(list, ",") {
		if is(strings.Trim(item, " \t")) {
			return true
		}
	}
	return false
}

// sameHeader takes _ for -, as servers that follow CGI do.
func sameHeader(a, b string) bool {
	return len(a) == len(b) && strings.EqualFold(strings.ReplaceAll(a, "_", "-"), strings.ReplaceAll(b, "_", "-"))
}

func isToken(s string) bool {
	return s != "" && !strings.ContainsFunc(s, func(r rune) bool {
		return r <= ' ' || r > '~' || strings.ContainsRune(`"(),/:;<=>?@[\]{}*`, r)
	})
}

func (r *netRule) readHeaders(f field) {
	if f.kind == kindNull || f.kind == kindMap && (len(f.keys) == 0 || len(f.keys) > maxHeaderConditions) {
		f.failf(`write it like {X-Team: blue}`, "headers takes 1 to %d conditions", maxHeaderConditions)
		return
	}
	f.pairs(func(key, val field) {
		name, ok := key.word()
		c := headerCondition{name: strings.ToLower(name)}
		switch {
		case !ok:
		case c.name == "host" || c.name == ":authority":
			key.failf("use the rule's host; the gateway refuses a request whose Host differs from its destination", "a rule cannot test %s", name)
		case c.name == "upgrade":
			key.failf("use the rule's upgrade", "a rule cannot test %s", name)
		case slices.Contains(strings.Fields("connection content-length keep-alive proxy-authorization proxy-connection te trailer transfer-encoding"), c.name):
			key.failf("remove it: the gateway writes or removes this header itself", "a rule cannot test %s", name)
		case !isToken(name):
			key.failf("give one header's whole name, without a colon", "%q is not a header's name", name)
		case slices.ContainsFunc(r.headers, func(other headerCondition) bool { return sameHeader(other.name, name) }):
			key.failf("keep one of the two; a regex can hold alternatives", "the rule already tests %s", name)
		default:
			c.read(val, r.denies)
			r.headers = append(r.headers, c)
		}
	})
}

func (c *headerCondition) read(f field, denies bool) {
	const hint = `write a value in quotes, in which * stands for any text, or one of {exact: ...}, {regex: ...} and {present: true}`
	text := func(f field, glob bool) {
		s, ok := f.headerPattern()
		if !ok {
			return
		}
		expr, verb := regexp.QuoteMeta(s), "is"
		if glob && strings.Contains(s, "*") {
			expr, verb = strings.ReplaceAll(expr, `\*`, ".*"), "is like"
			c.eachItem = !strings.Contains(s, ",") && c.name != "user-agent"
		}
		if denies {
			expr = "(?i)" + expr
		}
		c.words = fmt.Sprintf("%s %s %q", c.name, verb, s)
		f.fail(c.compile(expr))
	}
	switch {
	case f.kind == kindText:
		text(f, true)
	case f.kind != kindMap:
		f.is(kindText, hint)
	case len(f.keys) != 1:
		f.failf(hint, "a header takes one condition")
	default:
		f.object(readers{
			"exact": func(f field) { text(f, false) },
			"regex": func(f field) {
				if s, ok := f.headerPattern(); ok {
					c.words = fmt.Sprintf("%s matches %q", c.name, s)
					f.fail(c.compile(s))
				}
			},
			"present": func(f field) {
				if c.absent, c.words = !f.boolean(), c.name+" is present"; c.absent {
					c.words = c.name + " is absent"
				}
			},
		})
	}
}

func (f field) headerPattern() (string, bool) {
	s, ok := f.word()
	if len(s) > maxHeaderPattern {
		f.failf("shorten it", "the pattern is longer than %d bytes", maxHeaderPattern)
		return "", false
	}
	return s, ok
}

// compile anchors the parsed expression, not its text, which could close our brackets.
func (c *headerCondition) compile(expr string) error {
	const hint = "the syntax is RE2, with no look-around or back-references; single quotes keep YAML from reading backslashes"
	parsed, err := syntax.Parse(expr, syntax.Perl|syntax.DotNL)
	if err != nil {
		return hinted(hint, "%w", err)
	}
	if program, err := syntax.Compile(parsed.Simplify()); err != nil || len(program.Inst) > maxRegexSteps {
		return hinted("use smaller repeat counts, or + and *", "the pattern is too complex")
	}
	if c.pattern, err = regexp.Compile(`\A(?:` + parsed.String() + `)\z`); err != nil {
		return hinted(hint, "%w", err)
	}
	return nil
}
