// Package idle keeps a kernel whose programs all wait from using the CPU.
//
// gVisor's systrap tunes itself from a goroutine that wakes every 400 µs for ever. That takes 3% of a core,
// so 60 idle sandboxes would fill two. It has no setting, so this package reaches into its state. The types
// below repeat the layout of those in systrap's metrics.go, which the test checks against the linked version.
package idle

import (
	"sync/atomic"
	"time"
	_ "unsafe" // for go:linkname

	"gvisor.dev/gvisor/pkg/hostarch"
	_ "gvisor.dev/gvisor/pkg/sentry/platform/systrap" // which has the variables
)

const (
	// After quietRounds without a system call, each round takes nap. The tuning then resumes that much later.
	quietRounds = 20
	nap         = 100 * time.Millisecond
)

type buckets [80]atomic.Uint64

type flag struct {
	_ [hostarch.CacheLineSize]byte
	_ uint32
}

type tuning struct {
	_        [2]buckets
	backOffs [2]int
	_        [4]int
	_        [5]flag
	_        [hostarch.CacheLineSize]byte
	round    func(*tuning) // each round sets the next
}

//go:linkname state gvisor.dev/gvisor/pkg/sentry/platform/systrap.fastpath
var state tuning

//go:linkname latencies gvisor.dev/gvisor/pkg/sentry/platform/systrap.latencies
var latencies [2]buckets

func recorded() (count uint64) {
	for side := range latencies {
		for i := range latencies[side] {
			count += latencies[side][i].Load()
		}
	}
	return count
}

// Allow lets the tuning rest. It must be called before the platform is made.
func Allow() { wrap(time.Sleep) }

func wrap(sleep func(time.Duration)) {
	var self func(*tuning)
	next, left, quiet := state.round, uint64(0), 0
	self = func(s *tuning) {
		if quiet++; recorded() != left {
			quiet = 0
		} else if quiet > quietRounds {
			sleep(nap)
		}
		s.round = next
		next(s)
		next, s.round, left = s.round, self, recorded()
	}
	state.round = self
}
