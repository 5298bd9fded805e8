package cli

import (
	"cmp"
	"crypto/ed25519"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/zariba-sandbox/zariba/internal/bundle"
	"github.com/zariba-sandbox/zariba/internal/evidence"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/state"
)

// openedBundle is a bundle whose log is being read.
type openedBundle struct {
	*bundle.Bundle
	path   string
	signer string // why its key is trusted; empty if it is not
	damage error  // what is wrong with the files in it
}

const unproved = "it was checked only against the key that it carries, so anyone could have made it; give the signer's keys/log.pub with --key"

// existingStore makes no state folder, since reading a bundle needs none. It returns nil if there is none.
func existingStore() *state.Store {
	home, err := state.Home()
	if err == nil {
		_, err = os.Stat(filepath.Join(home, "keys"))
	}
	if err != nil {
		return nil
	}
	store, _ := state.Open(home)
	return store
}

// isBundle reports whether a NAME argument means a file. A sandbox comes first, or its
// workload could leave a file in the current folder to be read in place of its log.
func isBundle(name string) bool {
	if strings.Contains(name, "/") {
		return true
	}
	if info, err := os.Stat(name); err != nil || info.IsDir() || name == state.Last || state.IsID(name) {
		return false
	}
	store := existingStore()
	if store == nil {
		return true
	}
	records, err := store.List()
	return err == nil && !slices.ContainsFunc(records, func(r *state.Record) bool { return r.Name == name })
}

// readBundle is readLog for a bundle. If only files in it are damaged, the log, which has its own signatures, is still read.
func readBundle(cmd *cobra.Command, path, keyFile string, read func(*sandboxLog) error) error {
	trusted, err := trustedKey(cmd, keyFile)
	if err != nil {
		return err
	}
	b := &openedBundle{path: path}
	var file io.Closer
	if b.Bundle, file, err = bundle.Open(path); err == nil {
		defer file.Close()
		err = b.read(cmd, trusted, read)
	}
	if _, damaged := errors.AsType[*bundle.Damage](err); damaged || isDamage(err) {
		if !damaged {
			err = fmt.Errorf("its log, %w", err)
		}
		printError(cmd.ErrOrStderr(), fmt.Errorf("the bundle %s is not intact: %w", plain.Word(path), err))
		return exitStatus(statusDamaged)
	}
	return ignoreClosedPipe(err)
}

func (b *openedBundle) read(cmd *cobra.Command, trusted ed25519.PublicKey, read func(*sandboxLog) error) (err error) {
	switch {
	case trusted != nil && !trusted.Equal(b.Key):
		return &bundle.Damage{Problem: fmt.Sprintf("it is signed by key %s, not by the trusted key %s", evidence.Fingerprint(b.Key), evidence.Fingerprint(trusted))}
	case !state.IsID(b.Sandbox):
		return &bundle.Damage{Problem: "it names no sandbox"}
	case trusted != nil:
		b.signer = "the one given"
	case b.isOurs():
		b.signer = "this state folder's own; without --key, nothing proves that the folder's key was not replaced"
	case cmd.Name() != "verify": // which says so itself
		printError(cmd.ErrOrStderr(), fmt.Errorf("who signed %s is not proved: %s", plain.Word(b.path), unproved))
	}
	b.damage = b.Check()
	l := &sandboxLog{source: b, bundle: b, record: &state.Record{ID: b.Sandbox, Name: b.Name}, key: b.Key}
	if l.Reader, err = b.open(); err == nil {
		defer l.Close()
		err = read(l)
	}
	return cmp.Or(b.damage, err)
}

func (b *openedBundle) isOurs() bool {
	store := existingStore()
	if store == nil {
		return false
	}
	key, err := evidence.HostKey(store.Log(b.Sandbox).Keys)
	return err == nil && key.Equal(b.Key)
}

// atEnd knows of no more, since the bundle's signature pins this end.
func (*openedBundle) atEnd(bool) (logEnd, error) { return logOver, nil }
func (*openedBundle) close()                     {}

func (b *openedBundle) open() (*evidence.Reader, error) {
	var pin *evidence.Pin
	if b.Log.Unfinished {
		pin = &evidence.Pin{Events: b.Log.Events, Chain: b.Log.Chain}
	}
	return evidence.OpenCopy(b.Sandbox, b.Key, b.Data(bundle.LogName), pin)
}

// report surrounds what verify says of the log.
func (b *openedBundle) report(ofLog string) string {
	verdict, key := "is intact", "the key is "+b.signer
	if b.signer == "" {
		verdict, key = "matches its own signature, but who signed it is NOT PROVED", unproved
	}
	return fmt.Sprintf("the bundle %s %s\n  trust   %s\n  taken   %s on %s: %s\n  files   %d\n  digest  %s\n%s%s", plain.Word(b.path), verdict, key,
		b.Taken.Format(time.RFC3339), plain.Word(b.Host), plain.Text(b.Reason), len(b.Members), b.Digest, missingLines(b.Missing), ofLog)
}
