package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/zariba-sandbox/zariba/internal/link"
	"github.com/zariba-sandbox/zariba/internal/state"
)

func init() { commands = append(commands, syncCommand) }

const (
	// courierLife bounds the background sender. Any later command starts another.
	courierLife = time.Hour
	// deliveryTime bounds one try for one log. The next goes on from where the hub is.
	deliveryTime = 30 * time.Second
)

func syncCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "sync",
		Short: "Send hubs what they lack of ended sandboxes",
		Long: "Send the rest of each log whose sandbox ended while its hub was out of reach, or whose warden died, and wait until the hub\n" +
			"has countersigned it. This also goes on in the background for an hour after any command. It needs no token.",
		Args: cobra.NoArgs, ValidArgsFunction: cobra.NoFileCompletions,
	}
	timeout := cmd.Flags().Duration("timeout", time.Minute, "give up after `D`")
	background := cmd.Flags().Bool("background", false, "")
	_ = cmd.Flags().MarkHidden("background") // fails only if there is no such flag
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		store, err := openBareStore()
		if err != nil {
			return err
		}
		if *background {
			lock := lockOutbox(store)
			if lock == nil {
				return nil
			}
			defer lock.Close()
		}
		ctx, cancel := context.WithTimeout(cmd.Context(), *timeout)
		defer cancel()
		return syncAll(ctx, store, !*background)
	}
	return cmd
}

// syncAll tries again until the outbox is empty. With all, it also waits for the logs that others are sending.
func syncAll(ctx context.Context, store *state.Store, all bool) error {
	var final []error
	hopeless := map[string]bool{}
	for delay := 100 * time.Millisecond; ; delay = min(2*delay, 5*time.Second) {
		var pending []error
		ids := link.Pending(store)
		sweep(store)
		for _, id := range ids {
			if hopeless[id] {
				continue
			}
			try, cancel := context.WithTimeout(ctx, deliveryTime)
			err := link.Sync(try, store, id)
			if cancel(); errors.Is(err, link.ErrPending) {
				pending = append(pending, err)
			} else if err != nil {
				final, hopeless[id] = append(final, err), true
			}
		}
		if entries, _ := os.ReadDir(store.Outbox()); len(pending) == 0 && all { // on an error there are none
			for _, entry := range entries {
				if running, _ := store.Running(entry.Name()); !running && !hopeless[entry.Name()] && state.IsID(entry.Name()) {
					pending = append(pending, fmt.Errorf("sandbox %s %w", entry.Name(), link.ErrPending))
				}
			}
		}
		if len(pending) == 0 || !link.Pause(ctx, delay) {
			return errors.Join(append(final, pending...)...)
		}
	}
}

// lockOutbox returns nil if a sender runs in the background already.
func lockOutbox(store *state.Store) *os.File {
	folder, err := os.Open(store.Outbox())
	if err != nil {
		return nil
	}
	if syscall.Flock(int(folder.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) != nil {
		folder.Close()
		return nil
	}
	return folder
}

// syncLater starts a sender in the background if a log waits for one. If it cannot, the next command tries.
func syncLater(store *state.Store) {
	lock := lockOutbox(store)
	if lock == nil {
		return
	}
	lock.Close()
	if self, err := os.Executable(); err == nil && len(link.Pending(store)) > 0 {
		courier := exec.Command(self, "sync", "--background", "--timeout="+courierLife.String())
		courier.Dir, courier.SysProcAttr, courier.Env = "/", &syscall.SysProcAttr{Setsid: true}, []string{"ZARIBA_HOME=" + store.Home()}
		for _, name := range []string{"SSL_CERT_FILE", "SSL_CERT_DIR"} {
			courier.Env = append(courier.Env, name+"="+os.Getenv(name))
		}
		if courier.Start() == nil {
			go func() { _ = courier.Wait() }() // it says nothing
		}
	}
}
