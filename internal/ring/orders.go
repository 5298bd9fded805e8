package ring

import (
	"hash/fnv"
	"slices"
)

// The header also carries the blocked programs the other way. A message could arrive after the exec
// that it is meant to stop; this table is written before the record that caused it counts as handled.

// MaxBlocked is how many programs can be blocked at once.
const MaxBlocked = 256

func pathKey(path string) uint64 {
	h := fnv.New64a()
	_, _ = h.Write([]byte(path)) // never fails
	return h.Sum64() | 1         // 0 is an empty slot
}

// SetBlocked names the programs that may not start, up to MaxBlocked. With settle, each exec first waits
// until all earlier records are handled, in case one of them leads to a block. One call at a time.
func (r *Reader) SetBlocked(paths []string, settle bool) {
	r.settle.Store(settle)
	r.mem.settle.Store(settle)
	keys := make([]uint64, len(paths))
	for i, path := range paths {
		keys[i] = pathKey(path)
	}
	// A program that stays blocked stays in its slot, so that there is no moment at which it is not.
	for i, key := range r.blocked {
		if !slices.Contains(keys, key) {
			r.blocked[i] = 0
		}
	}
	for _, key := range keys {
		if free := slices.Index(r.blocked[:], 0); free >= 0 && !slices.Contains(r.blocked[:], key) {
			r.blocked[free] = key
		}
	}
	for i, key := range r.blocked {
		r.mem.blocked[i].Store(key)
	}
}

// Settling reports whether the writer may be waiting for records to be handled.
func (r *Reader) Settling() bool { return r.settle.Load() }

// Blocked reports whether the reader has blocked the program at path.
func (w *Writer) Blocked(path string) bool {
	key := pathKey(path)
	for i := range w.mem.blocked {
		if w.mem.blocked[i].Load() == key {
			return true
		}
	}
	return false
}

// Unsettled returns a function that reports whether an exec that begins now must still wait.
func (w *Writer) Unsettled() func() bool {
	head := w.mem.head.Load()
	return func() bool { return w.mem.settle.Load() && w.mem.tail.Load() < head }
}

// SetHashAll asks for the hash of all code that is loaded from now on, also of what cannot have changed.
func (r *Reader) SetHashAll(all bool) { r.mem.hashAll.Store(all) }

// HashAll reports what the reader has asked for.
func (w *Writer) HashAll() bool { return w.mem.hashAll.Load() }
