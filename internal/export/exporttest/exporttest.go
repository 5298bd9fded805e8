// Package exporttest makes events for the tests of formats.
package exporttest

import (
	"reflect"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/export"
)

// Full returns an event in which every field is set: a text to its path, a number to that path's length.
// A list has two such items, and a map the keys a and b.
func Full() *event.Event { return filled(true) }

// Hollow returns an event that has every object, and nothing in them.
func Hollow() *event.Event { return filled(false) }

func filled(values bool) *event.Event {
	e := &event.Event{Time: time.Unix(1_700_000_000, 123_456_000).UTC()}
	fill(export.Fields(), reflect.ValueOf(e).Elem(), values)
	return e
}

func fill(fields []export.Field, object reflect.Value, values bool) {
	for i, f := range fields {
		switch v := object.Field(i); {
		case f.Type == export.Object:
			v.Set(reflect.New(v.Type().Elem()))
			fill(f.Fields, v.Elem(), values)
		case values:
			set(v, f.Path)
		}
	}
}

func set(v reflect.Value, path string) {
	switch kind := v.Kind(); {
	case kind == reflect.String:
		v.SetString(path)
	case kind == reflect.Bool:
		v.SetBool(true)
	case v.CanInt():
		v.SetInt(int64(len(path)))
	case v.CanUint():
		v.SetUint(uint64(len(path)))
	case kind == reflect.Pointer:
		v.Set(reflect.ValueOf(new(len(path))))
	case kind == reflect.Map:
		v.Set(reflect.ValueOf(map[string]string{"a": path, "b": path}))
	case kind == reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 2, 2))
		set(v.Index(0), path)
		set(v.Index(1), path)
	}
}
