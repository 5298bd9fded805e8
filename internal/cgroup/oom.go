package cgroup

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// Version 1 gives notice before the kill is counted, and none of a kill by the
// host-wide killer. So the count is read often after a notice, and now and then without.
const (
	alertInterval = 5 * time.Millisecond
	idleInterval  = time.Second
)

// oomWatch follows a cgroup's count of out-of-memory kills.
type oomWatch struct {
	dir, file string
	notices   *os.File      // readable when the count may change; closed by stop
	ended     chan struct{} // closed by run

	once   sync.Once
	killed chan struct{} // closed by the first check that counts a kill
}

func watchOOM(n node) (*oomWatch, error) {
	w := &oomWatch{dir: n.dir, file: "memory.oom_control", ended: make(chan struct{}), killed: make(chan struct{})}
	subscribe := subscribeV1
	if n.v2 {
		w.file, subscribe = "memory.events", subscribeV2
	}
	_, err := counter(w.dir, w.file, "oom_kill")
	if err == nil {
		w.notices, err = subscribe(filepath.Join(w.dir, w.file))
	}
	if err != nil {
		return nil, fmt.Errorf("watching for out-of-memory kills: %w", err)
	}
	go w.run()
	return w, nil
}

func subscribeV1(path string) (*os.File, error) {
	control, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer control.Close()
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, os.NewSyscallError("eventfd", err)
	}
	notices := os.NewFile(uintptr(fd), "eventfd")
	if err := write(filepath.Dir(path), "cgroup.event_control", fmt.Sprintf("%d %d", fd, control.Fd())); err != nil {
		notices.Close()
		return nil, err
	}
	return notices, nil
}

func subscribeV2(path string) (*os.File, error) {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return nil, os.NewSyscallError("inotify_init1", err)
	}
	notices := os.NewFile(uintptr(fd), "inotify")
	if _, err := unix.InotifyAddWatch(fd, path, unix.IN_MODIFY); err != nil {
		notices.Close()
		return nil, os.NewSyscallError("inotify_add_watch", err)
	}
	return notices, nil
}

func (w *oomWatch) run() {
	defer close(w.ended)
	buf := make([]byte, 4096)
	var lastNotice time.Time
	for !w.check() {
		interval := idleInterval
		if time.Since(lastNotice) < idleInterval {
			interval = alertInterval
		}
		if w.notices.SetReadDeadline(time.Now().Add(interval)) != nil {
			return // stopped
		}
		if _, err := w.notices.Read(buf); !errors.Is(err, os.ErrDeadlineExceeded) {
			lastNotice = time.Now()
		}
	}
}

// check reports whether a kill has been counted, now or earlier.
func (w *oomWatch) check() bool {
	if kills, _ := counter(w.dir, w.file, "oom_kill"); kills > 0 {
		w.once.Do(func() { close(w.killed) })
	}
	select {
	case <-w.killed:
		return true
	default:
		return false
	}
}

func (w *oomWatch) stop() {
	w.notices.Close()
	<-w.ended
}
