package cli

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"connectrpc.com/connect"
	"github.com/spf13/cobra"
	"google.golang.org/protobuf/encoding/protojson"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/bundle"
	"github.com/zariba-sandbox/zariba/internal/evidence"
	"github.com/zariba-sandbox/zariba/internal/link"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/state"
)

// openedBundle is a bundle whose log is being read.
type openedBundle struct {
	*bundle.Bundle
	path   string
	logKey ed25519.PublicKey
	signer string // why its key is trusted; empty if it is not
	damage error  // what is wrong with the files in it
}

const unproved = "it was checked only against the key that it carries, so anyone could have made it; give the signer's keys/log.pub with --key, or for a hub what 'zariba whoami --hub-key' prints"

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
func isBundle(ctx context.Context, name string) (bool, error) {
	if strings.Contains(name, "/") && (state.CheckName(name) != nil || strings.HasSuffix(name, ".tar")) { // or else it may be GROUP/SERVICE
		return true, nil
	}
	if info, err := os.Stat(name); err != nil || info.IsDir() || name == state.Last || state.IsID(name) {
		return false, nil
	}
	if hub, err := hubClient(); hub != nil || err != nil {
		if state.CheckName(name) != nil {
			return true, nil
		}
		if _, err = findTarget(ctx, name); err != nil && !hubSays(err, connect.CodeNotFound) {
			return false, hubFault{err, err.Error(), "if you mean the file, write " + plain.Word("./"+name)}
		}
		return err != nil, nil
	}
	store := existingStore()
	if store == nil {
		return true, nil
	}
	records, err := store.List()
	return err == nil && !slices.ContainsFunc(records, func(r *state.Record) bool { return r.Name == name }), nil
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
	default:
		b.signer = b.knownToHub(cmd.Context())
	}
	if b.Group {
		return b.readGroup(cmd)
	}
	if b.signer == "" && cmd.Name() != "verify" { // which says so itself
		printError(cmd.ErrOrStderr(), fmt.Errorf("who signed %s is not proved: %s", plain.Word(b.path), unproved))
	}
	if b.damage, b.logKey = b.Check(), b.Key; b.Log.Key != "" {
		if b.logKey, err = hex.DecodeString(b.Log.Key); err != nil || len(b.logKey) != ed25519.PublicKeySize {
			return &bundle.Damage{Problem: "it names no key for its log"}
		}
		b.damage = cmp.Or(b.damage, b.checkReceipt())
	}
	l := &sandboxLog{source: b, bundle: b, record: &state.Record{ID: b.Sandbox, Name: b.Name}, key: b.logKey}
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

// knownToHub says why the bundle's key is trusted, if the hub that the environment names vouches for it.
func (b *openedBundle) knownToHub(ctx context.Context) string {
	hub, err := hubClient()
	if hub == nil && err == nil {
		return ""
	}
	if err == nil {
		s, whose := newHubSite(hub), "the hub's own, at "
		var key ed25519.PublicKey
		if b.Log.Key != "" {
			key, err = s.key()
		} else {
			var info *zaribav1.Sandbox
			info, err = s.get(ctx, b.Sandbox)
			key, whose = info.GetLogKey(), "the one that the sandbox enrolled with, at "
		}
		if b.Key.Equal(key) {
			return whose + plain.Word(hub.Config().URL)
		}
	}
	if err != nil && !hubSays(err, connect.CodeNotFound) {
		warn("the hub could not be asked whose key this is: " + err.Error())
	}
	return ""
}

// checkReceipt makes sure that the log in a hub's bundle is all that the hub had countersigned.
func (b *openedBundle) checkReceipt() error {
	const maxReceiptBytes = 4096
	receipt, log := new(zaribav1.Receipt), b.Data(bundle.LogName)
	text, err := io.ReadAll(io.LimitReader(b.Data(bundle.ReceiptName), maxReceiptBytes))
	if err != nil {
		return err
	}
	if (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(text, receipt) != nil || link.CheckReceipt(b.Key, b.Sandbox, receipt) != nil {
		return &bundle.Damage{Problem: "it has no receipt of its signer's for its log"}
	}
	if receipt.GetSize() != uint64(log.Size()) || fmt.Sprintf("sha256:%x", receipt.GetChain()) != b.Log.Chain {
		return &bundle.Damage{Problem: fmt.Sprintf("its log is not what the hub had countersigned, which is %d events in %d bytes", receipt.GetEvents(), receipt.GetSize())}
	}
	return link.CheckLog(b.logKey, log, receipt)
}

// atEnd knows of no more, since the bundle's signature pins this end.
func (*openedBundle) atEnd(bool) (logEnd, error) { return logOver, nil }
func (*openedBundle) close()                     {}

func (b *openedBundle) open() (*evidence.Reader, error) {
	var pin *evidence.Pin
	if b.Log.Unfinished {
		pin = &evidence.Pin{Events: b.Log.Events, Chain: b.Log.Chain}
	}
	return evidence.OpenCopy(b.Sandbox, b.logKey, b.Data(bundle.LogName), pin)
}

// report surrounds what verify says of the log.
func (b *openedBundle) report(ofLog string) string {
	verdict, key := "is intact", "the key is "+b.signer
	if b.signer == "" {
		verdict, key = "matches its own signature, but who signed it is NOT PROVED", unproved
	}
	if b.Log.Key != "" {
		ofLog += fmt.Sprintf("  hub     made the bundle from its copy, and countersigned it with key %s\n", evidence.Fingerprint(b.Key))
	}
	return fmt.Sprintf("the bundle %s %s\n  trust   %s\n  taken   %s on %s: %s\n  files   %d\n  digest  %s\n%s%s", plain.Word(b.path), verdict, key,
		b.Taken.Format(time.RFC3339), plain.Word(b.Host), plain.Text(b.Reason), len(b.Members), b.Digest, missingLines(b.Missing), ofLog)
}
