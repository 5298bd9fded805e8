package console

import (
	"errors"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

const (
	// loan is the smallest size of a pipe, at which it is writable only when it is empty.
	loan = 4096
	// A command that has taken maxLent bytes a loan at a time gets the rest in bulk.
	maxLent  = 1 << 20
	bulkSize = 64 << 10
)

// relayInput feeds the user's stdin into pipe, and leaves there what the command does not read.
func (c *Console) relayInput(pipe *os.File, mode fs.FileMode) error {
	stdin := c.user[0]
	if mode.IsRegular() {
		return c.relayFile(pipe)
	}
	show := showerFor(descriptor(stdin), mode)
	if _, err := unix.FcntlInt(uintptr(descriptor(pipe)), unix.F_SETPIPE_SZ, loan); err != nil {
		return err
	}
	c.relays = append(c.relays, func() {
		c.running.Go(func() {
			if show != nil && !lend(descriptor(stdin), descriptor(pipe), show) {
				pipe.Close()
				return
			}
			_, _ = unix.FcntlInt(uintptr(descriptor(pipe)), unix.F_SETPIPE_SZ, bulkSize) // only for speed
			// Nothing can wake a read of the user's stdin, so nobody waits for this.
			go func() {
				defer pipe.Close()
				_, _ = io.Copy(pipe, struct{ io.Reader }{stdin}) // any error is the end of input
			}()
		})
	})
	return nil
}

// shower copies the next bytes of a stream to an empty pipe, without taking them or waiting.
type shower func(from, pipe int) (int, error)

// showerFor returns nil for a stream that cannot be read ahead.
func showerFor(fd int, mode fs.FileMode) shower {
	if mode&fs.ModeNamedPipe != 0 {
		return func(from, pipe int) (int, error) {
			n, err := unix.Tee(from, pipe, loan, unix.SPLICE_F_NONBLOCK)
			return int(n), err
		}
	}
	if kind, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE); err != nil || kind != unix.SOCK_STREAM {
		return nil
	}
	b := make([]byte, loan)
	return func(from, pipe int) (int, error) {
		n, _, err := unix.Recvfrom(from, b, unix.MSG_PEEK|unix.MSG_DONTWAIT)
		if err != nil {
			return 0, err
		}
		return unix.Write(pipe, b[:n])
	}
}

// lend shows input to the command and then takes from the stream only what it has read.
// It reports whether it stopped at maxLent, rather than at the end of either side.
func lend(from, pipe int, show shower) bool {
	b := make([]byte, loan)
	for lent := 0; lent < maxLent; {
		fds := []unix.PollFd{{Fd: int32(from), Events: unix.POLLIN}, {Fd: int32(pipe)}}
		if await(fds, -1); fds[1].Revents != 0 {
			return false
		}
		n, err := show(from, pipe)
		if mustRetry(err) {
			continue
		} else if n <= 0 {
			return false
		}
		await([]unix.PollFd{{Fd: int32(pipe), Events: unix.POLLOUT}}, -1)
		unread, err := unix.IoctlGetInt(pipe, unix.TIOCINQ)
		// Another reader may have been quicker.
		if await(fds[:1], 0); err == nil && unread < n && fds[0].Revents != 0 {
			_, err = unix.Read(from, b[:n-unread])
		}
		if err != nil || unread > 0 {
			return false
		}
		lent += n
	}
	return true
}

func await(fds []unix.PollFd, timeout int) {
	for {
		if _, err := unix.Poll(fds, timeout); !errors.Is(err, unix.EINTR) {
			return
		}
	}
}

func mustRetry(err error) bool { return errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR) }

// relayFile reads ahead freely, since giveBack can seek.
func (c *Console) relayFile(pipe *os.File) error {
	stdin := c.user[0]
	start, err := stdin.Seek(0, io.SeekCurrent)
	if err != nil {
		return err
	}
	unread, err := unix.FcntlInt(uintptr(descriptor(c.Pipes[0])), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return err
	}
	c.relays = append(c.relays, func() {
		sent := make(chan int64)
		go func() {
			n, _ := io.Copy(struct{ io.Writer }{pipe}, struct{ io.Reader }{stdin})
			pipe.Close()
			sent <- n
		}()
		c.giveBack = func() {
			defer unix.Close(unread)
			pipe.Close()
			n := <-sent
			if left, err := unix.IoctlGetInt(unread, unix.TIOCINQ); err == nil {
				_, _ = stdin.Seek(start+n-int64(left), io.SeekStart) // it worked above
			}
		}
	})
	return nil
}
