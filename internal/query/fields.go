package query

import (
	"math"
	"reflect"
	"strings"
	"sync"
	"time"
	"unsafe"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// place says where a field of an event lies. Reflection finds it once, and gives the type by which
// it is read: going through reflection for each event would cost more than the rules themselves.
type place struct {
	typ     reflect.Type
	objects []uintptr // the offsets of the pointers that lead to its struct
	offset  uintptr
}

var places = sync.OnceValue(func() map[string]place {
	all := make(map[string]place, 160)
	var add func(t reflect.Type, prefix string, objects []uintptr)
	add = func(t reflect.Type, prefix string, objects []uintptr) {
		for f := range t.Fields() {
			name, _, _ := strings.Cut(f.Tag.Get("json"), ",")
			all[prefix+name] = place{f.Type, objects, f.Offset}
			if isObject(f.Type) {
				add(f.Type.Elem(), prefix+name+".", append(objects[:len(objects):len(objects)], f.Offset))
			}
		}
	}
	add(reflect.TypeFor[event.Event](), "", nil)
	return all
})

func isObject(t reflect.Type) bool {
	return t.Kind() == reflect.Pointer && t.Elem().Kind() == reflect.Struct && t.Elem() != reflect.TypeFor[time.Time]()
}

// read returns what reads the field, which must be laid out as a T.
func read[T any](p place) eval[T] {
	objects, offset := p.objects, p.offset
	return func(f *Frame) (value T, s status) {
		at := unsafe.Pointer(f.Event)
		for _, object := range objects {
			if at = *(*unsafe.Pointer)(unsafe.Add(at, object)); at == nil {
				return value, absent
			}
		}
		return *(*T)(unsafe.Add(at, offset)), known
	}
}

// field returns what reads the field of that name, if its Go type is of that kind.
func field[T any](name string, kind reflect.Kind) eval[T] {
	if p, ok := places()[name]; ok && p.typ.Kind() == kind && (kind != reflect.Slice || p.typ == reflect.TypeFor[T]()) {
		return read[T](p)
	}
	return giveUp[T]
}

func intField(name string) eval[int64] {
	p, ok := places()[name]
	if !ok {
		return giveUp[int64]
	}
	switch p.typ.Kind() {
	case reflect.Int:
		return widen(read[int](p))
	case reflect.Int32:
		return widen(read[int32](p))
	case reflect.Uint16:
		return widen(read[uint16](p))
	case reflect.Uint32:
		return widen(read[uint32](p))
	case reflect.Uint64:
		return unary(read[uint64](p), func(n uint64) int64 { return int64(min(n, math.MaxInt64)) })
	}
	if p.typ != reflect.TypeFor[*int]() {
		return giveUp[int64]
	}
	get := read[*int](p)
	return func(f *Frame) (int64, status) {
		if n, _ := get(f); n != nil {
			return int64(*n), known
		}
		return 0, absent
	}
}

func widen[T int | int32 | uint16 | uint32](get eval[T]) eval[int64] {
	return unary(get, func(n T) int64 { return int64(n) })
}

// isSet returns what has() gives for a field, which is false if the event lacks its object.
func isSet(name string) eval[bool] {
	p, ok := places()[name]
	var set eval[bool]
	switch {
	case !ok || len(p.objects) != 1:
		return giveUp[bool]
	case p.typ.Kind() == reflect.String:
		set = unary(read[string](p), func(s string) bool { return s != "" })
	case p.typ.Kind() == reflect.Bool:
		set = read[bool](p)
	case p.typ.Kind() == reflect.Pointer:
		set = unary(read[unsafe.Pointer](p), func(at unsafe.Pointer) bool { return at != nil })
	case p.typ == reflect.TypeFor[[]string]():
		set = unary(read[[]string](p), func(list []string) bool { return len(list) > 0 })
	default:
		set = unary(intField(name), func(n int64) bool { return n != 0 })
	}
	return func(f *Frame) (bool, status) {
		value, s := set(f)
		if s == absent {
			return false, known
		}
		return value, s
	}
}

// isNull returns what tells whether the event lacks the object of that name.
func isNull(name string) eval[bool] {
	return unary(field[unsafe.Pointer](name, reflect.Pointer), func(at unsafe.Pointer) bool { return at == nil })
}
