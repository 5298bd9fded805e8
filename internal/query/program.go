package query

import (
	"reflect"
	"strconv"
	"strings"

	"github.com/google/cel-go/common/types"
	"github.com/google/cel-go/common/types/ref"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// Frame is what an expression sees. One evaluation at a time may use it.
type Frame struct {
	Event     *event.Event
	Workspace string

	item  string // the variable of the loop
	steps int
}

// Program evaluates an expression. It is safe for concurrent use.
type Program struct {
	// Match is set for a condition and number for an Int. Text is set by Checked.Program.
	match  eval[bool]
	number eval[int64]
	text   eval[string]
	slow   func(*Frame) (ref.Val, error)
}

// Program compiles the expression.
func (c *Checked) Program() *Program {
	p, root := &Program{slow: interpreted(c.Source)}, &c.Root
	switch root.Type {
	case Bool:
		p.match = compileBool(root)
		p.text = unary(p.match, strconv.FormatBool)
	case Int:
		p.number = compileInt(root)
		p.text = unary(p.number, func(n int64) string { return strconv.FormatInt(n, 10) })
	case Texts:
		p.text = unary(compileTexts(root), spaced)
	default:
		p.text = compileText(root)
	}
	return p
}

func spaced(items []string) string { return strings.Join(items, " ") }

// For compiles a condition for events of one kind. It returns nil if none of them can meet it.
func (c *Checked) For(kind event.Kind) *Program {
	root := c.Root.given(kind)
	if root.Op == opConst && root.Int == 0 {
		return nil
	}
	return &Program{match: compileBool(&root), slow: interpreted(c.Source)}
}

// Match reports whether a condition is met. One that depends on an object that the event lacks is not.
func (p *Program) Match(f *Frame) (bool, error) {
	f.steps = 0
	if met, s := p.match(f); s != undecided {
		return met && s == known, nil
	}
	value, err := p.slow(f)
	return value == types.True, err
}

// Number evaluates an expression of the type Int. It gives 0 for an object that the event lacks.
func (p *Program) Number(f *Frame) (int64, error) {
	f.steps = 0
	if n, s := p.number(f); s != undecided {
		return n, nil
	}
	value, err := p.slow(f)
	n, _ := value.(types.Int)
	return int64(n), err
}

// Text evaluates an expression and spells its value, with spaces between the items of a list.
// It gives "" for an object that the event lacks.
func (p *Program) Text(f *Frame) (string, error) {
	f.steps = 0
	switch text, s := p.text(f); s {
	case known:
		return text, nil
	case absent:
		return "", nil
	}
	value, err := p.slow(f)
	if value == nil {
		return "", err
	}
	if value.Type() == types.ListType {
		list, err := value.ConvertToNative(reflect.TypeFor[[]string]())
		items, _ := list.([]string)
		return spaced(items), err
	}
	text, _ := value.ConvertToType(types.StringType).(types.String)
	return string(text), nil
}
