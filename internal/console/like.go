package console

import (
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/creack/pty"
	"golang.org/x/term"

	"github.com/zariba-sandbox/zariba/internal/guestinit"
)

// OpenLike is Open for a command that has its streams already, of these kinds, whatever the user's now are.
func OpenLike(streams [3]guestinit.Stream, user [3]*os.File) (*Console, error) {
	c := &Console{user: user, like: &streams}
	for fd, stream := range streams {
		if stream == guestinit.Terminal && !term.IsTerminal(descriptor(user[fd])) {
			if err := c.standIn(fd); err != nil {
				return nil, errors.Join(fmt.Errorf("making a terminal for the command: %w", err), c.Close())
			}
		}
	}
	return c.open()
}

// standIn puts a terminal that changes nothing in front of one of the user's streams.
func (c *Console) standIn(fd int) error {
	master, replica, err := pty.Open()
	if err != nil {
		return err
	}
	user, done := c.user[fd], make(chan struct{})
	c.user[fd] = replica
	c.standIns = append(c.standIns, func() {
		replica.Close()
		<-done
		master.Close()
	})
	_, err = term.MakeRaw(descriptor(replica))
	if fd == 0 {
		close(done) // nothing can end a read of the user's input
		go func() { _, _ = io.Copy(master, user) }()
	} else {
		go func() {
			defer close(done)
			_, _ = io.Copy(user, master)       // it ends with an error once the replica is closed
			_, _ = io.Copy(io.Discard, master) // if the user's end broke first
		}()
	}
	return errors.Join(err, pty.Setsize(master, &pty.Winsize{Rows: 24, Cols: 80}))
}
