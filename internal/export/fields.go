// Package export lists the fields of events for the formats below it, so that a field
// added to the event reaches each of them with no change there.
package export

import (
	"fmt"
	"math"
	"reflect"
	"strings"
	"sync"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// Type is the type of a field.
type Type int

// The types.
const (
	Text Type = iota
	Int
	Bool
	Time
	List // of Field.Item
	Map  // from text to text
	Object
)

// Field is a field of an event, or of an object in one.
type Field struct {
	Name   string // as in JSON
	Path   string // as in a filter: http.host
	Type   Type
	Item   Type
	Fields []Field // of an Object

	index     int
	omitEmpty bool
}

// Fields returns the fields of an event.
var Fields = sync.OnceValue(func() []Field { return fieldsOf(reflect.TypeFor[event.Event](), "") })

func fieldsOf(t reflect.Type, prefix string) (fields []Field) {
	for f := range t.Fields() {
		name, options, _ := strings.Cut(f.Tag.Get("json"), ",")
		field := Field{Name: name, Path: prefix + name, Type: typeOf(f.Type), index: f.Index[0], omitEmpty: options != ""}
		switch field.Type {
		case List:
			field.Item = typeOf(f.Type.Elem())
		case Object:
			field.Fields = fieldsOf(f.Type.Elem(), field.Path+".")
		}
		fields = append(fields, field)
	}
	return fields
}

func typeOf(t reflect.Type) Type {
	switch zero := reflect.Zero(t); {
	case t.Kind() == reflect.String:
		return Text
	case zero.CanInt(), zero.CanUint(), t == reflect.TypeFor[*int]():
		return Int
	case t.Kind() == reflect.Bool:
		return Bool
	case t == reflect.TypeFor[time.Time]():
		return Time
	case t.Kind() == reflect.Slice && typeOf(t.Elem()) <= Int:
		return List
	case t == reflect.TypeFor[map[string]string]():
		return Map
	case t.Kind() == reflect.Pointer && t.Elem().Kind() == reflect.Struct:
		return Object
	}
	panic(fmt.Sprintf("exports cannot hold a %s", t)) // in every test of a format
}

// In returns the field's value in a struct, behind any pointer, and whether JSON would have it.
func (f *Field) In(object reflect.Value) (_ reflect.Value, present bool) {
	switch v := object.Field(f.index); v.Kind() {
	case reflect.Pointer:
		return v.Elem(), !v.IsNil()
	case reflect.Slice, reflect.Map:
		return v, v.Len() > 0
	default:
		return v, !f.omitEmpty || !v.IsZero()
	}
}

// Number returns a value of the type Int.
func Number(v reflect.Value) int64 {
	if v.CanInt() {
		return v.Int()
	}
	return int64(min(v.Uint(), math.MaxInt64))
}
