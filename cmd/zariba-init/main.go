// Command zariba-init is pid 1 inside a sandbox. The kernel starts it.
package main

import (
	"os"

	"github.com/zariba-sandbox/zariba/internal/guestinit"
)

func main() {
	if err := guestinit.Main(os.Args[1:]); err != nil {
		println("zariba-init:", err.Error())
		os.Exit(guestinit.StatusOf(err))
	}
}
