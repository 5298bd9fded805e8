package agent

import (
	"crypto/sha256"
	"fmt"
	"sync"
)

// maxRecent is how many entries a table is sure to remember. It holds twice as many at most.
const maxRecent = 16384

type digest [16]byte

func digestOf(parts ...string) digest {
	h := sha256.New()
	for _, part := range parts {
		fmt.Fprintf(h, "%d:%s", len(part), part)
	}
	return digest(h.Sum(nil))
}

// recent is a table that forgets what has not been written for long. It is safe for concurrent use.
type recent[T any] struct {
	mu         sync.Mutex
	young, old map[digest]T
}

// update replaces an entry with what change makes of it.
func (r *recent[T]) update(key digest, change func(was T, found bool) T) {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := change(r.remove(key))
	if r.young == nil || len(r.young) >= maxRecent {
		r.young, r.old = map[digest]T{}, r.young
	}
	r.young[key] = now
}

func (r *recent[T]) take(key digest) (T, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.remove(key)
}

func (r *recent[T]) remove(key digest) (T, bool) {
	was, found := r.young[key]
	if !found {
		was, found = r.old[key]
	}
	delete(r.young, key)
	delete(r.old, key)
	return was, found
}
