package query

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/google/cel-go/common/operators"

	"github.com/zariba-sandbox/zariba/internal/event"
)

var (
	orderings = []string{operators.Less, operators.LessEquals, operators.Greater, operators.GreaterEquals}
	// strict lists operations that have no value if an operand has none.
	strict = append([]string{
		operators.Equals, operators.NotEquals, operators.In, operators.Index,
		"startsWith", "endsWith", "contains", "matches", "size", "base", "ext", "lower", "domain", "addressKind", "trimPrefix",
	}, orderings...)
)

// checkOrder refuses to order severities, which CEL would do by the alphabet.
func (n *Node) checkOrder() error {
	isSeverity := func(n Node) bool { return n.Op == opField && n.Text == "finding.severity" }
	if n.any(func(n *Node) bool { return slices.Contains(orderings, n.Op) && slices.ContainsFunc(n.Args, isSeverity) }) {
		return &Error{
			`severities are text, and would be ordered by the alphabet, with "critical" below "low"`,
			`list those that you want, as in: finding.severity in ["medium", "high", "critical"]`,
		}
	}
	return nil
}

// checkKinds refuses a kind that does not exist. Other alternatives may keep a rule alive, but not for what its author meant.
func (n *Node) checkKinds() error {
	var typo *Error
	n.any(func(n *Node) bool {
		if n.Op != operators.Equals && n.Op != operators.NotEquals && n.Op != operators.In ||
			!slices.ContainsFunc(n.Args, func(n Node) bool { return n.Op == opField && n.Text == "kind" }) {
			return false
		}
		words := n.Args
		if n.Args[1].Op == opList {
			words = n.Args[1].Args
		}
		for _, word := range words {
			if word.Op == opConst && word.Type == Text && typo == nil {
				typo = Never("kind", word.Text)
			}
		}
		return typo != nil
	})
	if typo != nil {
		return typo
	}
	return nil
}

// prover shows that no event meets a condition. Whatever it does not understand may be true or false.
type prover struct {
	detection bool
	kind      event.Kind
	word      *Error   // the first comparison that can never hold
	objects   []string // that the condition has needed
}

// checkPossible refuses a condition that would be silent for ever.
func (n *Node) checkPossible(detection bool) error {
	p, unseen := &prover{detection: detection}, false
	for _, p.kind = range event.Kinds {
		if !p.can(n, true) {
			continue
		}
		if unseen = detection && (p.kind == event.FindingRaised || p.kind == event.ResponseMade); !unseen {
			return nil
		}
	}
	switch {
	case p.word != nil:
		return p.word
	case unseen:
		return &Error{"only findings or responses can meet it, and detections see neither", "act on findings under respond in the policy, or in Rego"}
	case len(p.objects) == 0:
		return &Error{"no kind of event can meet it", "an event has one kind, and docs/events.md lists them; join alternatives with ||"}
	}
	var homes []string
	for _, object := range p.objects {
		var kinds []string
		for _, kind := range event.Kinds {
			if objectOf(kind) == object {
				kinds = append(kinds, string(kind))
			}
		}
		homes = append(homes, object+" comes only with "+strings.Join(kinds, ", "))
	}
	return &Error{fmt.Sprintf("no event that it selects has %s", strings.Join(p.objects, " and ")), strings.Join(homes, "; ")}
}

// objectOf names the object that holds the details of a kind.
func objectOf(kind event.Kind) string {
	object, _, _ := strings.Cut(string(kind), ".")
	if object == "sandbox" {
		return "run"
	}
	return object
}

// can reports whether n may have the wanted value for an event of p.kind.
func (p *prover) can(n *Node, want bool) bool {
	switch n.Op {
	case opConst: // whoever writes false means it
		return true
	case operators.LogicalNot:
		return p.can(&n.Args[0], !want)
	case operators.LogicalAnd, operators.LogicalOr:
		a, b := p.can(&n.Args[0], want), p.can(&n.Args[1], want)
		if (n.Op == operators.LogicalAnd) == want {
			return a && b
		}
		return a || b
	case opHas:
		return !want || !p.lacks(n.Text)
	case operators.Equals, operators.NotEquals:
		if (n.Op == operators.Equals) == want {
			if p.never(&n.Args[0], n.Args[1]) || p.never(&n.Args[1], n.Args[0]) {
				return false
			}
		} else if a, b := n.Args[0], n.Args[1]; a.Op == opField && b.Op == opNull && p.lacks(a.Text) {
			return false
		}
	case operators.In:
		item, list := n.Args[0], n.Args[1]
		if want && list.Op == opList && p.never(&item, list.Args...) || want && list.Op == opField && p.never(&Node{Op: opField, Text: list.Text + ".*"}, item) {
			return false
		}
	case "startsWith":
		// Only the start of a path shows that the whole is relative.
		if field, prefix := fieldOf(&n.Args[0]), n.Args[1]; want && (field == "file.path" || field == "process.exe") &&
			strings.ContainsAny(prefix.Text, "/~") && p.never(&n.Args[0], prefix) {
			return false
		}
	}
	if decided := n.given(p.kind); decided.Op == opConst {
		return (decided.Int != 0) == want
	}
	return !p.absent(n)
}

func fieldOf(n *Node) string {
	switch n.Op {
	case opField:
		return n.Text
	case "target":
		return "file.path"
	}
	return ""
}

// never reports whether n is a field that can equal none of the words.
func (p *prover) never(n *Node, words ...Node) bool {
	var first *Error
	for _, word := range words {
		if word.Op != opConst || word.Type != Text {
			return false
		}
		field := fieldOf(n)
		why := Never(field, word.Text)
		if p.detection && field == "verdict" && word.Text == string(event.Ask) {
			why = &Error{"detections do not see events with the verdict ask", "the action comes again as allow or deny once it is answered"}
		}
		if why == nil || !p.detection && field == "http.method" { // a person may be looking for an odd client
			return false
		}
		first = cmp.Or(first, why)
	}
	p.word = cmp.Or(p.word, first)
	return first != nil
}

// absent reports whether n has no value for want of an object.
func (p *prover) absent(n *Node) bool {
	switch n.Op {
	case opField:
		return strings.Contains(n.Text, ".") && p.lacks(n.Text)
	case "target":
		return n.Args[0].Op == opField && p.lacks(n.Args[0].Text)
	case opExists, opAll:
		return p.absent(&n.Args[0])
	}
	return slices.Contains(strict, n.Op) && slices.ContainsFunc(n.Args, func(arg Node) bool { return p.absent(&arg) })
}

// lacks reports whether a field is, or is in, an object that p.kind never has.
func (p *prover) lacks(field string) bool {
	object, _, _ := strings.Cut(field, ".")
	if at, ok := places()[object]; !ok || !isObject(at.typ) || object == "process" {
		return false
	}
	if !slices.Contains(p.objects, object) {
		p.objects = append(p.objects, object)
	}
	return object != objectOf(p.kind)
}
