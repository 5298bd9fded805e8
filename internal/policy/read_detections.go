package policy

import (
	"errors"
	"regexp"
	"slices"
	"strings"
	"time"
)

// Limits on detection rules.
const (
	maxDetectionCases = 512 // in all of a policy's files; a rule without cases is one
	maxWaivers        = 1024
	maxSteps          = 8
	maxKeyParts       = 8
	maxWindow         = 7 * 24 * time.Hour
	defaultQuiet      = 5 * time.Minute
)

// AttackID matches a technique of ATT&CK or of ATLAS.
var AttackID = regexp.MustCompile(`^(AML\.)?T[0-9]{4}(\.[0-9]{3})?$`)

// ParseDetections reads a rule file that belongs to no policy.
func ParseDetections(name string, data []byte) (Detections, error) {
	l := &loader{policy: &Policy{}}
	ruleFile{loader: l, origin: name}.read(name, data)
	return l.policy.Detections, errors.Join(l.errs...)
}

func (l *loader) readDetections(f field) {
	p, data, ok := f.file(maxFileBytes)
	if !ok {
		return
	}
	if p = l.addSource(p); slices.Contains(l.ruleFiles, p) { // two policies may name one file
		return
	}
	l.ruleFiles = append(l.ruleFiles, p)
	ruleFile{l, f.doc, l.short(p), l.finishedResponses()}.read(p, data)
}

// finishedResponses returns the responses of the policies that have been read to their end.
func (l *loader) finishedResponses() Responses {
	return slices.DeleteFunc(slices.Clone(l.policy.Respond), func(r Response) bool { return !r.by.doc.done })
}

// ruleFile reads one file of detection rules.
type ruleFile struct {
	*loader
	owner     *document
	origin    string
	inherited Responses
}

func (r ruleFile) read(name string, data []byte) {
	root, err := parseYAML(name, data)
	if err != nil {
		r.report(err)
		return
	}
	f := field{value: root, doc: &document{loader: r.loader, name: name}}
	if !f.hasVersion(`a rule file begins with "version: 1", and lists its rules under "rules:"`) {
		return
	}
	f.object(readers{
		"version":    func(field) {},
		"rules":      each(r.readRule),
		"disable":    each(func(f field) { r.addWaiver(f, Waiver{Rule: f.ruleName()}) }),
		"exceptions": each(r.readException),
	})
}

// phrase reads CEL or a message.
func (f field) phrase() Phrase {
	if f.kind == kindMap || f.kind == kindList {
		f.failf("put the whole value in single quotes: YAML gives { [ and a colon before a space a meaning of its own", "expected text, found %s", f.kind)
		return Phrase{}
	}
	if f.kind != kindNumber && f.kind != kindBoolean { // 1 and true are CEL too
		if s, ok := f.anyText(); ok && strings.TrimSpace(s) == "" {
			f.failf("give a value, or remove the key", "the text is empty")
		}
	}
	return Phrase{strings.TrimSpace(f.text), &f}
}

func into(to *Phrase) func(field) { return func(f field) { *to = f.phrase() } }

// key reads one expression, or a list of them.
func key(to *[]Phrase) func(field) {
	add := func(f field) { *to = append(*to, f.phrase()) }
	return func(f field) {
		switch {
		case f.kind != kindList:
			add(f)
		case len(f.items) > maxKeyParts:
			f.failf("group by fewer values", "more than %d values", maxKeyParts)
		default:
			eachOfSome(add)(f)
		}
	}
}

func (f field) ruleName() Phrase {
	s, ok := f.word()
	if s = strings.ToLower(s); ok && (!RuleName.MatchString(s) || slices.Contains(Severities, s) || strings.HasPrefix(s, ExternalPrefix)) {
		f.failf("use up to 64 letters, digits and dashes, as in prod-write; a severity will not do, nor a name that begins with "+ExternalPrefix, "%q cannot be a rule's id", f.text)
	}
	return Phrase{s, &f}
}

// anyCase is choice for a word that may be written in capitals.
func (f field) anyCase(choices []string) string {
	lowered := *f.value
	lowered.text = strings.ToLower(f.text)
	s, _ := field{&lowered, f.name, f.doc}.choice(choices)
	return s
}

// needs reports each of the keys that a mapping lacks.
func (f field) needs(keys ...string) {
	for _, name := range keys {
		if (f.kind == kindMap || f.kind == kindNull) && !f.has(name) {
			f.failf("add it; docs/detections.md has examples", "%s is missing", name)
		}
	}
}

