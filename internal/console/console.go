// Package console connects a sandbox to the user's standard streams and terminal.
// The sandbox gets pipes and a pseudo-terminal, never the user's own files, sockets or terminal.
package console

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/zariba-sandbox/zariba/internal/guestinit"
)

// Console is the warden's side of a command's streams.
type Console struct {
	// Streams, Pipes and Terminal are the sandbox's side. Pipes has no empty slot, even
	// for a stream that is not a pipe. Terminal is nil if no stream is a terminal.
	Streams  [3]guestinit.Stream
	Pipes    [3]*os.File
	Terminal *os.File

	user     [3]*os.File
	like     *[3]guestinit.Stream // what Streams must be, or nil
	standIns []func()             // each closes a terminal that stands in for a stream of the user's
	terminal *terminal
	relays   []func()
	running  sync.WaitGroup
	// giveBack returns to the user's input file what the command did not read of it.
	giveBack func()
	lost     [3]error // by stream, why output did not reach the user
}

// Open prepares streams like the user's. Nothing moves until Start,
// after which stdin and stdout are the command's alone.
func Open(stdin, stdout, stderr *os.File) (*Console, error) {
	return (&Console{user: [3]*os.File{stdin, stdout, stderr}}).open()
}

func (c *Console) open() (*Console, error) {
	var err error
	for fd := 0; fd < len(c.user) && err == nil; fd++ {
		err = c.openStream(fd)
	}
	if err == nil && c.hasTerminal() {
		c.terminal, c.Terminal, err = openTerminal(c.user, c.Streams)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("connecting the command's streams: %w", err), c.Close())
	}
	return c, nil
}

func (c *Console) hasTerminal() bool {
	return c.Streams[0] == guestinit.Terminal || c.Streams[1] == guestinit.Terminal || c.Streams[2] == guestinit.Terminal
}

// descriptor returns f's number without making it blocking, as Fd may.
func descriptor(f *os.File) (n int) {
	if raw, err := f.SyscallConn(); err == nil && raw.Control(func(fd uintptr) { n = int(fd) }) == nil {
		return n
	}
	return -1
}

func (c *Console) openStream(fd int) error {
	user := c.user[fd]
	info, err := user.Stat()
	if err != nil {
		return err
	}
	null, _ := os.Stat(os.DevNull)
	stdout, _ := c.user[1].Stat()
	switch {
	case c.like != nil && c.like[fd] != guestinit.Pipe:
		c.Streams[fd] = c.like[fd]
	case c.like == nil && term.IsTerminal(descriptor(user)):
		c.Streams[fd] = guestinit.Terminal
	case c.like == nil && os.SameFile(info, null):
		c.Streams[fd] = guestinit.Null
	case fd == 2 && c.Streams[1] == guestinit.Pipe && os.SameFile(info, stdout):
		c.Pipes[2] = c.Pipes[1] // one pipe keeps the two in order
		return nil
	default:
		if c.Pipes[fd] = reopenPipe(user, fd == 0); c.Pipes[fd] != nil {
			c.relays = append(c.relays, func() { c.letGo(fd) })
			return nil
		}
	}
	r, w, err := os.Pipe()
	if err != nil {
		return err
	}
	ours, theirs := r, w
	if fd == 0 {
		ours, theirs = w, r
	}
	c.Pipes[fd] = theirs
	switch {
	case c.Streams[fd] != guestinit.Pipe:
		return ours.Close()
	case fd == 0:
		return c.relayInput(ours, info.Mode())
	}
	c.relays = append(c.relays, func() {
		c.running.Go(func() {
			defer c.letGo(fd)
			defer ours.Close() // so that the command gets SIGPIPE if the user's end is broken
			if _, err := io.Copy(struct{ io.Writer }{user}, struct{ io.Reader }{ours}); !errors.Is(err, unix.EPIPE) {
				c.lost[fd] = err
			}
		})
	})
	return nil
}

// letGo turns the user's stdin or stdout into /dev/null, so that its other end sees it
// when the command closes it. Zariba still needs stderr.
func (c *Console) letGo(fd int) {
	if fd == 2 {
		return
	}
	if null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0); err == nil {
		to, flags := descriptor(c.user[fd]), 0
		if to > 2 { // a child's stream, which no other child's kernel must inherit
			flags = unix.O_CLOEXEC
		}
		_ = unix.Dup3(descriptor(null), to, flags) // or else it ends with Zariba
		null.Close()
	}
}

// reopenPipe returns a descriptor of its own for an anonymous pipe, or nil. Handing that
// over costs no copy, and the command takes no more input than it reads.
func reopenPipe(f *os.File, read bool) *os.File {
	var fs unix.Statfs_t
	if unix.Fstatfs(descriptor(f), &fs) != nil || fs.Type != unix.PIPEFS_MAGIC {
		return nil
	}
	flags := os.O_WRONLY
	if read {
		flags = os.O_RDONLY
	}
	pipe, err := os.OpenFile("/proc/self/fd/"+strconv.Itoa(descriptor(f)), flags|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil // it belongs to another user, or its reader has gone
	}
	return pipe
}

// Start lets go of the sandbox's side, which the kernel has by now, and starts relaying.
// The function signal sends a signal to the job that has the terminal.
func (c *Console) Start(signal func(syscall.Signal)) {
	c.release()
	for _, relay := range c.relays {
		relay()
	}
	if c.terminal != nil {
		c.terminal.start(signal, &c.running)
	}
}

func (c *Console) release() {
	for _, f := range append(c.Pipes[:], c.Terminal) {
		f.Close()
	}
}

// WantKeys hands the user's keyboard to the sandbox, as soon as this job is in the foreground.
func (c *Console) WantKeys() {
	if c.terminal != nil {
		c.terminal.want()
	}
}

// Resize passes on the size of the user's terminal, if it has changed.
func (c *Console) Resize() {
	if c.terminal != nil {
		c.terminal.resize()
	}
}

// Continue takes the terminal back after this job has been stopped.
func (c *Console) Continue() {
	if c.terminal != nil {
		c.terminal.resume()
	}
}

// Interactive reports whether a key was typed a moment ago, so that somebody is there.
func (c *Console) Interactive() bool {
	return c.terminal != nil && time.Since(time.Unix(0, c.terminal.lastKey.Load())) < attention
}

// Suspend stops this job as Ctrl-Z would, and returns when it is continued.
func (c *Console) Suspend() {
	if c.terminal == nil {
		stopJob(false)
		return
	}
	c.terminal.suspend()
}

// Close waits for the last output and restores the terminal. The kernel must have ended.
func (c *Console) Close() error {
	c.release()
	if c.terminal != nil {
		c.terminal.stopInput()
	}
	c.running.Wait()
	if c.giveBack != nil {
		c.giveBack()
	}
	if c.terminal != nil {
		c.terminal.close()
	}
	for _, closeStandIn := range c.standIns {
		closeStandIn()
	}
	if err := errors.Join(c.lost[:]...); err != nil {
		return fmt.Errorf("some of the command's output is lost: %w", err)
	}
	return nil
}
