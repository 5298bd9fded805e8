package cli

import (
	"crypto/ed25519"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/evidence"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/state"
)

// statusDamaged is the exit status for a log that is not intact.
const statusDamaged = 1

var errUnsealed = errors.New("its warden is gone, and it has not been sealed")

// sandboxLog reads a sandbox's log, knowing whether its warden lives.
type sandboxLog struct {
	*evidence.Reader
	store  *state.Store // nil for a bundle
	bundle *openedBundle
	record *state.Record
	key    ed25519.PublicKey
}

// keyFlag adds --key to cmd.
func keyFlag(cmd *cobra.Command) *string {
	return cmd.Flags().String("key", "", "trust the public key in `FILE`, not this state folder's own")
}

// readLog calls read with the log of the sandbox or the bundle name, and reports any damage.
func readLog(cmd *cobra.Command, name, keyFile string, read func(*sandboxLog) error) error {
	if isBundle(name) {
		return readBundle(cmd, name, keyFile, read)
	}
	store, record, err := findSandbox(name)
	if err != nil {
		return err
	}
	l := &sandboxLog{store: store, record: record}
	// An empty --key, as from an unset variable, must not mean "trust the local one".
	if cmd.Flags().Changed("key") {
		l.key, err = evidence.ReadPublicKey(keyFile)
	} else {
		l.key, err = evidence.HostKey(store.Log(record.ID).Keys)
	}
	if err != nil {
		return err
	}
	if l.Reader, err = l.open(); err == nil {
		defer func() { _ = l.Close() }()
		err = read(l)
	}
	var damage *evidence.Damage
	if errors.As(err, &damage) || errors.Is(err, errUnsealed) {
		printError(cmd.ErrOrStderr(), fmt.Errorf("the log of sandbox %s is not intact: %w", record.ID, err))
		return exitStatus(statusDamaged)
	}
	return ignoreClosedPipe(err)
}

func (l *sandboxLog) open() (*evidence.Reader, error) {
	if l.bundle != nil {
		return l.bundle.openLog()
	}
	return evidence.Open(l.store.Log(l.record.ID), l.key)
}

// each calls f for the events that have been written so far and that it has not seen yet.
// It reports whether the sandbox still runs, so that more may come.
func (l *sandboxLog) each(f func(*event.Event) error) (running bool, _ error) {
	for swept := false; ; {
		e, err := l.Next()
		switch {
		case err == nil:
			if err := f(e); err != nil {
				return false, err
			}
		case errors.Is(err, io.EOF):
			return false, nil
		case !errors.Is(err, evidence.ErrUnfinished):
			return false, err
		case l.bundle != nil: // whose signature pins this end
			return false, nil
		case swept:
			return false, errUnsealed
		default:
			if running, err := l.store.Running(l.record.ID); running || err != nil {
				return running, err
			}
			// The warden has just finished the log, or has died and left that to us.
			sweep(l.store)
			swept = true
		}
	}
}

// name is how a command can name this log.
func (l *sandboxLog) name() string {
	if l.bundle != nil {
		return plain.Word(l.bundle.path)
	}
	return l.record.ID
}
