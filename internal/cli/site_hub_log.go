package cli

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"syscall"
	"time"

	"connectrpc.com/connect"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/download"
	"github.com/zariba-sandbox/zariba/internal/evidence"
	"github.com/zariba-sandbox/zariba/internal/link"
	"github.com/zariba-sandbox/zariba/internal/plain"
)

// refetchInterval is how often a log that is being followed is fetched again.
const refetchInterval = 200 * time.Millisecond

// hubLog is the hub's copy of a log. It is fetched into a file without a name, since a story reads it many times.
// The hub is not taken at its word: each block must bear the sandbox's signature, and the end the hub's.
type hubLog struct {
	*hubTarget
	ctx         context.Context
	key, hubKey ed25519.PublicKey

	file    *os.File
	size    int64
	checked evidence.Position // how far the file has been held against a receipt
	receipt *zaribav1.Receipt
	fetched time.Time
	stale   bool // a reader has been told of all that was fetched
}

func (t *hubTarget) log(ctx context.Context, trusted ed25519.PublicKey) (_ logSource, _ ed25519.PublicKey, err error) {
	l := &hubLog{hubTarget: t, ctx: ctx, key: trusted}
	if trusted == nil {
		l.key = t.info.GetLogKey()
	}
	if l.hubKey, err = t.key(); err != nil {
		return nil, nil, err
	}
	if l.file, err = download.Scratch(os.TempDir()); err != nil {
		return nil, nil, fmt.Errorf("making room for the log: %w", err)
	}
	err = l.fetch()
	for began := time.Now(); err == nil && l.size == 0 && !t.hasEnded() && time.Since(began) < reconnectTimeout; err = l.fetch() {
		time.Sleep(hubPause) // the first block is on its way
	}
	if err == nil && l.size == 0 {
		if err = t.row().alarm(); err == nil {
			err = fmt.Errorf("the hub has nothing of the log of sandbox %s yet", t.id)
		}
	}
	if err != nil {
		l.close()
		return nil, nil, err
	}
	return l, l.key, nil
}

func (l *hubLog) close() { _ = l.file.Close() } // it has no name

func (l *hubLog) open() (*evidence.Reader, error) {
	return evidence.Resume(l.id, l.key, l.file, evidence.Position{})
}

// fetch adds what the hub has had since the last call.
func (l *hubLog) fetch() error {
	ctx, cancel := context.WithCancel(l.ctx)
	defer cancel()
	stream, err := l.Fleet.ReadLog(ctx, &zaribav1.ReadLogRequest{Sandbox: l.id, Offset: uint64(l.size)})
	if err != nil {
		return explainHub(l.Hub, err)
	}
	defer stream.Close()
	for stream.Receive() {
		n, err := l.file.WriteAt(stream.Msg().GetData(), l.size)
		if l.size += int64(n); err != nil {
			return fmt.Errorf("making room for the log: %w", err)
		}
		if receipt := stream.Msg().GetReceipt(); receipt != nil {
			l.receipt = receipt
		}
	}
	if err := stream.Err(); hubSays(err, connect.CodeDataLoss) {
		return &evidence.Damage{Offset: l.checked.Size, Events: l.checked.Events, Problem: explainHub(l.Hub, err).Error()}
	} else if err != nil {
		return explainHub(l.Hub, err)
	}
	if l.fetched = time.Now(); l.size > l.checked.Size {
		return l.check()
	}
	return nil
}

// check holds what has been fetched against the receipt. Damage within the log is left for the reader to come upon,
// which can then show what lies before it.
func (l *hubLog) check() error {
	r, err := evidence.Resume(l.id, l.key, l.file, l.checked)
	for err == nil {
		_, err = r.Next()
	}
	if isDamage(err) {
		return nil
	} else if !errors.Is(err, io.EOF) && !errors.Is(err, evidence.ErrUnfinished) {
		return err
	}
	if r != nil {
		l.checked = r.Position()
	}
	at := l.checked
	if err := link.CheckReceipt(l.hubKey, l.id, l.receipt); err != nil {
		return &evidence.Damage{Offset: at.Size, Events: at.Events, Problem: err.Error()}
	}
	if at.Size != l.size || !bytes.Equal(at.Chain, l.receipt.GetChain()) || at.Complete() != l.receipt.GetComplete() {
		return &evidence.Damage{Offset: at.Size, Events: at.Events, Problem: fmt.Sprintf(
			"the hub's copy is not what the hub has countersigned, which is %d events in %d bytes", l.receipt.GetEvents(), l.receipt.GetSize())}
	}
	return nil
}

func (l *hubLog) atEnd(again bool) (logEnd, error) {
	if !again && l.stale && time.Since(l.fetched) > refetchInterval {
		if err := l.refresh(l.ctx); err != nil {
			return logOver, err
		}
		return logChanged, l.fetch()
	}
	if l.stale = true; l.info.GetAlarm() != "" { // the hub may take no more of it
		return logOver, l.row().alarm()
	}
	return logGrowing, nil
}

// witness returns what verify says of the hub's receipt, and of this machine's copy of the log if it has one.
func (l *hubLog) witness() (lines string, _ error) {
	lines = fmt.Sprintf("  hub     has countersigned all %d events, with key %s\n", l.receipt.GetEvents(), evidence.Fingerprint(l.hubKey))
	if l.info.GetState() == stateUnreachable {
		lines += fmt.Sprintf("  node    %s is unreachable, and may have later events\n", plain.Word(l.info.GetNode()))
	}
	here := l.here()
	if here == nil {
		return lines, nil
	}
	path := here.Store.Log(l.id).Path()
	later, err := l.compare(path)
	switch {
	case err != nil:
		return "", fmt.Errorf("the hub's copy is whole, but not this machine's, %s: %w", plain.Word(path), err)
	case later > 0:
		return lines + fmt.Sprintf("  copy    this machine's matches the hub's receipt, and has %d later bytes\n", later), nil
	}
	return lines + "  copy    this machine's matches the hub's receipt\n", nil
}

// compare holds the log at path against the receipt, and returns how many bytes it has beyond that.
func (l *hubLog) compare(path string) (later int64, _ error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return 0, &evidence.Damage{Problem: "the file is missing"}
	} else if err != nil {
		return 0, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err == nil {
		err = link.CheckLog(l.key, file, l.receipt)
	}
	if err != nil {
		return 0, err
	}
	if later = info.Size() - l.size; later > 0 && l.receipt.GetComplete() {
		return 0, &evidence.Damage{Offset: l.size, Events: l.receipt.GetEvents(), Problem: "bytes were added after the end of the log"}
	}
	return later, nil
}

// hubAlarm is what a hub has found wrong with a log.
type hubAlarm string

func (a hubAlarm) Error() string { return "the hub has raised an alarm: " + plain.Text(string(a)) }

func (l listing) alarm() error {
	if l.Alarm == "" {
		return nil
	}
	return hubAlarm(l.Alarm)
}
