package authorize

import (
	"cmp"
	"fmt"
	"net/url"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/open-policy-agent/opa/v1/ast"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/review"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// document is Rego's input. Its names are public, like those of events.
type document struct {
	event.Event
	Findings  []event.Finding     `json:"findings"`
	Sensitive bool                `json:"sensitive"`
	Labels    map[string]string   `json:"labels"`
	Headers   map[string][]string `json:"headers"`
	Query     map[string][]string `json:"query"`
	Body      any                 `json:"body"`
	Arguments any                 `json:"arguments"`
	Unread    bool                `json:"unread"`
}

// fields calls visit for each field that input has of a struct.
func fields(t reflect.Type, visit func(name string, index []int)) {
	for _, f := range reflect.VisibleFields(t) {
		name, _, _ := strings.Cut(f.Tag.Get("json"), ",")
		// Left out is what Rego is never shown, so that a rule about it is refused: the events
		// of other kinds, the server's answer, and the arguments as text.
		switch t.Name() + "." + name {
		case "document.run", "document.file", "document.dns", "document.secret", "document.policy", "document.gap",
			"document.model", "document.response", "document.approval", "HTTP.status", "HTTP.upstream", "Tool.arguments":
		default:
			if name != "" && name != "-" {
				visit(name, f.Index)
			}
		}
	}
}

// inputSchema lets the compiler refuse a misspelt field, which would otherwise never match.
func inputSchema() any { return schemaOf(reflect.TypeFor[document]()) }

func schemaOf(t reflect.Type) map[string]any {
	switch kind := t.Kind(); {
	case kind == reflect.String || t == reflect.TypeFor[time.Time]():
		return map[string]any{"type": "string"}
	case kind == reflect.Bool:
		return map[string]any{"type": "boolean"}
	case kind == reflect.Pointer:
		return schemaOf(t.Elem())
	case kind == reflect.Slice:
		return map[string]any{"type": "array", "items": schemaOf(t.Elem())}
	case kind == reflect.Map:
		return map[string]any{"type": "object", "additionalProperties": schemaOf(t.Elem())}
	case kind == reflect.Struct:
		properties := map[string]any{}
		fields(t, func(name string, index []int) { properties[name] = schemaOf(t.FieldByIndex(index).Type) })
		if t == reflect.TypeFor[event.Finding]() {
			properties["rank"] = map[string]any{"type": "number"}
		}
		return map[string]any{"type": "object", "properties": properties}
	case kind == reflect.Interface:
		return map[string]any{}
	}
	return map[string]any{"type": "number"}
}

func inputRef(names ...string) ast.Ref {
	ref := ast.Ref{ast.InputRootDocument}
	for _, name := range names {
		ref = append(ref, ast.StringTerm(name))
	}
	return ref
}

// inputs returns the action as Rego sees it: once for each way in which a server might read its method and path.
func (r *group) inputs(a *review.Action, c Context) ([]*ast.Term, error) {
	doc := document{
		Event: *a.Event, Findings: c.Findings, Sensitive: c.Sensitive, Labels: c.Labels,
		Headers: map[string][]string{}, Body: a.Body, Arguments: a.Arguments, Unread: a.Unread != "",
	}
	// Were it undefined, "not input.process.name in {...}" would be too, and would deny nothing.
	doc.Process = cmp.Or(doc.Process, &event.Process{})
	if doc.Time.IsZero() {
		doc.Time = time.Now()
	}
	for name, values := range a.Header {
		name = strings.ToLower(name)
		doc.Headers[name] = append(doc.Headers[name], values...)
	}
	doc.Query, _ = url.ParseQuery(a.Query) // see gapsOf
	input, err := termOf(reflect.ValueOf(doc), func(name string) bool { return r.reads(inputRef(name)) })
	if err != nil {
		return nil, err
	}
	inputs := []*ast.Term{input}
	if doc.HTTP == nil {
		return inputs, nil
	}
	vary := func(field, given string, readings []string) {
		for _, input := range inputs {
			for _, reading := range readings {
				if reading != given {
					inputs = append(inputs, with(input, "http", with(input.Get(ast.StringTerm("http")), field, ast.StringTerm(reading))))
				}
			}
		}
	}
	if doc.HTTP.Path != "" && r.reads(inputRef("http", "path")) {
		vary("path", doc.HTTP.Path, policy.PathReadings(doc.HTTP.Path))
	}
	if r.reads(inputRef("http", "method")) {
		methods := append(policy.OverridingMethods(a.Header), strings.ToUpper(doc.HTTP.Method))
		if len(methods) > maxMethods {
			return nil, fmt.Errorf("the request names more than %d methods", maxMethods)
		}
		vary("method", doc.HTTP.Method, methods)
	}
	return inputs, nil
}

// maxMethods bounds a request's own method and those in its override headers.
const maxMethods = 8

func (r *group) reads(part ast.Ref) bool {
	return slices.ContainsFunc([]*query{r.deny, r.ask, r.respond}, func(q *query) bool { return q != nil && touches(q.reads, part) })
}

// with returns a shallow copy of an object that has another value for one key.
func with(object *ast.Term, key string, value *ast.Term) *ast.Term {
	next := ast.NewObject()
	object.Value.(ast.Object).Foreach(next.Insert)
	next.Insert(ast.StringTerm(key), value)
	return ast.NewTerm(next)
}

// termOf is JSON's encoding but that empty values are present. It returns nil for a nil pointer.
// Of a struct, it takes the wanted fields, or all if wanted is nil.
func termOf(v reflect.Value, wanted func(name string) bool) (_ *ast.Term, err error) {
	child := func(v reflect.Value) *ast.Term {
		term, childErr := termOf(v, nil)
		err = cmp.Or(err, childErr)
		return term
	}
	switch kind := v.Kind(); {
	case kind == reflect.String:
		return ast.StringTerm(v.String()), nil
	case kind == reflect.Pointer && v.IsNil():
		return nil, nil
	case kind == reflect.Pointer:
		return termOf(v.Elem(), nil)
	case v.CanInt():
		return ast.IntNumberTerm(int(v.Int())), nil
	case v.CanUint():
		return ast.UIntNumberTerm(v.Uint()), nil
	case kind == reflect.Slice:
		items := make([]*ast.Term, v.Len())
		for i := range items {
			items[i] = cmp.Or(child(v.Index(i)), ast.InternedNullTerm)
		}
		return ast.ArrayTerm(items...), err
	case v.Type() == reflect.TypeFor[time.Time]():
		return ast.StringTerm(v.Interface().(time.Time).UTC().Format(time.RFC3339Nano)), nil
	case kind == reflect.Map:
		object := ast.NewObject()
		for key, value := range v.Seq2() {
			object.Insert(ast.StringTerm(key.String()), cmp.Or(child(value), ast.InternedNullTerm))
		}
		return ast.NewTerm(object), err
	case kind == reflect.Struct:
		object := ast.NewObject()
		fields(v.Type(), func(name string, index []int) {
			if wanted == nil || wanted(name) {
				if term := child(v.FieldByIndex(index)); term != nil {
					object.Insert(ast.StringTerm(name), term)
				}
			}
		})
		if v.Type() == reflect.TypeFor[event.Finding]() { // as text, severities do not compare
			object.Insert(ast.StringTerm("rank"), ast.IntNumberTerm(event.Severity(v.FieldByName("Severity").String()).Rank()))
		}
		return ast.NewTerm(object), err
	}
	value, err := ast.InterfaceToValue(v.Interface())
	if err != nil {
		return nil, fmt.Errorf("making its input: %w", err)
	}
	return ast.NewTerm(value), nil
}

// gap is a part of input whose value nobody knows.
type gap struct {
	ref ast.Ref
	why string
}

// gapsOf returns what the gateway could not read of an action.
func gapsOf(a *review.Action) (gaps []gap) {
	h := a.Event.HTTP
	if a.Unread != "" && a.Event.Tool != nil {
		return []gap{{inputRef("arguments"), a.Unread}, {inputRef("tool", "command"), a.Unread}} // that is taken from them
	}
	if h == nil {
		return nil
	}
	if a.Unread != "" && a.Body == nil {
		gaps = append(gaps, gap{inputRef("body"), a.Unread})
	}
	if a.Unread != "" && h.GraphQL != nil && reflect.ValueOf(*h.GraphQL).IsZero() {
		gaps = append(gaps, gap{inputRef("http", "graphql"), a.Unread})
	}
	if _, err := url.ParseQuery(a.Query); err != nil {
		gaps = append(gaps, gap{inputRef("query"), "the query is malformed, or has a bare semicolon"})
	}
	if strings.HasPrefix(h.Path, "/") && policy.PathReadings(h.Path) == nil {
		gaps = append(gaps, gap{inputRef("http", "path"), "the path is malformed or too ambiguous to judge"})
	}
	return gaps
}

// unlogged returns what a log lacks of an action.
func unlogged(a *review.Action) (gaps []gap) {
	if a.Event.Tool != nil && a.Arguments == nil {
		gaps = append(gaps, gap{ref: inputRef("arguments")})
	}
	if h := a.Event.HTTP; h != nil {
		for _, name := range []string{"headers", "query", "body", "unread"} {
			gaps = append(gaps, gap{ref: inputRef(name)})
		}
		if h.GraphQL != nil && reflect.ValueOf(*h.GraphQL).IsZero() {
			gaps = append(gaps, gap{ref: inputRef("http", "graphql")})
		}
	}
	return gaps
}
