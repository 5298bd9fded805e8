package link

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/client"
	"github.com/zariba-sandbox/zariba/internal/ownfile"
	"github.com/zariba-sandbox/zariba/internal/state"
)

// A sandbox has an entry in the outbox from its start until its hub has countersigned the end of its log.
// Whoever sends the log holds the entry's lock: the warden, and after it Sync.

const (
	entryVersion  = 1
	maxEntryBytes = 4 << 20
	// disowned is how long after its end a log is kept for a hub that does not know it, as that may be another hub on its port.
	disowned = 24 * time.Hour
	// ReceiptFile lies beside a log, and holds the hub's last receipt for it as JSON.
	ReceiptFile = "receipt.json"
)

type entry struct {
	Version   int    `json:"version"`
	URL       string `json:"url"`
	Roots     []byte `json:"roots,omitempty"`
	Enrolment []byte `json:"enrolment"` // a zariba.v1.EnrolResponse, without its orders
}

// Keep notes in the outbox that the hub is owed the sandbox's log.
func (l *Link) Keep(store *state.Store) error {
	e := l.enrolment
	enrolment, err := proto.Marshal(&zaribav1.EnrolResponse{Sandbox: e.Sandbox, Credential: e.Credential, HubKey: e.HubKey, Transport: e.Transport, Socket: e.Socket})
	if err == nil {
		err = os.MkdirAll(store.Outbox(), 0o700)
	}
	if err != nil {
		return err
	}
	file, err := os.OpenFile(filepath.Join(store.Outbox(), l.ID()), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	config := l.hub.Config()
	if err := errors.Join(syscall.Flock(int(file.Fd()), syscall.LOCK_EX), json.NewEncoder(file).Encode(entry{entryVersion, config.URL, config.Roots, enrolment})); err != nil {
		return errors.Join(err, os.Remove(file.Name()), file.Close())
	}
	l.entry, l.sender.path = file, store.Log(l.ID()).Path()
	l.workers.Go(func() { _ = file.Sync() }) // only a power cut would tell
	return nil
}

// ErrPending means that a log is still in the outbox.
var ErrPending = errors.New("has events that its hub has not received")

// deliver sends the rest of a log that will not grow, until ctx ends or the hub is out of reach, and gives up the entry's lock.
func (l *Link) deliver(ctx context.Context) error {
	defer l.entry.Close()
	defer func() { l.sender.conn.Close() }()
	var size int64 // of a log that is gone, the hub must hear too
	var ended time.Time
	if file, err := os.Stat(l.sender.path); err == nil {
		size, ended = file.Size(), file.ModTime()
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	var sendErr error
	// A sender that does not know how far the hub has come asks first.
	for tries, ask := 0, l.tunnel == nil; ; tries, ask = tries+1, false {
		if !ask {
			sendErr = l.sender.send(ctx, size)
		}
		response, err := l.report(ctx, &zaribav1.ReportRequest{Size: uint64(size), Final: true})
		switch receipt := response.GetReceipt(); {
		case connect.CodeOf(err) == connect.CodeUnauthenticated && time.Since(ended) > disowned:
			return errors.Join(fmt.Errorf("the hub no longer knows sandbox %s, so the rest of its log stays here", l.ID()), os.Remove(l.entry.Name()))
		case err != nil:
			return fmt.Errorf("sandbox %s %w: %w", l.ID(), ErrPending, errors.Join(sendErr, err))
		case response.GetRefused() != "":
			return errors.Join(fmt.Errorf("the hub has raised an alarm about sandbox %s: %s", l.ID(), response.GetRefused()), l.settle(receipt))
		case receipt.GetComplete():
			return l.settle(receipt)
		case sendErr != nil:
			Pause(ctx, backOff(tries))
		}
	}
}

func (l *Link) settle(receipt *zaribav1.Receipt) error {
	if receipt != nil {
		_ = keepReceipt(filepath.Join(filepath.Dir(l.sender.path), ReceiptFile), receipt) // the hub has it too
	}
	return os.Remove(l.entry.Name())
}

func keepReceipt(path string, receipt *zaribav1.Receipt) error {
	text, err := protojson.Marshal(receipt)
	if err != nil {
		return err
	}
	file, err := ownfile.Create(path)
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err := file.Write(append(text, '\n')); err != nil {
		return err
	}
	return file.Publish()
}

// Pending returns the ended sandboxes in the outbox whose logs nobody is sending.
func Pending(store *state.Store) (ids []string) {
	entries, _ := os.ReadDir(store.Outbox()) // then there are none
	for _, e := range entries {
		if file := claim(store, e.Name()); file != nil {
			ids = append(ids, e.Name())
			file.Close()
		}
	}
	return ids
}

// claim returns nil unless it has locked the entry of a sandbox that has ended.
func claim(store *state.Store, id string) *os.File {
	if running, err := store.Running(id); running || err != nil || !state.IsID(id) {
		return nil
	}
	file, err := os.Open(filepath.Join(store.Outbox(), id))
	if err != nil {
		return nil
	}
	if syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) != nil || syscall.Access(file.Name(), syscall.F_OK) != nil {
		file.Close()
		return nil
	}
	return file
}

// Sync sends the hub what it lacks of the log of a sandbox that Pending has named, and that has been swept since.
func Sync(ctx context.Context, store *state.Store, id string) error {
	file := claim(store, id)
	if file == nil {
		return nil // another process has it
	}
	defer file.Close()
	var e entry
	enrolment := new(zaribav1.EnrolResponse)
	err := json.NewDecoder(io.LimitReader(file, maxEntryBytes)).Decode(&e)
	if err == nil && e.Version != entryVersion {
		err = fmt.Errorf("it has format version %d, and this release reads version %d", e.Version, entryVersion)
	}
	if err == nil {
		err = proto.Unmarshal(e.Enrolment, enrolment)
	}
	var l *Link
	if err == nil {
		l, err = New(client.Config{URL: e.URL, Roots: e.Roots}, enrolment)
	}
	if err != nil {
		return fmt.Errorf("%s cannot be read; remove it to give up on that log: %w", file.Name(), err)
	}
	defer l.hub.Close()
	l.entry, l.sender.path = file, store.Log(id).Path()
	return l.deliver(ctx)
}
