package query

import "github.com/zariba-sandbox/zariba/internal/event"

// CompileValue is Compile for an expression that gives a value of the wanted type.
// If that is Other, a text, a number, a truth value or a list of texts will do.
func CompileValue(expression string, want Type) (*Program, error) {
	checked, err := check(filterEnv, expression, want)
	if err != nil {
		return nil, err
	}
	return checked.Program(), nil
}

// Admits reports whether an event of this kind may meet the condition.
func (f *Filter) Admits(kind event.Kind) bool {
	root := f.root.given(kind)
	return root.Op != opConst || root.Int != 0
}
