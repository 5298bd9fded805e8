package query

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync"

	"github.com/google/cel-go/cel"
	"github.com/google/cel-go/common/types"
	"github.com/google/cel-go/common/types/ref"
	"github.com/google/cel-go/interpreter"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// workspaceName is the one variable that is no field of an event.
const workspaceName = "workspace"

// environment is what cel-go knows of events. Making one takes milliseconds, so it waits for its first use.
type environment struct {
	*cel.Env
	schema *schema
	fields map[string]*types.FieldType
}

var (
	filterEnv = sync.OnceValues(func() (*environment, error) { return newEnvironment() })
	// A filter can start in the middle of a log, and so does not know the workspace.
	ruleEnv = sync.OnceValues(func() (*environment, error) { return newEnvironment(cel.Variable(workspaceName, cel.StringType)) })
)

func newEnvironment(more ...cel.EnvOption) (*environment, error) {
	registry, err := types.NewRegistry()
	if err != nil {
		return nil, err
	}
	s := &schema{Provider: registry, objects: make(map[string]map[string]*types.FieldType)}
	fields, err := s.fields(reflect.TypeFor[*event.Event]())
	if err != nil {
		return nil, err
	}
	options := slices.Concat([]cel.EnvOption{
		cel.CustomTypeProvider(s),
		cel.ParserExpressionSizeLimit(maxExpressionRunes),
		cel.CrossTypeNumericComparisons(true),
		cel.ASTValidators(cel.ValidateRegexLiterals(), cel.ValidateTimestampLiterals(), cel.ValidateDurationLiterals()),
	}, declareFunctions(fields["file"].Type), more)
	for name, field := range fields {
		options = append(options, cel.Variable(name, field.Type))
	}
	env, err := cel.NewEnv(options...)
	return &environment{env, s, fields}, err
}

// Checked is an expression whose names and types are sound. It is plain data, so that
// a program can carry some ready-made and start without cel-go.
type Checked struct {
	Source string
	Root   Node
}

// Check checks an expression of a detection rule, which must give a value of the wanted type.
// If that is Other, a text, a number, a truth value or a list of texts will do.
func Check(source string, want Type) (*Checked, error) {
	checked, err := check(ruleEnv, source, want)
	if err == nil {
		err = checked.Root.checkOrder()
	}
	if err == nil && want == Bool {
		err = cmp.Or(checked.Root.checkKinds(), checked.Root.checkPossible(true))
	}
	return checked, err
}

func check(from func() (*environment, error), source string, want Type) (*Checked, error) {
	env, err := from()
	if err != nil {
		return nil, err
	}
	tree, _, err := env.compile(source)
	if err != nil {
		return nil, err
	}
	switch t := tree.OutputType(); {
	case want == Bool && typeOf(t) != Bool:
		return nil, &Error{fmt.Sprintf("it gives a value of type %s, not true or false", t), example}
	case want == Other && (typeOf(t) == Other || typeOf(t) == Object):
		return nil, &Error{fmt.Sprintf("it gives a value of type %s, not text, a number or a list of texts", t), "name one field, as in process.exe, or convert the value with string()"}
	case want != Other && typeOf(t) != want:
		return nil, &Error{fmt.Sprintf("it gives a value of type %s, not %s", t, want), "name a field of that type"}
	}
	return &Checked{source, lower(tree.NativeRep())}, nil
}

func (env *environment) compile(source string) (*cel.Ast, cel.Program, error) {
	parsed, issues := env.Parse(source)
	if issues.Err() != nil {
		return nil, nil, &Error{describe(issues.Errors()[0]), example}
	}
	tree, issues := env.Check(parsed)
	if issues.Err() != nil {
		first := issues.Errors()[0]
		return nil, nil, &Error{describe(first), env.schema.suggest(env.fields, parsed.NativeRep(), first.ExprID)}
	}
	program, err := env.Program(tree, cel.CostLimit(maxCost), cel.OptimizeRegex(interpreter.MatchesRegexOptimization))
	if err != nil {
		return nil, nil, &Error{err.Error(), example}
	}
	return tree, program, nil
}

func describe(e *cel.Error) string {
	switch {
	case e.Location.Column() < 0:
		return e.Message
	case e.Location.Line() > 1:
		return fmt.Sprintf("%s, at column %d of its line %d", e.Message, e.Location.Column()+1, e.Location.Line())
	}
	return fmt.Sprintf("%s, at column %d", e.Message, e.Location.Column()+1)
}

// interpreted returns a function that has cel-go evaluate source. Its value is nil if
// it depends on an object that the event lacks.
func interpreted(source string) func(*Frame) (ref.Val, error) {
	compiled := sync.OnceValues(func() (cel.Program, error) {
		env, err := ruleEnv()
		if err != nil {
			return nil, err
		}
		_, program, err := env.compile(source)
		return program, err
	})
	return func(f *Frame) (ref.Val, error) {
		program, err := compiled()
		if err != nil {
			return nil, err
		}
		env, _ := ruleEnv() // it has been made
		value, _, err := program.Eval(activation{env.fields, f})
		var cancelled interpreter.EvalCancelledError
		switch {
		case errors.Is(err, errAbsent):
			return nil, nil
		case errors.As(err, &cancelled):
			return nil, ErrTooCostly
		case err != nil:
			return nil, err
		}
		return value, nil
	}
}

// activation gives CEL an event's fields as its variables.
type activation struct {
	fields map[string]*types.FieldType
	frame  *Frame
}

// ResolveName implements cel.Activation.
func (a activation) ResolveName(name string) (any, bool) {
	field := a.fields[name]
	if field == nil {
		return types.String(a.frame.Workspace), name == workspaceName
	}
	value, err := field.GetFrom(a.frame.Event)
	return value, err == nil
}

// Parent implements cel.Activation.
func (activation) Parent() cel.Activation { return nil }
