package console

import (
	"bytes"
	"errors"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// hangUpDelay lets SIGHUP, which has further to go, reach the command before the end of its input.
	hangUpDelay = 200 * time.Millisecond
	// lineFeedDelay is how long a carriage return waits for the line feed that may follow it.
	lineFeedDelay = 5 * time.Millisecond
)

func (t *terminal) relayKeys() {
	keys, literal := make([]byte, 4096), false
	for !t.stopping.Load() {
		fds, timeout := []unix.PollFd{{Fd: int32(t.wake), Events: unix.POLLIN}, {Fd: int32(descriptor(t.in))}}, -1
		if t.wanted.Load() {
			if timeout = foregroundPoll; t.attach() {
				fds[1].Events, timeout = unix.POLLIN, -1
				t.resize() // a background job is not told of a new size
			}
		}
		_, _ = unix.Poll(fds, timeout) // after an interruption, nothing is ready
		switch {
		case fds[0].Revents != 0:
			_, _ = unix.Read(t.wake, keys[:8])
		case fds[1].Revents&^unix.POLLIN != 0:
			t.hangUp()
			return
		case fds[1].Revents != 0 && t.attach():
			n, err := unix.Read(descriptor(t.in), keys)
			if errors.Is(err, unix.EBADF) {
				return // it is open only for writing
			}
			if n > 0 {
				t.lastKey.Store(time.Now().UnixNano())
				t.send(keys[:n], &literal)
			}
		}
	}
}

// hangUp does to the sandbox's terminal what has happened to the user's.
func (t *terminal) hangUp() {
	time.Sleep(hangUpDelay)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.master.Close()
}

// send types keys into the sandbox's terminal, and raises the signals that they stand for.
// Linux does the rest, such as the echo, but knows nothing of the sandbox's jobs.
// The flag literal says that the previous key was Ctrl-V.
func (t *terminal) send(keys []byte, literal *bool) {
	modes := t.modes()
	if modes == nil {
		return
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
		if keys, signals = keys[max(n, 0):], nil; err != nil && !mustRetry(err) {
			return
		}
		if len(keys) > 0 {
			_, _ = unix.Poll([]unix.PollFd{{Fd: int32(descriptor(t.master)), Events: unix.POLLOUT}}, foregroundPoll)
		}
	}
}

func (t *terminal) relayOutput() {
	b := make([]byte, 32<<10)
	for {
		n, err := t.master.Read(b[:len(b)-1])
		if err != nil {
			return // the kernel has ended
		}
		// The kernel's word that it wants keys may be slower than a password prompt.
		if modes := t.modes(); t.wanted.Load() || modes != nil && *modes != t.initial {
			t.want()
			t.attach()
		}
		if b[n-1] == '\r' && t.addsReturns() && t.master.SetReadDeadline(time.Now().Add(lineFeedDelay)) == nil {
			more, _ := t.master.Read(b[n : n+1])
			n += more
			_ = t.master.SetReadDeadline(time.Time{}) // it worked above
		}
		output := b[:n]
		if t.addsReturns() {
			output = bytes.ReplaceAll(output, []byte("\r\n"), []byte("\n"))
		}
		_, _ = t.out.Write(output) // if the terminal has gone, hangUp tells the command
	}
}

// addsReturns reports whether the user's terminal puts a carriage return before each line feed.
func (t *terminal) addsReturns() bool {
	modes, err := unix.IoctlGetTermios(descriptor(t.out), unix.TCGETS)
	return err == nil && modes.Oflag&(unix.OPOST|unix.ONLCR) == unix.OPOST|unix.ONLCR
}
