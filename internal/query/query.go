// Package query selects events with CEL expressions over their JSON names.
package query

import (
	"errors"
	"fmt"
	"reflect"

	"github.com/google/cel-go/cel"
	"github.com/google/cel-go/common/types"
	"github.com/google/cel-go/interpreter"

	"github.com/zariba-sandbox/zariba/internal/event"
)

const (
	maxExpressionRunes = 16 << 10
	// maxCost bounds the work on one event, in CEL's units of about one operation.
	maxCost = 1_000_000
)

// ErrTooCostly means that a filter was stopped at the limit of work for one event.
var ErrTooCostly = errors.New("the filter needs too many steps")

// Filter is a compiled condition on events. It is safe for concurrent use.
type Filter struct {
	program cel.Program
	fields  map[string]*types.FieldType
}

// Error says what is wrong with an expression.
type Error struct{ problem, hint string }

// Error implements error.
func (e *Error) Error() string { return "bad filter: " + e.problem }

// Hint returns the next thing to try.
func (e *Error) Hint() string { return e.hint }

const example = `a filter looks like: kind == "http.request" && verdict == "deny"`

// Compile checks the names and types in expression, which must give true or false.
func Compile(expression string) (*Filter, error) {
	registry, err := types.NewRegistry()
	if err != nil {
		return nil, err
	}
	s := &schema{Provider: registry, objects: make(map[string]map[string]*types.FieldType)}
	fields, err := s.fields(reflect.TypeFor[*event.Event]())
	if err != nil {
		return nil, err
	}
	options := []cel.EnvOption{
		cel.CustomTypeProvider(s),
		cel.ParserExpressionSizeLimit(maxExpressionRunes),
		cel.CrossTypeNumericComparisons(true),
		cel.ASTValidators(cel.ValidateRegexLiterals(), cel.ValidateTimestampLiterals(), cel.ValidateDurationLiterals()),
	}
	for name, field := range fields {
		options = append(options, cel.Variable(name, field.Type))
	}
	env, err := cel.NewEnv(options...)
	if err != nil {
		return nil, err
	}

	parsed, issues := env.Parse(expression)
	if issues.Err() != nil {
		return nil, &Error{describe(issues.Errors()[0]), example}
	}
	checked, issues := env.Check(parsed)
	if issues.Err() != nil {
		first := issues.Errors()[0]
		return nil, &Error{describe(first), s.suggest(fields, parsed.NativeRep(), first.ExprID)}
	}
	if t := checked.OutputType(); !t.IsExactType(cel.BoolType) {
		return nil, &Error{fmt.Sprintf("it gives a value of type %s, not true or false", t), example}
	}
	program, err := env.Program(checked, cel.CostLimit(maxCost), cel.OptimizeRegex(interpreter.MatchesRegexOptimization))
	if err != nil {
		return nil, &Error{err.Error(), example}
	}
	return &Filter{program, fields}, nil
}

func describe(e *cel.Error) string {
	if e.Location.Column() < 0 {
		return e.Message
	}
	return fmt.Sprintf("%s, at column %d", e.Message, e.Location.Column()+1)
}

// Match reports whether e meets the condition. One that depends on an object that e
// lacks is not met. An error means that the answer is unknown, as for an index out of range.
func (f *Filter) Match(e *event.Event) (bool, error) {
	value, _, err := f.program.Eval(activation{f.fields, e})
	var cancelled interpreter.EvalCancelledError
	switch {
	case errors.Is(err, errAbsent):
		return false, nil
	case errors.As(err, &cancelled):
		return false, ErrTooCostly
	}
	return err == nil && value == types.True, err
}

// activation gives CEL an event's fields as its variables.
type activation struct {
	fields map[string]*types.FieldType
	event  *event.Event
}

// ResolveName implements cel.Activation.
func (a activation) ResolveName(name string) (any, bool) {
	field := a.fields[name]
	if field == nil {
		return nil, false
	}
	value, err := field.GetFrom(a.event)
	return value, err == nil
}

// Parent implements cel.Activation.
func (activation) Parent() cel.Activation { return nil }
