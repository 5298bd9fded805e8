package query

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/google/cel-go/common/types"
	"github.com/google/cel-go/common/types/ref"
)

// errAbsent is the value of a field of an object that the event lacks. As a CEL error it
// passes through comparisons and negation, and gives way to the other side of && and ||.
var errAbsent = errors.New("the event has no such value")

// schema shows Go structs to CEL under their JSON names, so that a field added to
// the event needs no change here.
type schema struct {
	types.Provider
	objects map[string]map[string]*types.FieldType // by type name, then by field name
}

// FindStructType implements types.Provider.
func (s *schema) FindStructType(name string) (*types.Type, bool) {
	if s.objects[name] != nil {
		return types.NewTypeTypeWithParam(types.NewObjectType(name)), true
	}
	return s.Provider.FindStructType(name)
}

// FindStructFieldNames implements types.Provider.
func (s *schema) FindStructFieldNames(name string) ([]string, bool) {
	return slices.Sorted(maps.Keys(s.objects[name])), s.objects[name] != nil
}

// FindStructFieldType implements types.Provider.
func (s *schema) FindStructFieldType(name, field string) (*types.FieldType, bool) {
	t, ok := s.objects[name][field]
	return t, ok
}

// fields describes the struct that t points to. They are read from such a pointer.
func (s *schema) fields(t reflect.Type) (map[string]*types.FieldType, error) {
	fields := make(map[string]*types.FieldType)
	for f := range t.Elem().Fields() {
		celType, convert, err := s.describe(f.Type)
		if err != nil {
			return nil, fmt.Errorf("field %s: %w", f.Name, err)
		}
		get := func(from any) (reflect.Value, bool) {
			if v := reflect.ValueOf(from); v.IsValid() && v.Type() == t && !v.IsNil() {
				return v.Elem().Field(f.Index[0]), true
			}
			return reflect.Value{}, false
		}
		name, _, _ := strings.Cut(f.Tag.Get("json"), ",")
		fields[name] = &types.FieldType{
			Type: celType,
			IsSet: func(from any) bool {
				v, ok := get(from)
				if ok && (v.Kind() == reflect.Slice || v.Kind() == reflect.Map) {
					return v.Len() > 0
				}
				return ok && !v.IsZero()
			},
			GetFrom: func(from any) (any, error) {
				if v, ok := get(from); ok {
					return convert(v), nil
				}
				return nil, errAbsent
			},
		}
	}
	return fields, nil
}

// describe returns the CEL type for t, and how to convert its values. Every number
// is an int, so that a filter can say port == 443 and not 443u.
func (s *schema) describe(t reflect.Type) (*types.Type, func(reflect.Value) ref.Val, error) {
	native := func(v reflect.Value) ref.Val { return types.DefaultTypeAdapter.NativeToValue(v.Interface()) }
	switch zero := reflect.Zero(t); {
	case t == reflect.TypeFor[time.Time]():
		return types.TimestampType, native, nil
	case t == reflect.TypeFor[[]string]():
		return types.NewListType(types.StringType), native, nil
	case t == reflect.TypeFor[[]uint64]():
		return types.NewListType(types.IntType), func(v reflect.Value) ref.Val {
			numbers := make([]int64, v.Len())
			for i := range numbers {
				numbers[i] = int64(min(v.Index(i).Uint(), math.MaxInt64))
			}
			return types.DefaultTypeAdapter.NativeToValue(numbers)
		}, nil
	case t == reflect.TypeFor[map[string]string]():
		return types.NewMapType(types.StringType, types.StringType), native, nil
	case t.Kind() == reflect.Bool:
		return types.BoolType, native, nil
	case t.Kind() == reflect.String:
		return types.StringType, func(v reflect.Value) ref.Val { return types.String(v.String()) }, nil
	case zero.CanInt():
		return types.IntType, func(v reflect.Value) ref.Val { return types.Int(v.Int()) }, nil
	case zero.CanUint():
		return types.IntType, func(v reflect.Value) ref.Val { return types.Int(min(v.Uint(), math.MaxInt64)) }, nil
	case t == reflect.TypeFor[*int]():
		return types.IntType, func(v reflect.Value) ref.Val {
			if v.IsNil() {
				return types.WrapErr(errAbsent)
			}
			return types.Int(v.Elem().Int())
		}, nil
	case t.Kind() == reflect.Pointer && t.Elem().Kind() == reflect.Struct:
		celType := types.NewObjectType(t.Elem().String())
		fields, err := s.fields(t)
		s.objects[celType.TypeName()] = fields
		return celType, func(v reflect.Value) ref.Val {
			if v.IsNil() {
				return types.NullValue
			}
			return object{celType, v.Interface()}
		}, err
	}
	return nil, nil, fmt.Errorf("filters cannot see a %s", t)
}

// object is one of an event's objects as a CEL value.
type object struct {
	celType *types.Type
	pointer any
}

// ConvertToNative implements ref.Val.
func (o object) ConvertToNative(to reflect.Type) (any, error) {
	return nil, fmt.Errorf("cannot convert %s to %s", o.celType, to)
}

// ConvertToType implements ref.Val.
func (o object) ConvertToType(to ref.Type) ref.Val {
	if to == types.TypeType {
		return o.celType
	}
	return types.NewErr("cannot convert %s to %s", o.celType, to)
}

// Equal implements ref.Val.
func (o object) Equal(other ref.Val) ref.Val {
	p, ok := other.(object)
	return types.Bool(ok && o.pointer == p.pointer)
}

// Type implements ref.Val.
func (o object) Type() ref.Type { return o.celType }

// Value implements ref.Val.
func (o object) Value() any { return o.pointer }
