// Package notify gets a person's attention while a sandbox has their terminal.
package notify

import (
	"context"
	"fmt"
	"html"
	"os"
	"sync"
	"time"

	"github.com/godbus/dbus/v5"
	"golang.org/x/sys/unix"

	"github.com/zariba-sandbox/zariba/internal/plain"
)

const (
	// maxQueued notices wait to be shown. Further ones are dropped: the log has them all.
	maxQueued = 64
	// quietTime follows each bell and desktop notification, so that a workload cannot make them a din.
	quietTime      = 3 * time.Second
	desktopTimeout = 2 * time.Second
	closeTimeout   = 200 * time.Millisecond
	maxBodyRunes   = 300
)

// Notice is one thing to tell.
type Notice struct {
	Title, Body string
	Next        string // what the person can do about it
	Urgent      bool   // ring the bell and tell the desktop
}

// Notifier shows notices from a goroutine of its own, since a terminal or a pipe may block.
type Notifier struct {
	lines *os.File // nil for none
	start sync.Once
	queue chan Notice
	stop  chan struct{}
	done  chan struct{}
}

// New returns a Notifier that prints to lines, unless that is nil or a program is drawing on it.
func New(lines *os.File) *Notifier {
	return &Notifier{lines: lines, queue: make(chan Notice, maxQueued), stop: make(chan struct{}), done: make(chan struct{})}
}

// Tell never waits.
func (n *Notifier) Tell(notice Notice) {
	n.start.Do(func() { go n.run() })
	select {
	case n.queue <- notice:
	default:
	}
}

// Close drops what has not been shown. It does not wait long for a write that is blocked.
func (n *Notifier) Close() {
	n.start.Do(func() { close(n.done) })
	close(n.stop)
	select {
	case <-n.done:
	case <-time.After(closeTimeout):
	}
}

func (n *Notifier) run() {
	defer close(n.done)
	var quiet <-chan time.Time
	var due *Notice // the latest urgent one that came in a quiet time
	for {
		select {
		case notice := <-n.queue:
			if n.print(notice); notice.Urgent {
				due = &notice
			}
		case <-quiet:
			quiet = nil
		case <-n.stop:
			return
		}
		if due != nil && quiet == nil {
			alert(*due)
			due, quiet = nil, time.After(quietTime)
		}
	}
}

func (notice Notice) text() string {
	body := []rune(plain.Text(notice.Body))
	if len(body) > maxBodyRunes {
		body = append(body[:maxBodyRunes], '…')
	}
	return string(body)
}

func (n *Notifier) print(notice Notice) {
	if n.lines == nil {
		return
	}
	end := "\n"
	if raw, err := n.lines.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { // fails only once it is closed
			if modes, err := unix.IoctlGetTermios(int(fd), unix.TCGETS); err == nil && modes.Lflag&unix.ICANON == 0 {
				end = "" // a line would spoil the program's screen, and be drawn over
			} else if err == nil && modes.Oflag&unix.OPOST == 0 {
				end = "\r\n"
			}
		})
	}
	if end != "" {
		fmt.Fprint(n.lines, "zariba: ", plain.Text(notice.Title), ": ", notice.text(), "; ", plain.Text(notice.Next), end)
	}
}

// alert rings the terminal's bell. With no desktop to tell, as over SSH, it asks the terminal to tell its own.
func alert(notice Notice) {
	terminal, err := os.OpenFile("/dev/tty", os.O_WRONLY|unix.O_NOCTTY|unix.O_NONBLOCK, 0)
	if err == nil {
		defer terminal.Close()
		_ = terminal.SetWriteDeadline(time.Now().Add(desktopTimeout)) // a terminal takes one
		fmt.Fprint(terminal, "\a")
	}
	if tellDesktop(notice) != nil && err == nil {
		fmt.Fprint(terminal, "\x1b]9;Zariba: ", plain.Text(notice.Title), ": ", notice.text(), "\a")
	}
}

func tellDesktop(notice Notice) error {
	ctx, cancel := context.WithTimeout(context.Background(), desktopTimeout)
	defer cancel()
	bus, err := dbus.SessionBusPrivateNoAutoStartup(dbus.WithContext(ctx))
	if err != nil {
		return err
	}
	defer bus.Close()
	if err := bus.Auth(nil); err != nil {
		return err
	}
	if err := bus.Hello(); err != nil {
		return err
	}
	const service, serversOwnTimeout = "org.freedesktop.Notifications", int32(-1)
	body := html.EscapeString(notice.text() + "\n" + plain.Text(notice.Next)) // a server may read markup in it
	return bus.Object(service, "/org/freedesktop/Notifications").CallWithContext(ctx, service+".Notify", 0,
		"Zariba", uint32(0), "dialog-warning", "Zariba: "+plain.Text(notice.Title), body, []string{}, map[string]dbus.Variant{}, serversOwnTimeout).Err
}
