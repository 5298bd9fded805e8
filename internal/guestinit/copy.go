package guestinit

import (
	"bufio"
	"errors"
	"os"
	"syscall"

	"github.com/zariba-sandbox/zariba/internal/tree"
)

// The arguments with which pid 1's program, run as an Exec, does the sandbox's half of a copy.
// As a process of the workload, it passes the guard like any other.
const (
	PackArg   = "pack"   // SOURCE, to stdout
	UnpackArg = "unpack" // DESTINATION NAME, from stdin; NAME is the source's, for a destination that is a folder
)

func copyFiles(args []string) error {
	switch {
	case len(args) == 2 && args[0] == PackArg:
		out := bufio.NewWriterSize(os.Stdout, MaxData)
		return errors.Join(tree.Pack(out, args[1], nil), out.Flush())
	case len(args) == 3 && args[0] == UnpackArg:
		return tree.Unpack(bufio.NewReaderSize(os.Stdin, MaxData), args[1], args[2], nil)
	case len(args) == 5:
		return fileAct(args)
	case len(args) == 1 && args[0] == NothingArg:
		return nil
	case len(args) == 1 && args[0] == IdleArg:
		for {
			_ = syscall.Pause() // it only ever fails
		}
	}
	return errors.New("this program runs only inside a sandbox")
}
