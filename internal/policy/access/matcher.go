package access

import (
	"fmt"
	"path"
	"slices"
	"strings"
)

// maxNodes bounds the compiled form of one set of rules.
const maxNodes = 1 << 18

// node is a state of an automaton that reads a path one name at a time.
type node struct {
	literal  map[string]*node
	globs    []globEdge
	anyDepth *node // what follows a **
	loops    bool  // this is what follows a **, so any name leads back here

	rules            []*FileRule // those whose pattern ends here
	except, harmless bool

	// These hold, for each effect, one of the rules that end here or further on.
	leadsToOwn, leadsToBuiltin [Denied + 1]*FileRule
}

type globEdge struct {
	glob           string
	prefix, suffix string // literal ends of glob, which reject most names cheaply
	to             *node
}

// Matcher finds the file rule that applies to a path. It is safe for concurrent use.
type Matcher struct {
	root  node
	nodes int
}

// Compile prepares rules for matching.
func Compile(rules FileRules) (*Matcher, error) {
	m := new(Matcher)
	for _, rule := range rules.Rules {
		if err := m.add(rule.Pattern, &rule, func(n *node) { n.rules = append(n.rules, &rule) }); err != nil {
			return nil, err
		}
	}
	for _, pattern := range rules.Except {
		if err := m.add(pattern, nil, func(n *node) { n.except = true }); err != nil {
			return nil, err
		}
	}
	for _, pattern := range rules.Harmless {
		if err := m.add(pattern, nil, func(n *node) { n.harmless = true }); err != nil {
			return nil, err
		}
	}
	return m, nil
}

func (m *Matcher) add(pattern string, rule *FileRule, mark func(*node)) error {
	alternatives, err := parsePattern(pattern)
	if err != nil {
		return fmt.Errorf("%s: %w", pattern, err)
	}
	for _, elements := range alternatives {
		if m.nodes += len(elements); m.nodes > maxNodes {
			return fmt.Errorf("file patterns have more than %d elements in all", maxNodes)
		}
		n := &m.root
		n.leadTo(rule)
		for _, element := range elements {
			n = n.edge(element)
			n.leadTo(rule)
		}
		mark(n)
	}
	return nil
}

func (n *node) leadTo(rule *FileRule) {
	switch {
	case rule == nil:
	case rule.Builtin:
		n.leadsToBuiltin[min(rule.Effect, Denied)] = rule
	default:
		n.leadsToOwn[min(rule.Effect, Denied)] = rule
	}
}

// edge returns the node that element leads to, making it if need be.
func (n *node) edge(element string) *node {
	if element == "**" {
		if n.loops {
			return n
		}
		if n.anyDepth == nil {
			n.anyDepth = &node{loops: true}
		}
		return n.anyDepth
	}
	if name, ok := literalName(element); ok {
		if n.literal == nil {
			n.literal = map[string]*node{}
		}
		if n.literal[name] == nil {
			n.literal[name] = new(node)
		}
		return n.literal[name]
	}
	for _, e := range n.globs {
		if e.glob == element {
			return e.to
		}
	}
	const special = `\*?[]{`
	e := globEdge{
		glob:   element,
		prefix: element[:strings.IndexAny(element, special)],
		suffix: element[strings.LastIndexAny(element, special)+1:],
		to:     new(node),
	}
	n.globs = append(n.globs, e)
	return e.to
}

// step appends to next the nodes that name leads to from nodes.
func step(next, nodes []*node, name string) []*node {
	for _, n := range nodes {
		if n.loops {
			next = reach(next, n)
		}
		if n.literal != nil {
			next = reach(next, n.literal[name])
		}
		for i := range n.globs {
			e := &n.globs[i]
			if strings.HasPrefix(name, e.prefix) && strings.HasSuffix(name, e.suffix) {
				if ok, _ := path.Match(e.glob, name); ok { // parsePattern has checked the syntax
					next = reach(next, e.to)
				}
			}
		}
	}
	return next
}

func reach(set []*node, n *node) []*node {
	for ; n != nil && !slices.Contains(set, n); n = n.anyDepth {
		set = append(set, n)
	}
	return set
}

