// Package query evaluates CEL expressions over the JSON names of events.
//
// cel-go parses and checks each expression, and defines what it means. The usual subset is
// also lowered to a tree of Nodes, which compiles to closures that allocate nothing. Whatever
// those cannot decide, an error included, goes to cel-go.
package query

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/zariba-sandbox/zariba/internal/event"
)

const (
	maxExpressionRunes = 16 << 10
	// maxCost bounds the work on one event, in CEL's units of about one operation.
	maxCost = 1_000_000
)

// ErrTooCostly means that an expression was stopped at the limit of work for one event.
var ErrTooCostly = errors.New("the filter needs too many steps")

// Error says what is wrong with an expression.
type Error struct{ problem, hint string }

// Error implements error.
func (e *Error) Error() string { return e.problem }

// Hint returns the next thing to try.
func (e *Error) Hint() string { return e.hint }

const example = `a filter looks like: kind == "http.request" && verdict == "deny"`

// Filter is a compiled condition on events. It is safe for concurrent use.
type Filter struct {
	program *Program
	root    Node
}

// Compile checks the names and types in expression, which must give true or false, and which some event must be able to meet.
func Compile(expression string) (*Filter, error) {
	checked, err := check(filterEnv, expression, Bool)
	if err == nil {
		err = cmp.Or(checked.Root.checkOrder(), checked.Root.checkPossible(false))
	}
	if fault, ok := errors.AsType[*Error](err); ok {
		return nil, &Error{fmt.Sprint("bad filter: ", fault), fault.hint}
	} else if err != nil {
		return nil, err
	}
	return &Filter{checked.Program(), checked.Root}, nil
}

// Match reports whether e meets the condition. One that depends on an object that e
// lacks is not met. An error means that the answer is unknown, as for an index out of range.
func (f *Filter) Match(e *event.Event) (bool, error) { return f.program.Match(&Frame{Event: e}) }
