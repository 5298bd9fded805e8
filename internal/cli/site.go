package cli

import (
	"context"
	"crypto/ed25519"
	"errors"
	"io"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"connectrpc.com/connect"
	"github.com/spf13/cobra"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/state"
)

// site is where a command finds its sandboxes: this machine's state folder, or the fleet of a hub.
type site interface {
	// find looks up a NAME argument.
	find(ctx context.Context, name string) (target, error)
	// list returns the sandboxes that have every label, newest first.
	list(ctx context.Context, labels map[string]string) ([]target, error)
	// questions returns those that wait in any sandbox, with an error for the sandboxes that could not be asked.
	questions(ctx context.Context) ([]question, error)
}

// target is one sandbox of a site.
type target interface {
	// row describes it as it was when it was found.
	row() listing
	// call makes a call to its warden, waiting for one that is just starting. It fails with errNotRunning if it has ended.
	call(ctx context.Context, call func(context.Context, wardenClient) error) error
	// awaitEnd returns once it has ended and its log is complete.
	awaitEnd(ctx context.Context, limit time.Duration) error
	remove(ctx context.Context, allowed removal) error
	// snapshot also says, after a space, where the snapshot is, unless that is this machine.
	snapshot(ctx context.Context, request *zaribav1.SnapshotRequest) (_ *zaribav1.SnapshotResponse, where string, _ error)
	// log returns its log and the key that must have signed it, which is trusted unless that is nil.
	log(ctx context.Context, trusted ed25519.PublicKey) (logSource, ed25519.PublicKey, error)
	// folder returns the state folder that has its files, if that is this machine's.
	folder() (*state.Store, error)

	// evidence fills and delivers to. If a bundle was delivered there is a summary, even with an error.
	evidence(ctx context.Context, to *bundleFile, resume bool) (*zaribav1.EvidenceSummary, error)
	capture(ctx context.Context, w io.Writer, q *zaribav1.CaptureQuery) (*zaribav1.CaptureSummary, error)
	output(ctx context.Context, follow bool, show func(*zaribav1.OutputPart) error) error
}

// openSite returns the site that the environment names. A hub that is named but fails is never passed over.
func openSite() (site, error) {
	if hub, err := hubClient(); err != nil {
		return nil, err
	} else if hub != nil {
		return newHubSite(hub), nil
	}
	store, err := openStore()
	return localSite{store}, err
}

// findTarget opens the site and looks up a NAME argument.
func findTarget(ctx context.Context, name string) (target, error) {
	s, err := openSite()
	if err != nil {
		return nil, err
	}
	t, err := s.find(ctx, name)
	return t, groupHint(name, err)
}

// findTargets looks up several names, and returns each sandbox once, with an error for the names that mean none.
func findTargets(ctx context.Context, names []string) (targets []target, _ error) {
	s, err := openSite()
	if err != nil {
		return nil, err
	}
	var errs []error
	for _, name := range names {
		t, err := s.find(ctx, name)
		if _, ofHub := errors.AsType[hubFault](err); ofHub && !hubSays(err, connect.CodeNotFound) {
			return nil, err // it would be the same for each
		}
		if err == nil && !slices.ContainsFunc(targets, func(seen target) bool { return seen.row().ID == t.row().ID }) {
			targets = append(targets, t)
		}
		errs = append(errs, groupHint(name, err))
	}
	return targets, errors.Join(errs...)
}

// selectTargets returns the sandboxes that have every label in selector, newest first.
func selectTargets(ctx context.Context, selector []string) ([]target, error) {
	labels, err := state.ParseLabels(selector)
	if err != nil {
		return nil, err
	}
	s, err := openSite()
	if err != nil {
		return nil, err
	}
	return s.list(ctx, labels)
}

// forEach calls do for up to limit targets at once, and joins the errors in their order.
func forEach(targets []target, limit int, do func(int, target) error) error {
	errs, turns := make([]error, len(targets)), make(chan struct{}, limit)
	var calls sync.WaitGroup
	for i, t := range targets {
		turns <- struct{}{}
		calls.Go(func() {
			defer func() { <-turns }()
			errs[i] = do(i, t)
		})
	}
	calls.Wait()
	return errors.Join(errs...)
}

// oneName accepts exactly one NAME argument.
func oneName(cmd *cobra.Command, args []string) error {
	if len(args) != 1 {
		return usageError(cmd, cmd.Name()+" takes one sandbox: an id, a name or 'last'")
	}
	return nil
}

// completeName completes the only NAME argument of a command.
func completeName(cmd *cobra.Command, args []string, prefix string) ([]string, cobra.ShellCompDirective) {
	if len(args) > 0 {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	return completeNames(cmd, args, prefix)
}

// completeNames completes any of several NAME arguments.
func completeNames(_ *cobra.Command, args []string, prefix string) ([]string, cobra.ShellCompDirective) {
	ctx, cancel := context.WithTimeout(context.Background(), listTimeout)
	defer cancel()
	targets, err := selectTargets(ctx, nil)
	if err != nil {
		return nil, cobra.ShellCompDirectiveError
	}
	names := make(map[string]bool)
	for _, t := range targets {
		r := t.row()
		names[state.Last], names[r.ID] = true, true
		if state.CheckName(r.Name) == nil {
			names[r.Name] = true
		}
	}
	return slices.DeleteFunc(slices.Sorted(maps.Keys(names)), func(name string) bool {
		return !strings.HasPrefix(name, prefix) || slices.Contains(args, name)
	}), cobra.ShellCompDirectiveNoFileComp
}
