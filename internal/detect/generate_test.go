package detect

import (
	"errors"
	"flag"
	"fmt"
	"go/format"
	"maps"
	"os"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/query"
)

var update = flag.Bool("update", false, "rewrite defaults_gen.go")

func TestDefaultsAreCurrent(t *testing.T) {
	parsed, err := policy.ParseDetections("default", []byte(Defaults))
	if err != nil {
		t.Fatal(err)
	}
	used := map[string]*query.Checked{}
	b := &builder{check: func(source string, want query.Type) (*query.Checked, error) {
		checked, err := query.Check(source, want)
		used[source] = checked
		return checked, err
	}}
	if b.rules(parsed.Rules); len(b.errs) > 0 {
		t.Fatal(errors.Join(b.errs...))
	}

	text := `// Code generated from defaults.yaml by "go generate"; DO NOT EDIT.

package detect

import (
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/query"
)

var defaultRules = []policy.DetectionRule{
`
	for _, r := range parsed.Rules {
		text += literal(reflect.ValueOf(r), false) + ",\n"
	}
	text += "}\n\n// defaultExpressions is sorted by source.\nvar defaultExpressions = []query.Checked{\n"
	for _, source := range slices.Sorted(maps.Keys(used)) {
		text += literal(reflect.ValueOf(*used[source]), false) + ",\n"
	}
	want, err := format.Source([]byte(text + "}\n"))
	if err == nil && *update {
		err = os.WriteFile("defaults_gen.go", want, 0o644)
	}
	if got, _ := os.ReadFile("defaults_gen.go"); err != nil || string(got) != string(want) {
		t.Fatalf("defaults_gen.go is out of date (%v); run: go generate ./internal/detect", err)
	}
}

// literal spells v in Go, without its zero and unexported fields.
func literal(v reflect.Value, named bool) string {
	var parts []string
	switch v.Kind() {
	case reflect.String:
		return strconv.Quote(v.String())
	case reflect.Bool:
		return fmt.Sprint(v.Bool())
	case reflect.Pointer:
		return "&" + literal(v.Elem(), true)
	case reflect.Slice:
		for i := range v.Len() {
			parts = append(parts, literal(v.Index(i), false))
		}
	case reflect.Struct:
		for f, value := range v.Fields() {
			if f.IsExported() && !value.IsZero() {
				parts = append(parts, f.Name+": "+literal(value, true))
			}
		}
	default:
		return fmt.Sprint(v.Int())
	}
	if named {
		return v.Type().String() + "{" + strings.Join(parts, ", ") + "}"
	}
	return "{" + strings.Join(parts, ", ") + "}"
}
