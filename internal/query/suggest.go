package query

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/google/cel-go/common/ast"
	"github.com/google/cel-go/common/types"
)

// suggest returns a hint for a type error in the part of tree with the given id.
func (s *schema) suggest(top map[string]*types.FieldType, tree *ast.AST, id int64) string {
	found := ast.MatchDescendants(ast.NavigateAST(tree), func(e ast.NavigableExpr) bool { return e.ID() == id })
	if len(found) == 0 {
		return example
	}
	fields, owner, name := top, "", ""
	switch e := found[0]; e.Kind() {
	case ast.IdentKind:
		name = e.AsIdent()
	case ast.SelectKind:
		name, owner = e.AsSelect().FieldName(), e.AsSelect().Operand().AsIdent()
		if top[owner] == nil {
			return example
		}
		if fields = s.objects[top[owner].Type.TypeName()]; fields == nil {
			return fmt.Sprintf("%s is a %s and has no fields", owner, top[owner].Type)
		}
		owner += "."
	default:
		return example
	}

	// The right name in the wrong place is likelier than a slip of the finger.
	var elsewhere []string
	for _, object := range slices.Sorted(maps.Keys(top)) {
		if s.objects[top[object].Type.TypeName()][name] != nil {
			elsewhere = append(elsewhere, object+"."+name)
		}
	}
	if top[name] != nil {
		elsewhere = []string{name}
	}
	names := slices.Sorted(maps.Keys(fields))
	if near := closest(name, names); near != "" && (owner != "" || elsewhere == nil) {
		return "did you mean " + owner + near + "?"
	}
	if elsewhere != nil {
		return "did you mean " + strings.Join(elsewhere, " or ") + "?"
	}
	if owner == "" {
		return "text needs quotes; the names are " + strings.Join(names, ", ")
	}
	return "the fields are " + owner + strings.Join(names, ", "+owner)
}

// closest returns the name that word turns into by a change of case and by dropping
// at most one character from each, which covers one slip of any sort. It may return "".
func closest(word string, names []string) string {
	variants := func(s string) []string {
		all := []string{s}
		for i := range len(s) {
			all = append(all, s[:i]+s[i+1:])
		}
		return all
	}
	typed := variants(strings.ToLower(word[:min(len(word), 64)]))
	for _, name := range names {
		if slices.ContainsFunc(variants(name), func(v string) bool { return slices.Contains(typed, v) }) {
			return name
		}
	}
	return ""
}
