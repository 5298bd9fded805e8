package policy

import (
	"encoding/json"
	"errors"
	"math"
	"reflect"
	"strings"
	"time"
)

// Place is where a mapping stands in a file. DecodeFile sets each field of this type.
type Place struct{ pos position }

func (p Place) String() string { return p.pos.String() }

// Errorf returns an error that names the place and has a hint.
func (p Place) Errorf(hint, format string, args ...any) error {
	return at(p.pos, "", hinted(hint, format, args...))
}

// DecodeFile reads YAML of version 1 that goes with a policy, as strictly as a policy is read, into
// the struct that v points to. Keys are the fields' JSON names. Its errors are like those of Load.
func DecodeFile(name string, v any) error {
	data, err := readTop(name)
	if err != nil {
		return fileError("check the path of the file", name, err)
	}
	return Decode(name, data, v)
}

// Decode is DecodeFile for text that has been read.
func Decode(name string, data []byte, v any) error {
	root, err := parseYAML(name, data)
	if err != nil {
		return err
	}
	l := &loader{}
	f := field{value: root, doc: &document{loader: l}}
	if version, ok := f.lookup("version"); !ok {
		f.failf(`begin the file with "version: 1"`, "version is missing")
	} else if version.text != "1" && version.text != "1.0" {
		version.failf(`this Zariba reads "version: 1"`, "unknown version %s", version.text)
	} else {
		known := readers{"version": func(field) {}}
		known.addFields(f, reflect.ValueOf(v).Elem())
		f.object(known)
	}
	return errors.Join(l.errs...)
}

func (known readers) addFields(f field, v reflect.Value) {
	for _, member := range reflect.VisibleFields(v.Type()) {
		if member.Type == reflect.TypeFor[Place]() {
			v.FieldByIndex(member.Index).Set(reflect.ValueOf(Place{f.pos}))
		} else if name, _, _ := strings.Cut(member.Tag.Get("json"), ","); name != "" && name != "-" {
			known[name] = func(f field) { f.decode(v.FieldByIndex(member.Index)) }
		}
	}
}

func (f field) decode(v reflect.Value) {
	switch kind := v.Kind(); {
	case v.Type() == reflect.TypeFor[time.Duration]():
		d, _ := f.duration()
		v.SetInt(int64(d))
	case v.Type() == reflect.TypeFor[time.Time]():
		if t, err := time.Parse(time.RFC3339, f.text); err != nil {
			f.failf("write a time like 2026-01-02T15:04:05Z", "%q is not a time", f.text)
		} else {
			v.Set(reflect.ValueOf(t))
		}
	case kind == reflect.String:
		if f.kind != kindNumber && f.kind != kindBoolean {
			f.anyText()
		}
		v.SetString(f.text)
	case kind == reflect.Bool:
		v.SetBool(f.boolean())
	case v.CanInt():
		n, _ := f.integer(0, math.MaxInt32)
		v.SetInt(int64(n))
	case v.CanUint():
		n, _ := f.integer(0, 1<<min(v.Type().Bits(), 53)-1)
		v.SetUint(uint64(n)) //nolint:gosec // it is not negative
	case kind == reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		f.decode(v.Elem())
	case kind == reflect.Slice:
		add := func(f field) {
			v.Set(reflect.Append(v, reflect.Zero(v.Type().Elem())))
			f.decode(v.Index(v.Len() - 1))
		}
		if f.kind != kindList && f.kind != kindNull && v.Type().Elem().Kind() == reflect.String {
			add(f)
		} else {
			each(add)(f)
		}
	case kind == reflect.Map:
		v.Set(reflect.MakeMap(v.Type()))
		f.pairs(func(key, f field) {
			item := reflect.New(v.Type().Elem()).Elem()
			f.decode(item)
			v.SetMapIndex(reflect.ValueOf(key.text), item)
		})
	case kind == reflect.Struct:
		known := readers{}
		known.addFields(f, v)
		f.object(known)
	case f.kind != kindNull:
		v.Set(reflect.ValueOf(f.json()))
	}
}

// json returns the value as encoding/json would have decoded it, with json.Number.
func (f field) json() any {
	switch f.kind {
	case kindNull:
		return nil
	case kindBoolean:
		return f.boolean()
	case kindNumber:
		if !json.Valid([]byte(f.text)) {
			f.failf("write a plain decimal number, or put it in quotes", "%s is not a number in JSON", f.text)
		}
		return json.Number(f.text)
	case kindList:
		items := []any{}
		each(func(f field) { items = append(items, f.json()) })(f)
		return items
	case kindMap:
		object := map[string]any{}
		f.pairs(func(key, f field) { object[key.text] = f.json() })
		return object
	default:
		return f.text
	}
}
