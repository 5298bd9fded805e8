package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/spf13/cobra"

	"github.com/zariba-sandbox/zariba/internal/download"
	"github.com/zariba-sandbox/zariba/internal/ownfile"
	"github.com/zariba-sandbox/zariba/internal/plain"
)

// How many sandboxes a command calls at once, and from how many it takes files.
const (
	maxCalling     = 32
	maxDownloading = 4
)

// labelSelector is what the --selector flags of a command say.
type labelSelector []string

// register adds --selector to cmd, which then takes either that or one NAME.
func (s *labelSelector) register(cmd *cobra.Command, usage string) {
	cmd.Flags().StringArrayVar((*[]string)(s), "selector", nil, usage+" with the label `K=V` (repeat to require several)")
	cmd.ValidArgsFunction = completeName
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if len(*s) == 0 && len(args) != 1 || len(*s) > 0 && len(args) > 0 {
			return usageError(cmd, cmd.Name()+" takes one sandbox: an id, a name or 'last'; or --selector K=V for many")
		}
		return nil
	}
}

func (s labelSelector) String() string { return strings.Join(s, " and ") }

// all fails if there is no such sandbox, so that a misspelt label does not pass for work done.
func (s labelSelector) all(ctx context.Context) ([]target, error) {
	targets, err := selectTargets(ctx, s)
	if err == nil && len(targets) == 0 {
		err = fmt.Errorf("no sandbox has the label %s; 'zariba ls --format json' shows the labels", s)
	}
	return targets, err
}

// running is all, less those that have ended.
func (s labelSelector) running(ctx context.Context) ([]target, error) {
	targets, err := s.all(ctx)
	return slices.DeleteFunc(targets, func(t target) bool { return t.row().ended() }), err
}

// intoFolder has write make one file in folder for each sandbox. Those that have nothing of the kind are named and passed over.
func (s labelSelector) intoFolder(cmd *cobra.Command, folder, ending string, write func(t target, path string, notes io.Writer) error) error {
	if folder == "-" {
		return usageError(cmd, "with --selector, -o names a folder, which gets a file for each sandbox")
	}
	targets, err := s.all(cmd.Context())
	if err == nil {
		err = ownfile.MakeFolder(folder)
	}
	if err != nil {
		return err
	}
	var mu sync.Mutex
	passed := 0
	err = forEach(targets, maxDownloading, func(_ int, t target) error {
		var notes strings.Builder
		err := write(t, filepath.Join(folder, t.row().ID+ending), &notes)
		mu.Lock()
		defer mu.Unlock()
		fmt.Fprint(cmd.ErrOrStderr(), notes.String())
		if errors.Is(err, download.ErrNotKept) {
			passed++
			printError(cmd.ErrOrStderr(), err)
			return nil
		}
		return naming(t, err)
	})
	if passed == len(targets) {
		return fmt.Errorf("nothing was written to %s", plain.Word(folder))
	}
	return err
}

// naming makes sure that an error among several says which sandbox it is about.
func naming(t target, err error) error {
	if id := t.row().ID; err != nil && !strings.Contains(err.Error(), id) {
		return fmt.Errorf("sandbox %s: %w", id, err)
	}
	return err
}
