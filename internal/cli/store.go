package cli

import (
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/zariba-sandbox/zariba/client"
	"github.com/zariba-sandbox/zariba/internal/cgroup"
	"github.com/zariba-sandbox/zariba/internal/state"
)

// openStore opens the state folder and clears up after wardens that died.
func openStore() (*state.Store, error) {
	home, err := state.Home()
	if err != nil {
		return nil, err
	}
	store, err := state.Open(home)
	if err != nil {
		return nil, err
	}
	sweep(store)
	return store, nil
}

// sweep only reports what it could not do: one old sandbox must not block every command.
func sweep(store *state.Store) {
	cleanUp := func(r *state.Record) error {
		return errors.Join(cgroup.Remove(r.Cgroups), os.RemoveAll(filepath.Join(store.Dir(r.ID), client.Socket)))
	}
	if err := store.Sweep(cleanUp); err != nil {
		printError(os.Stderr, err)
	}
}

// findSandbox opens the store and looks up a NAME argument.
func findSandbox(name string) (*state.Store, *state.Record, error) {
	store, err := openStore()
	if err != nil {
		return nil, nil, err
	}
	record, err := store.Find(name)
	return store, record, err
}

// selectSandboxes returns the sandboxes that have every label in selector, newest first.
func selectSandboxes(store *state.Store, selector []string) ([]*state.Record, error) {
	labels, err := state.ParseLabels(selector)
	if err != nil {
		return nil, err
	}
	records, err := store.List()
	return slices.DeleteFunc(records, func(r *state.Record) bool { return !r.Matches(labels) }), err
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
	store, err := openStore()
	if err != nil {
		return nil, cobra.ShellCompDirectiveError
	}
	records, err := store.List()
	if err != nil {
		return nil, cobra.ShellCompDirectiveError
	}
	names := make(map[string]bool)
	for _, r := range records {
		names[state.Last], names[r.ID] = true, true
		if state.CheckName(r.Name) == nil {
			names[r.Name] = true
		}
	}
	return slices.DeleteFunc(slices.Sorted(maps.Keys(names)), func(name string) bool {
		return !strings.HasPrefix(name, prefix) || slices.Contains(args, name)
	}), cobra.ShellCompDirectiveNoFileComp
}