func (f field) window() time.Duration {
	d, ok := f.duration()
	if ok && (d < time.Millisecond || d > maxWindow) {
		f.failf("give a time from 1ms to 168h", "%s is out of range", f.text)
	}
	return d
}

func (r ruleFile) readException(f field) {
	var w Waiver
	f.object(readers{"rule": func(f field) { w.Rule = f.ruleName() }, "when": into(&w.When)})
	f.needs("rule", "when")
	r.addWaiver(f, w)
}

func (r ruleFile) addWaiver(f field, w Waiver) {
	all := &r.policy.Detections.Waivers
	w.Origin, w.owner, w.inherited = r.origin, r.owner, r.inherited
	if *all = append(*all, w); len(*all) == maxWaivers+1 {
		f.failf("join some of them with ||", "there are more than %d exceptions", maxWaivers)
	}
}

func (r ruleFile) readRule(f field) {
	rule, shared := DetectionRule{Origin: r.origin, owner: r.owner}, DetectionCase{Quiet: defaultQuiet}
	keys, faults := shared.readers(), len(r.errs)
	keys["id"] = func(f field) { rule.ID = f.ruleName() }
	keys["about"] = func(f field) { rule.About, _ = f.anyText() }
	keys["cases"] = func(field) {} // they are read once all that they share is known
	f.object(keys)
	// A misspelt key is also a missing one, and one fault is enough.
	finish := func(f field, c DetectionCase) {
		if rule.Cases = append(rule.Cases, c); len(r.errs) == faults {
			c.checkComplete(f)
		}
	}
	if len(r.errs) == faults {
		f.needs("id")
	}
	if cases, ok := f.lookup("cases"); ok {
		if shared.When.Text != "" || shared.Threshold != nil || shared.Sequence != nil {
			cases.failf("move when, threshold and sequence into the cases", "a rule with cases has no condition of its own")
		}
		eachOfSome(func(f field) {
			c := shared
			f.object(c.readers())
			finish(f, c)
		})(cases)
	} else {
		finish(f, shared)
	}

	count := 0
	for _, other := range r.policy.Detections.Rules {
		if count += len(other.Cases); other.ID.Text == rule.ID.Text && rule.ID.Text != "" {
			rule.ID.at.failf("give each rule an id of its own", "there is already a rule %q, at %s", rule.ID.Text, other.ID.at.pos)
			return
		}
	}
	if count+len(rule.Cases) > maxDetectionCases {
		f.failf("join some of them with ||", "there are more than %d rules and cases", maxDetectionCases)
		return
	}
	r.policy.Detections.Rules = append(r.policy.Detections.Rules, rule)
}

func (c *DetectionCase) readers() readers {
	return readers{
		"when":      into(&c.When),
		"threshold": func(f field) { c.Threshold = readThreshold(f) },
		"sequence":  func(f field) { c.Sequence = readSequence(f) },
		"severity":  func(f field) { c.Severity = f.anyCase(Severities) },
		"message":   into(&c.Message),
		"host":      into(&c.Host),
		"heuristic": func(f field) { c.Heuristic = f.boolean() },
		"scoped":    func(f field) { c.Scoped = f.boolean() },
		"quiet":     func(f field) { c.Quiet = f.window() },
		"respond": func(f field) {
			c.Respond = Action(f.anyCase([]string{string(Alert), string(BlockIt), string(Isolate), string(Freeze), string(Kill)}))
		},
		"attack": func(f field) {
			s, ok := f.word()
			if c.Attack = strings.ToUpper(s); ok && !AttackID.MatchString(c.Attack) {
				f.failf("write one like T1046 or T1552.001", "%q is not the id of a MITRE ATT&CK technique", s)
			}
		},
	}
}

func (c *DetectionCase) checkComplete(f field) {
	switch {
	case c.Sequence != nil && (c.When.Text != "" || c.Threshold != nil):
		f.failf("put the conditions into the steps", "a sequence takes no when or threshold")
	case c.Sequence != nil && c.Scoped:
		f.failf("test in_scope in its steps", "a sequence cannot be scoped")
	case c.Sequence == nil && c.When.Text == "":
		f.failf(`add a condition, as in when: kind == "process.exec"`, "when is missing")
	case c.Severity == "":
		f.failf(suggest("", Severities), "severity is missing")
	case c.Message.Text == "":
		f.failf(`add one, as in message: "{process.exe} opened {file.path}"`, "message is missing")
	}
}
