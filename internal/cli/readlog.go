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

// logSource is where a log lies: in the state folder, in a hub or in a bundle.
type logSource interface {
	// open starts a reading of it.
	open() (*evidence.Reader, error)
	// atEnd is asked when a reading has come to an end that is not the signed one; again, if it has just said logChanged.
	atEnd(again bool) (logEnd, error)
	close()
}

type logEnd int

const (
	logOver    logEnd = iota // no more will come
	logGrowing               // the sandbox still runs
	logChanged               // there may be more now
)

// sandboxLog reads a sandbox's log, knowing whether its warden lives.
type sandboxLog struct {
	*evidence.Reader
	source logSource
	target target        // nil for a bundle
	bundle *openedBundle // nil for a sandbox
	record *state.Record
	key    ed25519.PublicKey
}

// keyFlag adds --key to cmd.
func keyFlag(cmd *cobra.Command) *string {
	return cmd.Flags().String("key", "", "trust the public key in `FILE`, not this state folder's own")
}

// readLog calls read with the log of the sandbox or the bundle name, and reports any damage.
func readLog(cmd *cobra.Command, name, keyFile string, read func(*sandboxLog) error) error {
	if is, err := isBundle(cmd.Context(), name); err != nil {
		return err
	} else if is {
		return readBundle(cmd, name, keyFile, read)
	}
	t, err := findTarget(cmd.Context(), name)
	if err != nil {
		return err
	}
	return readTargetLog(cmd, t, keyFile, read)
}

// readTargetLog is readLog for a sandbox that has been found.
func readTargetLog(cmd *cobra.Command, t target, keyFile string, read func(*sandboxLog) error) error {
	trusted, err := trustedKey(cmd, keyFile)
	if err != nil {
		return err
	}
	l := &sandboxLog{target: t, record: t.row().Record}
	if l.source, l.key, err = t.log(cmd.Context(), trusted); err == nil {
		defer l.source.close()
		if l.Reader, err = l.source.open(); err == nil {
			defer func() { _ = l.Close() }()
			err = read(l)
		}
	}
	if alarm := t.row().alarm(); err == nil {
		err = alarm
	} else if alarm != nil && isDamage(err) && !errors.Is(err, alarm) {
		err = fmt.Errorf("%w; and %w", err, alarm)
	}
	if isDamage(err) {
		printError(cmd.ErrOrStderr(), fmt.Errorf("the log of sandbox %s is not intact: %w", l.record.ID, err))
		return exitStatus(statusDamaged)
	}
	return ignoreClosedPipe(err)
}

// trustedKey returns nil without --key. An empty one, as from an unset variable, must not mean "trust the usual key".
func trustedKey(cmd *cobra.Command, keyFile string) (ed25519.PublicKey, error) {
	if !cmd.Flags().Changed("key") {
		return nil, nil
	}
	return evidence.ReadPublicKey(keyFile)
}

// each calls f for the events that have been written so far and that it has not seen yet.
// It reports whether the sandbox still runs, so that more may come.
func (l *sandboxLog) each(f func(*event.Event) error) (running bool, _ error) {
	for again := false; ; {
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
		default:
			end, err := l.source.atEnd(again)
			if again = end == logChanged; !again || err != nil {
				return end == logGrowing, err
			}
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
