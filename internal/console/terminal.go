package console

import (
	"bytes"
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
// When the command has the terminal for both input and output, the user's terminal is raw
// from the start. Otherwise it shares the terminal with a pipeline, such as a pager, so
// the keyboard is left alone until the command asks for it, and output stays cooked.
type terminal struct {
	in, out   *os.File
	master    *os.File
	exclusive bool
	signal    func(syscall.Signal)
	wake      int // an eventfd that interrupts the wait for keys
	wanted    atomic.Bool
	stopping  atomic.Bool
	lastKey   atomic.Int64 // Unix nanoseconds

	mu    sync.Mutex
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

func (t *terminal) inForeground() bool {
	group, err := unix.IoctlGetInt(descriptor(t.in), unix.TIOCGPGRP)
	return err != nil || group == unix.Getpgrp() // an error means that there is no job control
}

func (t *terminal) start(signal func(syscall.Signal), running *sync.WaitGroup) {
	t.signal = signal
	t.wanted.Store(t.exclusive && t.attach())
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
	if !t.inForeground() {
		return false
	}
	if t.saved != nil {
		return true
	}
	modes, err := unix.IoctlGetTermios(descriptor(t.in), unix.TCGETS)
	if err != nil {
		return false
	}
	raw := *modes
	raw.Iflag &^= unix.IGNBRK | unix.BRKINT | unix.PARMRK | unix.ISTRIP | unix.INLCR | unix.IGNCR | unix.ICRNL | unix.IXON
	raw.Lflag &^= unix.ECHO | unix.ECHONL | unix.ICANON | unix.ISIG | unix.IEXTEN
	raw.Cc[unix.VMIN], raw.Cc[unix.VTIME] = 1, 0
	if t.exclusive {
		raw.Oflag &^= unix.OPOST
	}
	t.passTypeAhead(modes)
	if unix.IoctlSetTermios(descriptor(t.in), unix.TCSETS, &raw) == nil {
		t.saved = modes
	}
	return t.saved != nil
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

func (t *terminal) relayKeys() {
	keys, literal := make([]byte, 4096), false
	for !t.stopping.Load() {
		fds, timeout := []unix.PollFd{{Fd: int32(t.wake), Events: unix.POLLIN}, {Fd: -1, Events: unix.POLLIN}}, -1
		if t.wanted.Load() {
			if timeout = foregroundPoll; t.attach() {
				fds[1].Fd, timeout = int32(descriptor(t.in)), -1
			}
		}
		_, _ = unix.Poll(fds, timeout) // after an interruption, nothing is ready
		if fds[0].Revents != 0 {
			_, _ = unix.Read(t.wake, keys[:8])
			continue
		}
		if fds[1].Revents == 0 || !t.attach() {
			continue
		}
		n, err := t.in.Read(keys)
		t.lastKey.Store(time.Now().UnixNano())
		if err != nil || !t.send(keys[:n], &literal) {
			return
		}
	}
}

// send types keys into the sandbox's terminal, and raises the signals that they stand for.
// Linux does the rest, such as the echo, but knows nothing of the sandbox's jobs.
// The flag literal says that the previous key was Ctrl-V.
func (t *terminal) send(keys []byte, literal *bool) bool {
	modes, err := unix.IoctlGetTermios(descriptor(t.master), unix.TCGETS)
	if err != nil {
		return false
	}
	var signals []syscall.Signal
	const quoting = unix.ICANON | unix.IEXTEN
	for _, key := range keys {
		switch quoted := *literal; {
		case quoted || key == 0: // a control character of 0 is switched off
			*literal = false
		case modes.Lflag&quoting == quoting && key == modes.Cc[unix.VLNEXT]:
			*literal = true
		case modes.Lflag&unix.ISIG == 0:
		case key == modes.Cc[unix.VINTR]:
			signals = append(signals, unix.SIGINT)
		case key == modes.Cc[unix.VQUIT]:
			signals = append(signals, unix.SIGQUIT)
		case key == modes.Cc[unix.VSUSP]:
			signals = append(signals, unix.SIGTSTP)
		}
	}
	// A full queue holds the write up, and that is just when Ctrl-C matters.
	for len(keys) > 0 && !t.stopping.Load() {
		n, err := unix.Write(descriptor(t.master), keys)
		for _, signal := range signals {
			t.signal(signal)
		}
		if keys, signals = keys[max(n, 0):], nil; err != nil && err != unix.EAGAIN && err != unix.EINTR { //nolint:errorlint // a bare errno
			return false
		}
		if len(keys) > 0 {
			_, _ = unix.Poll([]unix.PollFd{{Fd: int32(descriptor(t.master)), Events: unix.POLLOUT}}, foregroundPoll)
		}
	}
	return true
}

func (t *terminal) relayOutput() {
	b := make([]byte, 32<<10)
	for {
		n, err := t.master.Read(b)
		if err != nil {
			return // the kernel has ended
		}
		output := b[:n]
		t.mu.Lock()
		cooked := !t.exclusive || t.saved == nil
		t.mu.Unlock()
		if cooked { // the user's terminal adds the carriage return again
			output = bytes.ReplaceAll(output, []byte("\r\n"), []byte("\n"))
		}
		_, _ = t.out.Write(output) // if the terminal has gone, SIGHUP tells the command
	}
}

func (t *terminal) resize() {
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