// standing is what the rules have said so far of a path and its parents.
type standing struct {
	own              *FileRule
	builtin          [Denied + 1]*FileRule
	except, harmless bool
}

func (s *standing) absorb(nodes []*node, isDir bool) {
	for _, n := range nodes {
		s.except = s.except || n.except
		s.harmless = s.harmless || n.harmless
		for _, rule := range n.rules {
			switch {
			case rule.FilesOnly && isDir:
			case rule.Builtin:
				s.builtin[min(rule.Effect, Denied)] = rule
			case rule.Effect > EffectOf(s.own):
				s.own = rule
			}
		}
	}
}

func (s *standing) rule() *FileRule {
	strictest := s.own
	for effect, rule := range s.builtin {
		if s.builtinApplies(Effect(effect)) && EffectOf(rule) > EffectOf(strictest) {
			strictest = rule
		}
	}
	return strictest
}

func (s *standing) builtinApplies(effect Effect) bool {
	return !s.except && (!s.harmless || effect != Denied)
}

// EffectOf returns a rule's effect, or Open when there is no rule.
func EffectOf(rule *FileRule) Effect {
	if rule == nil {
		return Open
	}
	return rule.Effect
}

// Match returns the strictest rule for a resolved, absolute path, or nil.
func (m *Matcher) Match(p string, isDir bool) *FileRule {
	var a, b [16]*node
	var s standing
	nodes, spare := reach(a[:0], &m.root), b[:0]
	s.absorb(nodes, true)
	for p = strings.TrimPrefix(p, "/"); p != "" && len(nodes) > 0; {
		name, rest, _ := strings.Cut(p, "/")
		nodes, spare = step(spare[:0], nodes, name), nodes
		s.absorb(nodes, isDir || rest != "")
		p = rest
	}
	return s.rule()
}

// Cursor is a place in the file tree, for walking it alongside the rules.
type Cursor struct {
	nodes []*node
	standing
}

// Folder returns the cursor of a folder, given by its resolved, absolute path.
func (m *Matcher) Folder(p string) Cursor {
	c := Cursor{nodes: reach(nil, &m.root)}
	c.absorb(c.nodes, true)
	for name := range strings.SplitSeq(p, "/") {
		if name != "" {
			c = c.Child(name, true)
		}
	}
	return c
}

// Child returns the cursor of an entry in the folder c.
func (c Cursor) Child(name string, isDir bool) Cursor {
	c.nodes = step(nil, c.nodes, name)
	c.absorb(c.nodes, isDir)
	return c
}

// Rule returns the strictest rule for the cursor's own path, or nil.
func (c Cursor) Rule() *FileRule { return c.rule() }

// MayProtect reports whether a rule could apply at or below the cursor.
func (c Cursor) MayProtect() bool {
	return c.rule() != nil || slices.ContainsFunc(c.nodes, func(n *node) bool { return c.ahead(n) != nil })
}

// ahead returns a rule in force that ends at n or further on, or nil.
func (c Cursor) ahead(n *node) *FileRule {
	for effect := ReadOnly; effect <= Denied; effect++ {
		if rule := n.leadsToOwn[effect]; rule != nil {
			return rule
		}
		if rule := n.leadsToBuiltin[effect]; rule != nil && c.builtinApplies(effect) {
			return rule
		}
	}
	return nil
}

// Expects returns a rule that protects something below an entry of the folder c because
// of that entry's name, or nil. A link by that name would lead the protected files,
// once somebody creates them, to a place that the rule does not cover.
func (c Cursor) Expects(name string) *FileRule {
	named, other := c.Child(name, true), c.Child("\x00", true)
	for _, n := range named.nodes {
		if rule := named.ahead(n); rule != nil && !slices.Contains(other.nodes, n) {
			return rule
		}
	}
	return nil
}

// SameBelow reports whether the rules are sure to say the same of each path below c
// and of its counterpart below other.
func (c Cursor) SameBelow(other Cursor) bool {
	if !c.MayProtect() && !other.MayProtect() {
		return true
	}
	return c.standing == other.standing && len(c.nodes) == len(other.nodes) &&
		!slices.ContainsFunc(c.nodes, func(n *node) bool { return !slices.Contains(other.nodes, n) })
}
