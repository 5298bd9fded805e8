package group

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

const lockPoll = 10 * time.Millisecond

// flock waits for a lock until ctx ends. It tries once at least.
func flock(ctx context.Context, f *os.File, how int) error {
	for {
		if err := unix.Flock(int(f.Fd()), how|unix.LOCK_NB); !errors.Is(err, unix.EWOULDBLOCK) && !errors.Is(err, unix.EINTR) {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(lockPoll):
		}
	}
}

// release unlocks before it closes, because a child between fork and exec shares the lock.
func release(f *os.File) {
	_ = unix.Flock(int(f.Fd()), unix.LOCK_UN)
	_ = f.Close()
}

// lockPath locks what has the name path once the lock is held. Its error is fs.ErrNotExist if that has gone.
func lockPath(ctx context.Context, path string, how int) (*os.File, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err = flock(ctx, f, how); err == nil {
		held, _ := f.Stat() // without either, they are not the same
		if named, _ := os.Stat(path); os.SameFile(held, named) {
			return f, nil
		}
		err = fs.ErrNotExist
	}
	release(f)
	return nil, err
}

// Hold keeps the folder of the member's start from being removed, and fails if it has been. A warden calls
// it before it makes anything, so that whoever clears up after a start can wait for all of its wardens.
func (s *Spec) Hold(ctx context.Context) (letGo func(), _ error) {
	if s.Commit == "" {
		return func() {}, nil
	}
	held, err := lockPath(ctx, filepath.Join(filepath.Dir(s.Commit), s.Member.ID), unix.LOCK_SH)
	if err != nil {
		return nil, fmt.Errorf("the start of group %s has been given up: %w", s.Member.Group, err)
	}
	return func() { release(held) }, nil
}

// Committed reports whether the member's start has become the group's.
func (s *Spec) Committed() bool {
	id, _ := os.Readlink(s.Commit) // without a link, it has not
	return id == s.Member.ID
}
