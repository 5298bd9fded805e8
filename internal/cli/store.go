package cli

import (
	"errors"
	"os"
	"path/filepath"

	"github.com/zariba-sandbox/zariba/client"
	"github.com/zariba-sandbox/zariba/internal/cgroup"
	"github.com/zariba-sandbox/zariba/internal/state"
)

// openStore opens the state folder and clears up after wardens that died.
func openStore() (*state.Store, error) {
	store, err := openBareStore()
	if err != nil {
		return nil, err
	}
	sweep(store)
	syncLater(store)
	return store, nil
}

func openBareStore() (*state.Store, error) {
	home, err := state.Home()
	if err != nil {
		return nil, err
	}
	return state.Open(home)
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
