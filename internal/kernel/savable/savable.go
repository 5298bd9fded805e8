// Package savable lets our own types be part of gVisor's saved state, without its code generator.
// Each such type saves one value of plain data, and pointers to fields that lead to gVisor's objects.
package savable

import (
	"encoding/gob"
	"strconv"
	"strings"

	"gvisor.dev/gvisor/pkg/state"
)

// Fields returns the StateFields of a type that saves so many pointers.
func Fields(pointers int) (names []string) {
	for i := range 1 + pointers {
		names = append(names, "field"+strconv.Itoa(i))
	}
	return names
}

// Save is a StateSave.
func Save(sink state.Sink, plain any, pointers ...any) {
	var encoded strings.Builder
	if err := gob.NewEncoder(&encoded).Encode(plain); err != nil {
		state.Failf("saving %T: %w", plain, err)
	}
	sink.SaveValue(0, encoded.String())
	for i, pointer := range pointers {
		sink.Save(1+i, pointer)
	}
}

// Load is a StateLoad. What it loads is whole only once all the state is.
func Load(source state.Source, plain any, pointers ...any) {
	source.LoadValue(0, new(string), func(encoded any) {
		if err := gob.NewDecoder(strings.NewReader(encoded.(string))).Decode(plain); err != nil {
			state.Failf("loading %T: %w", plain, err)
		}
	})
	for i, pointer := range pointers {
		source.Load(1+i, pointer)
	}
}
