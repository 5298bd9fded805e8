// Command zariba-init is pid 1 inside a sandbox. The kernel starts it.
package main

import (
	"os"

	"github.com/zariba-sandbox/zariba/internal/guestinit"
)

func main() {
	if len(os.Args) > 1 && os.Args[1] == guestinit.RunArg {
		os.Exit(guestinit.RunChild(os.Args[2:]))
	}
	if err := guestinit.Main(os.Args[1:]); err != nil {
		println("zariba-init:", err.Error())
		os.Exit(guestinit.StatusOf(err))
	}
}
