package authorize

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"

	"github.com/open-policy-agent/opa/v1/ast"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

// maxSlots bounds the decisions under way, and so their memory.
const maxSlots = 4

// Rego is a policy's compiled modules. It is safe for concurrent use, and nil tightens nothing.
type Rego struct {
	groups []*group
}

// group is the modules of one layer of a policy, or of one bundle. None sees another's rules.
type group struct {
	deny, ask, respond *query // nil if no module defines it
	slots              chan struct{}
}

// New compiles modules. It returns nil if there are none. Its error joins one
// error for each fault, and each of those has a method Hint() string.
func New(modules []policy.Module) (*Rego, error) {
	if len(modules) == 0 {
		return nil, nil
	}
	r := new(Rego)
	var faults []error
	for len(modules) > 0 {
		n := 1
		for n < len(modules) && modules[n].Group == modules[0].Group {
			n++
		}
		g, err := newGroup(modules[:n])
		if joined, ok := err.(interface{ Unwrap() []error }); ok {
			faults = append(faults, joined.Unwrap()...)
		} else if err != nil {
			faults = append(faults, err)
		}
		r.groups, modules = append(r.groups, g), modules[n:]
	}
	if len(faults) > 0 {
		return nil, errors.Join(faults...)
	}
	return r, nil
}

func newGroup(modules []policy.Module) (r *group, err error) {
	defer func() {
		if p := recover(); p != nil { // the library must not take the warden down
			r, err = nil, faultAt(&ast.Location{File: modules[0].Path}, seeDocs, "the Rego cannot be compiled: %v", p)
		}
	}()
	parsed, capabilities := map[string]*ast.Module{}, allowedCapabilities()
	var faults []error
	for _, m := range modules {
		module, err := parse(m, capabilities)
		if parsed[m.Path] = module; err != nil {
			faults = append(faults, explain(m.Path, err)...)
		}
	}
	if len(faults) > 0 {
		return nil, errors.Join(faults...)
	}
	schemas := ast.NewSchemaSet()
	schemas.Put(ast.SchemaRootRef, inputSchema())
	compiler := ast.NewCompiler().WithCapabilities(capabilities).WithSchemas(schemas).WithDefaultRegoVersion(ast.RegoV1)
	if compiler.Compile(parsed); compiler.Failed() {
		return nil, errors.Join(explain(modules[0].Path, compiler.Errors)...)
	}
	if faults := check(compiler, parsed); len(faults) > 0 {
		return nil, errors.Join(faults...)
	}
	return &group{
		deny: newQuery(compiler, "deny"), ask: newQuery(compiler, "ask"), respond: newQuery(compiler, "respond"),
		slots: make(chan struct{}, min(runtime.GOMAXPROCS(0), maxSlots)),
	}, nil
}

// parse reads a module as Rego v1, or failing that as v0. If it is neither, the error is that of v1.
func parse(m policy.Module, capabilities *ast.Capabilities) (*ast.Module, error) {
	module, err := ast.ParseModuleWithOpts(m.Path, m.Text, ast.ParserOptions{RegoVersion: ast.RegoV1, Capabilities: capabilities})
	if err != nil {
		// The parser takes only its keywords from the capabilities; the compiler restricts the built-ins.
		if old, oldErr := ast.ParseModuleWithOpts(m.Path, m.Text, ast.ParserOptions{RegoVersion: ast.RegoV0}); oldErr == nil {
			return old, nil
		}
	}
	return module, err
}

const seeDocs = "docs/rego.md describes what a file of Rego holds"

type fault struct{ text, hint string }

func (f *fault) Error() string { return f.text }

// Hint returns the next thing to try.
func (f *fault) Hint() string { return f.hint }

func faultAt(at *ast.Location, hint, format string, args ...any) error {
	place := at.File
	if at.Row > 0 {
		place = fmt.Sprintf("%s:%d:%d", at.File, at.Row, max(at.Col, 1))
	}
	return &fault{place + ": " + fmt.Sprintf(format, args...), hint}
}

// explain rewords OPA's errors.
func explain(file string, err error) (faults []error) {
	all, ok := errors.AsType[ast.Errors](err)
	if one, isOne := errors.AsType[*ast.Error](err); !ok && isOne {
		all = ast.Errors{one}
	} else if !ok {
		all = ast.Errors{{Message: err.Error()}}
	}
	for _, e := range all {
		at, message, hint := e.Location, e.Message, seeDocs
		if at == nil || at.File == "" {
			at = &ast.Location{File: file}
		}
		function, _ := strings.CutPrefix(message, "undefined function ")
		switch details := e.Details.(type) {
		case *ast.RefErrInvalidDetail:
			if hint = "docs/rego.md gives the type of each field of input"; len(details.OneOf) > 0 {
				hint = strings.ReplaceAll(fmt.Sprint("the choices there are ", details.OneOf), `"`, "")
			}
		case *ast.UnificationErrDetail, *ast.ArgErrDetail:
			message += " (" + strings.Join(strings.Fields(strings.Join(details.Lines(), ", ")), " ") + ")"
			hint = "docs/rego.md gives the type of each field of input"
		}
		if ast.BuiltinMap[function] != nil {
			message = "the built-in " + function + " is not available"
			hint = "Rego here has no network, clock, randomness or host; docs/rego.md lists the built-ins"
		} else if e.Code == ast.ParseErr {
			hint = `a file begins with "package zariba", and a rule reads: deny contains "why" if { ... }`
		}
		if f := faultAt(at, hint, "%s", message); !slices.ContainsFunc(faults, func(other error) bool { return other.Error() == f.Error() }) {
			faults = append(faults, f)
		}
	}
	return faults
}
