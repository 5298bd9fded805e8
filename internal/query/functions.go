package query

import (
	"net/netip"
	"strings"

	"github.com/google/cel-go/cel"
	"github.com/google/cel-go/common/decls"
	"github.com/google/cel-go/common/types"
	"github.com/google/cel-go/common/types/ref"
	"golang.org/x/net/publicsuffix"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// textMethods are the methods that CEL's texts gain which take nothing and give a text.
var textMethods = []struct {
	name  string
	apply func(string) string
}{
	{"base", base}, {"ext", ext}, {"lower", strings.ToLower}, {"domain", domain}, {"addressKind", addressKind},
}

func base(path string) string { return path[strings.LastIndexByte(path, '/')+1:] }

func ext(path string) string {
	for i := len(path) - 1; i >= 0 && path[i] != '/'; i-- {
		if path[i] == '.' {
			return strings.ToLower(path[i:])
		}
	}
	return ""
}

// domain returns the part of a name that somebody registers, or the whole if it has none.
func domain(name string) string {
	if registered, err := publicsuffix.EffectiveTLDPlusOne(name); err == nil && addressKind(name) == "" {
		return registered
	}
	return name
}

func addressKind(text string) string {
	addr, err := netip.ParseAddr(text)
	if err != nil {
		return ""
	}
	return policy.AddressKind(addr)
}

// target returns the path that a file has after the event.
func target(f *event.File) string {
	if f.To != "" && (f.Op == "rename" || f.Op == "replace") {
		return f.To
	}
	return f.Path
}

func declareFunctions(file *cel.Type) []cel.EnvOption {
	method := func(name string, binding cel.OverloadOpt, args ...*cel.Type) cel.EnvOption {
		return cel.Function(name, cel.MemberOverload(name, args, cel.StringType, binding))
	}
	text := func(v ref.Val) string { return string(v.(types.String)) } // cel-go checks the types of arguments
	options := []cel.EnvOption{
		method("trimPrefix", cel.BinaryBinding(func(s, prefix ref.Val) ref.Val {
			return types.String(strings.TrimPrefix(text(s), text(prefix)))
		}), cel.StringType, cel.StringType),
		// cel-go's check of types would take a missing file for a fault.
		cel.Function("target", decls.DisableTypeGuards(true), cel.MemberOverload("target", []*cel.Type{file}, cel.StringType,
			cel.UnaryBinding(func(v ref.Val) ref.Val {
				if f, ok := v.Value().(*event.File); ok {
					return types.String(target(f))
				}
				return types.WrapErr(errAbsent)
			}))),
	}
	for _, m := range textMethods {
		options = append(options, method(m.name, cel.UnaryBinding(func(s ref.Val) ref.Val { return types.String(m.apply(text(s))) }), cel.StringType))
	}
	return options
}
