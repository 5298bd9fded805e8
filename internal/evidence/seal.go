package evidence

import (
	"crypto/ed25519"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// Seal finishes the log of a warden that died, with a gap and a sandbox.end, and returns
// the log's last event, if it has one. A log that is finished already stays as it is.
// The caller makes sure that no Writer and no other Seal has the log.
//
// Seal adds only to a log that still has its head and is intact up to there. Any other
// it leaves untouched, and returns a *Damage.
func Seal(l Log) (*event.Event, error) { return SealAs(l, event.EndWardenLost) }

// SealAs is Seal with another end.
func SealAs(l Log, how event.End) (*event.Event, error) {
	key, err := readPrivateKey(l.Keys)
	if err != nil {
		return nil, err
	}
	r, err := open(l, key.Public().(ed25519.PublicKey), os.O_RDWR)
	if err != nil {
		return nil, err
	}
	defer func() { _ = r.Close() }()

	var last frame // of the last block that holds events
	var lastPacked []byte
	for err == nil {
		var f frame
		var packed []byte
		if f, packed, err = r.nextBlock(); err == nil && f.count > 0 {
			last, lastPacked = f, append(lastPacked[:0], packed...)
		}
	}
	c := chain{file: diskFile{r.file}, key: key, end: r.end}
	var damage *Damage
	switch {
	case r.ending != Unfinished && (errors.Is(err, io.EOF) || errors.Is(err, ErrUnfinished)):
		if err := c.finish(l); err != nil {
			return nil, err
		}
		return r.lastEvent(last, lastPacked)
	case errors.Is(err, ErrUnfinished):
	case errors.As(err, &damage) && r.ending == Unfinished && r.head != nil && r.end.size >= r.head.size:
		// Past the head, a power cut can leave any bytes.
	default:
		return nil, err
	}

	info, err := r.file.Stat()
	if err != nil {
		return nil, err
	}
	reason := "the warden died, so the last events may be missing"
	if torn := info.Size() - r.end.size; torn > 0 {
		reason += fmt.Sprintf("; %d bytes that were no whole block were dropped", torn)
		if err := r.file.Truncate(r.end.size); err != nil {
			return nil, err
		}
	}
	end, err := c.writeLoss(Sealed, how, event.GapInfo{Source: "warden"}, reason)
	if err != nil {
		return nil, err
	}
	return end, c.finish(l)
}

func (r *Reader) lastEvent(f frame, packed []byte) (last *event.Event, _ error) {
	if f.count == 0 {
		return nil, nil
	}
	block, err := r.unpack(f, packed)
	if err != nil {
		return nil, err
	}
	for e := block.event(); e != nil; e = block.event() {
		last = e
	}
	return last, block.err
}
