package warden

import (
	"os"
	"runtime"
)

// ballastBytes makes a busy warden collect its garbage every 16 MiB, not every 2.
// The ballast is never touched, so it takes up no memory.
const ballastBytes = 16 << 20

// tune makes the warden take less from the workload, whose cores it shares. With a thread
// for each core, it spends more on waking them than on its work. The caller keeps
// the ballast alive.
func tune() (ballast []byte) {
	if os.Getenv("GOMAXPROCS") == "" {
		runtime.GOMAXPROCS(max(1, runtime.GOMAXPROCS(0)/2))
	}
	return make([]byte, ballastBytes)
}
