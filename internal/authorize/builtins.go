package authorize

import (
	"errors"
	"math"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/open-policy-agent/opa/v1/ast"
	"github.com/open-policy-agent/opa/v1/topdown"
)

// The built-ins that Rego may call. It is a list of names so that a new version of OPA adds none.
const (
	// These return a part of what they are given, or something small.
	readingBuiltins = `assign eq equal neq gt gte lt lte internal.member_2 internal.member_3 print internal.print
		count max min is_array is_boolean is_null is_number is_object is_set is_string type_name
		contains startswith endswith indexof strings.any_prefix_match strings.any_suffix_match strings.count
		substring trim trim_left trim_prefix trim_right trim_space trim_suffix
		object.get object.subset walk glob.match regex.match regex.is_valid regex.template_match
		base64.is_valid json.is_valid uri.is_valid semver.compare semver.is_valid
		net.cidr_contains net.cidr_intersects net.cidr_is_valid crypto.md5 crypto.sha1 crypto.sha256
		time.add_date time.clock time.date time.diff time.parse_duration_ns time.parse_ns time.parse_rfc3339_ns time.weekday`
	// What these return counts against maxBuiltBytes.
	buildingBuiltins = `abs ceil floor round plus minus mul div rem sum product to_number format_int
		bits.and bits.or bits.xor bits.negate bits.lsh bits.rsh numbers.range numbers.range_step units.parse units.parse_bytes
		and or intersection union sort array.concat array.flatten array.reverse array.slice graph.reachable
		object.filter object.keys object.remove object.union object.union_n json.filter json.remove json.marshal json.unmarshal
		concat indexof_n lower upper replace split sprintf internal.template_string strings.replace_n strings.reverse strings.split_n
		glob.quote_meta regex.find_all_string_submatch_n regex.find_n regex.replace regex.split
		base64.decode base64.encode base64url.decode base64url.encode base64url.encode_no_pad hex.decode hex.encode
		urlquery.decode urlquery.decode_object urlquery.encode urlquery.encode_object uri.parse uuid.parse io.jwt.decode
		net.cidr_contains_matches time.format`
)

// cell is about what OPA needs to hold one value.
const cell = 64

// allowedCapabilities also puts the bounds on OPA's table of built-ins, which is global.
var allowedCapabilities = sync.OnceValue(func() *ast.Capabilities {
	for name := range strings.FieldsSeq(buildingBuiltins) {
		ast.BuiltinMap[name].CanSkipBctx = false // the context is how a call finds its evaluation
		topdown.RegisterBuiltinFunc(name, bounded(name, topdown.GetBuiltin(name)))
	}
	allowed := strings.Fields(readingBuiltins + " " + buildingBuiltins)
	c := ast.CapabilitiesForThisVersion()
	c.Builtins = slices.DeleteFunc(c.Builtins, func(b *ast.Builtin) bool { return !slices.Contains(allowed, b.Name) })
	c.AllowNet = []string{} // nil would mean any host
	return c
})

func bounded(name string, call topdown.BuiltinFunc) topdown.BuiltinFunc {
	return func(c topdown.BuiltinContext, args []*ast.Term, iter func(*ast.Term) error) error {
		e, ok := c.Cancel.(*evaluation)
		if !ok {
			return topdown.Halt{Err: errors.New("it was called with no limits")}
		}
		halt := func() error {
			e.stopped = errMemory
			return topdown.Halt{Err: errMemory}
		}
		if room := maxBuiltBytes - e.built; foresee(name, args, room) > float64(room) {
			return halt()
		}
		// The rest of the evaluation runs within iter. Its errors are not this built-in's,
		// and must not be wrapped as if they were.
		var results []*ast.Term
		if err := call(c, args, func(t *ast.Term) error { results = append(results, t); return nil }); err != nil {
			return unwrapped(name, err)
		}
		for _, t := range results {
			if e.built += ownWeight(t.Value); e.built > maxBuiltBytes {
				return halt()
			}
			if err := iter(t); err != nil {
				return err
			}
		}
		return nil
	}
}

// unwrapped takes off what registering a built-in puts around its errors, since that is put on again.
func unwrapped(name string, err error) error {
	if failure, ok := err.(*topdown.Error); ok { //nolint:errorlint // a Halt around it must stay
		return errors.New(strings.TrimPrefix(failure.Message, name+": "))
	}
	return err
}

// foresee bounds the size of a result that can be far larger than the arguments, before it is built.
func foresee(name string, args []*ast.Term, room int) float64 {
	text := func(i int) string { s, _ := args[i].Value.(ast.String); return string(s) }
	length := func(i int) float64 { return float64(len(text(i))) }
	deep := func(i int) float64 { return float64(weight(args[i].Value, room)) }
	number := func(i int) float64 {
		n, _ := args[i].Value.(ast.Number)
		f, _ := strconv.ParseFloat(string(n), 64)
		return min(max(f, -math.MaxFloat32), math.MaxFloat32)
	}
	switch name {
	case "numbers.range":
		return math.Abs(number(1)-number(0)) * cell
	case "numbers.range_step":
		return math.Abs(number(1)-number(0)) / max(number(2), 1) * cell
	case "bits.lsh":
		return number(1) * cell * cell // writing it in decimal takes more than linear time
	case "concat":
		return deep(1) + length(0)*float64(ownWeight(args[1].Value)/cell)
	case "sprintf":
		return deep(1) * float64(1+strings.Count(text(0), "["))
	case "json.marshal", "internal.template_string", "urlquery.encode_object", "array.flatten":
		return deep(0)
	case "replace":
		return float64(strings.Count(text(0), text(1))) * length(2)
	case "regex.replace":
		return length(0) * length(2)
	case "strings.replace_n":
		longest := 0
		if pairs, ok := args[0].Value.(ast.Object); ok {
			pairs.Foreach(func(_, to *ast.Term) { longest = max(longest, ownWeight(to.Value)) })
		}
		return length(1) * float64(longest)
	case "split", "indexof_n":
		return float64(strings.Count(text(0), text(1))) * cell
	case "json.unmarshal":
		return float64(strings.Count(text(0), ",")+strings.Count(text(0), "[")) * cell
	}
	return 0
}

// ownWeight is the size of a value without the values in it, which it shares with others.
func ownWeight(v ast.Value) int {
	switch v := v.(type) {
	case ast.String:
		return len(v)
	case ast.Number:
		return len(v) * len(v) / cell // arithmetic on it takes more than linear time
	case interface{ Len() int }:
		return v.Len() * cell
	}
	return 0
}

// weight is the size of a value with all that is in it. It stops counting once that is over limit.
func weight(v ast.Value, limit int) (total int) {
	var add func(*ast.Term) bool
	add = func(t *ast.Term) (over bool) {
		if total += ownWeight(t.Value); total > limit {
			return true
		}
		switch v := t.Value.(type) {
		case *ast.Array:
			return v.Until(add)
		case ast.Set:
			return v.Until(add)
		case ast.Object:
			return v.Until(func(key, value *ast.Term) bool { return add(key) || add(value) })
		}
		return false
	}
	add(ast.NewTerm(v))
	return total
}
