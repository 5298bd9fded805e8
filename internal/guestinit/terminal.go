package guestinit

import (
	"bytes"
	"errors"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

func openTerminal(size uint32) (master, replica *os.File, _ error) {
	const flags = unix.O_RDWR | unix.O_NOCTTY | unix.O_CLOEXEC
	fd, err := unix.Open("/dev/pts/ptmx", flags|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, nil, err
	}
	master = os.NewFile(uintptr(fd), "terminal")
	index, err := unix.IoctlGetUint32(fd, unix.TIOCGPTN)
	if err = errors.Join(err, unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0)); err == nil {
		fd, err = unix.Open("/dev/pts/"+strconv.Itoa(int(index)), flags, 0)
	}
	if err != nil {
		return master, nil, err
	}
	resize(master, size)
	return master, os.NewFile(uintptr(fd), "terminal"), nil
}

func resize(master *os.File, size uint32) {
	withFD(master, func(fd int) {
		_ = unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Row: uint16(size >> 16), Col: uint16(size)}) // a terminal takes any
	})
}

// typeInto types keys, or an end of file if there are none.
func typeInto(master *os.File, keys []byte) {
	var modes *unix.Termios
	if withFD(master, func(fd int) { modes, _ = unix.IoctlGetTermios(fd, unix.TCGETS) }); modes == nil {
		return // it is closed
	}
	if len(keys) == 0 {
		keys = []byte{modes.Cc[unix.VEOF]}
	}
	// gVisor raises signals for these keys even in raw mode, where an editor expects to read them.
	// So for the time of this write, they are given a value that the keys do not hold.
	signalling := []int{unix.VINTR, unix.VQUIT, unix.VSUSP}
	muted := *modes
	for _, i := range signalling {
		for modes.Lflag&unix.ISIG == 0 && bytes.IndexByte(keys, muted.Cc[i]) >= 0 && muted.Cc[i] != 0xff {
			muted.Cc[i] = max(muted.Cc[i], 0xf7) + 1 // UTF-8 has none from 0xf8
		}
	}
	if muted != *modes {
		withFD(master, func(fd int) { _ = unix.IoctlSetTermios(fd, unix.TCSETS, &muted) }) // as TCGETS worked
		defer withFD(master, func(fd int) {
			if now, err := unix.IoctlGetTermios(fd, unix.TCGETS); err == nil && *now == muted { // unless the program has set others
				_ = unix.IoctlSetTermios(fd, unix.TCSETS, modes)
			}
		})
	}
	_, _ = master.Write(keys) // the command may have ended
}
