package console

import (
	"errors"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"github.com/zariba-sandbox/zariba/internal/guestinit"
)

// foregroundPoll is how often, in milliseconds, a background job that wants keys looks
// whether it has been brought to the foreground. No signal says so.
const foregroundPoll = 100

// attention is how long after a key a command that stops itself takes the job with it.
const attention = 10 * time.Second

// terminal relays between the user's terminal and the sandbox's.
//
// The user's terminal is left alone until the command reads keys or changes modes, so that
// what is typed meanwhile stays for the user's shell, or for a pager in the same pipeline.
// From then on it is raw: for output too, if the command has it for both input and output.
type terminal struct {
	in, out   *os.File
	master    *os.File
	exclusive bool
	initial   unix.Termios // the modes that the sandbox's terminal began with
	signal    func(syscall.Signal)
	wake      int // an eventfd that interrupts the wait for keys
	wanted    atomic.Bool
	stopping  atomic.Bool
	lastKey   atomic.Int64 // Unix nanoseconds

	mu    sync.Mutex    // also keeps master open
	saved *unix.Termios // the user's modes, while the terminal is raw
	size  unix.Winsize
}

func openTerminal(user [3]*os.File, streams [3]guestinit.Stream) (*terminal, *os.File, error) {
	t := &terminal{exclusive: streams[0] == guestinit.Terminal && streams[1] == guestinit.Terminal}
	for _, fd := range []int{0, 2, 1} {
		if streams[fd] == guestinit.Terminal {
			t.out = user[fd]
		}
	}
	if t.in = user[0]; streams[0] != guestinit.Terminal {
		t.in = t.out // terminals are opened to read and write; if not, there are no keys
	}
	modes, err := unix.IoctlGetTermios(descriptor(t.in), unix.TCGETS)
	if err != nil {
		return nil, nil, err
	}
	if t.wake, err = unix.Eventfd(0, unix.EFD_CLOEXEC); err != nil {
		return nil, nil, err
	}
	var replica *os.File
	if t.master, replica, err = pty.Open(); err != nil {
		unix.Close(t.wake)
		return nil, nil, err
	}
	// Neither a full queue nor a silent sandbox may hold a goroutine beyond the sandbox's end.
	if t.master, err = pollable(t.master); err != nil {
		return nil, replica, errors.Join(err, unix.Close(t.wake))
	}
	// In the background, the modes are another program's, and a new terminal's are better.
	if t.inForeground() {
		err = unix.IoctlSetTermios(descriptor(replica), unix.TCSETS, modes)
	}
	if modes = t.modes(); modes != nil {
		t.initial = *modes
	}
	t.resize()
	return t, replica, err
}

// pollable replaces f with a non-blocking copy.
func pollable(f *os.File) (*os.File, error) {
	defer f.Close()
	fd, err := unix.FcntlInt(f.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	err = unix.SetNonblock(fd, true)
	return os.NewFile(uintptr(fd), f.Name()), err
}

// modes returns those of the sandbox's terminal, or nil once it is hung up.
func (t *terminal) modes() *unix.Termios {
	t.mu.Lock()
	defer t.mu.Unlock()
	modes, err := unix.IoctlGetTermios(descriptor(t.master), unix.TCGETS)
	if err != nil {
		return nil
	}
	return modes
}

func (t *terminal) inForeground() bool {
	group, err := unix.IoctlGetInt(descriptor(t.in), unix.TIOCGPGRP)
	return err != nil || group == unix.Getpgrp() // an error means that there is no job control
}

func (t *terminal) start(signal func(syscall.Signal), running *sync.WaitGroup) {
	t.signal = signal
	running.Go(t.relayKeys)
	running.Go(t.relayOutput)
}

func (t *terminal) want() {
	if !t.wanted.Swap(true) {
		t.interrupt()
	}
}

func (t *terminal) stopInput() {
	t.stopping.Store(true)
	t.interrupt()
}

func (t *terminal) interrupt() {
	_, _ = unix.Write(t.wake, []byte{1, 0, 0, 0, 0, 0, 0, 0}) // the counter cannot fill up
}

// attach makes the user's terminal raw if this job may, and reports whether it is.
func (t *terminal) attach() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.inForeground() || t.stopping.Load() {
		return false
	}
	if t.saved != nil {
		return true
	}
	modes, err := unix.IoctlGetTermios(descriptor(t.in), unix.TCGETS)
	if err != nil {
		return false
	}
	t.passTypeAhead(modes)
	if t.makeRaw(*modes) == nil {
		t.saved = modes
	}
	return t.saved != nil
}

