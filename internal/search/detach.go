package search

import (
	"reflect"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// detach returns f with a copy of its event that keeps no block in memory, and with that copy's size.
func (f Found) detach() Found {
	copied := *f.Event
	f.Event, f.bytes = &copied, int(reflect.TypeFor[event.Event]().Size())+own(reflect.ValueOf(&copied).Elem())
	return f
}

// own replaces all that v points to with copies, and returns their size.
func own(v reflect.Value) (bytes int) {
	switch kind := v.Kind(); {
	case !v.CanSet(), v.IsZero(): // the parts of a time cannot be set
	case kind == reflect.String:
		v.SetString(strings.Clone(v.String()))
		return v.Len()
	case kind == reflect.Struct:
		for i := range v.NumField() {
			bytes += own(v.Field(i))
		}
	case kind == reflect.Pointer:
		copied := reflect.New(v.Type().Elem())
		copied.Elem().Set(v.Elem())
		v.Set(copied)
		return int(v.Type().Elem().Size()) + own(v.Elem())
	case kind == reflect.Slice:
		v.Set(reflect.AppendSlice(reflect.MakeSlice(v.Type(), 0, v.Len()), v))
		for i := range v.Len() {
			bytes += int(v.Type().Elem().Size()) + own(v.Index(i))
		}
	case kind == reflect.Map:
		labels := map[string]string{}
		for key, value := range v.Interface().(map[string]string) {
			labels[strings.Clone(key)] = strings.Clone(value)
			bytes += 48 + len(key) + len(value)
		}
		v.Set(reflect.ValueOf(labels))
	}
	return bytes
}