func (t *terminal) makeRaw(modes unix.Termios) error {
	modes.Iflag &^= unix.IGNBRK | unix.BRKINT | unix.PARMRK | unix.ISTRIP | unix.INLCR | unix.IGNCR | unix.ICRNL | unix.IXON
	modes.Lflag &^= unix.ECHO | unix.ECHONL | unix.ICANON | unix.ISIG | unix.IEXTEN
	modes.Cc[unix.VMIN], modes.Cc[unix.VTIME] = 1, 0
	if t.exclusive {
		modes.Oflag &^= unix.OPOST
	}
	return unix.IoctlSetTermios(descriptor(t.in), unix.TCSETS, &modes)
}

// passTypeAhead hands over the lines that were typed while the terminal was cooked.
// Going raw first would turn an end of file among them into a NUL.
func (t *terminal) passTypeAhead(modes *unix.Termios) {
	line := make([]byte, 4096)
	for typed := 0; modes.Lflag&unix.ICANON != 0 && typed < len(line); {
		ready := []unix.PollFd{{Fd: int32(descriptor(t.in)), Events: unix.POLLIN}}
		if _, _ = unix.Poll(ready, 0); ready[0].Revents != unix.POLLIN {
			return
		}
		n, err := unix.Read(descriptor(t.in), line[:len(line)-1])
		if err != nil {
			return
		}
		if n == 0 || line[n-1] != '\n' {
			line[n] = modes.Cc[unix.VEOF]
			n++
		}
		_, _ = t.master.Write(line[:n]) // the queue is empty, and as long as ours
		typed += n
	}
}

// restore needs t.mu.
func (t *terminal) restore() {
	if t.saved != nil {
		_ = unix.IoctlSetTermios(descriptor(t.in), unix.TCSETS, t.saved) // fails if the terminal has gone
		t.saved = nil
	}
}

func (t *terminal) resize() {
	t.mu.Lock()
	defer t.mu.Unlock()
	size, err := unix.IoctlGetWinsize(descriptor(t.out), unix.TIOCGWINSZ)
	if err != nil || *size == t.size {
		return
	}
	t.size = *size
	if unix.IoctlSetWinsize(descriptor(t.master), unix.TIOCSWINSZ, size) == nil && t.signal != nil {
		t.signal(unix.SIGWINCH)
	}
}

func (t *terminal) suspend() {
	t.mu.Lock()
	// A raw terminal has not stopped the rest of this job, such as a script that runs Zariba.
	wholeJob := t.saved != nil
	t.restore()
	stopJob(wholeJob)
	t.mu.Unlock()
	t.resume()
}

func (t *terminal) resume() {
	t.mu.Lock()
	// After SIGSTOP, which gave no chance to restore the modes, the shell has put in its own.
	if t.saved != nil && (!t.inForeground() || t.makeRaw(*t.saved) != nil) {
		t.saved = nil
	}
	t.mu.Unlock()
	if t.wanted.Load() {
		t.attach()
	}
	t.interrupt()
	t.resize()
}

func (t *terminal) close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.restore()
	t.master.Close()
	unix.Close(t.wake)
}

// stopJob stops this process with SIGTSTP, which it otherwise catches, and returns when
// it is continued, or at once if there is no shell that could continue it.
func stopJob(wholeGroup bool) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	type action struct{ handler, flags, restorer, mask uintptr }
	swap := func(to action) (old action) {
		_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(unix.SIGTSTP), uintptr(unsafe.Pointer(&to)), uintptr(unsafe.Pointer(&old)), 8, 0, 0)
		return old
	}
	const byDefault, ignored = 0, 1
	defer swap(swap(action{handler: ignored}))
	if wholeGroup {
		_ = unix.Kill(0, unix.SIGTSTP)
	}
	swap(action{handler: byDefault})
	// Sent to this very thread, the signal acts before the call returns.
	_ = unix.Tgkill(unix.Getpid(), unix.Gettid(), unix.SIGTSTP)
}
