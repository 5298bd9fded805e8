package evidence

import (
	"crypto/ed25519"
	"crypto/sha256"
	"errors"
	"io"
	"os"
)

// Position is a place between two blocks of a log. The zero value is the start of the file.
// A hub stores it, so its fields keep their names.
type Position struct {
	Size   int64  `json:"size"`   // bytes before it
	Events uint64 `json:"events"` // events before it
	Chain  []byte `json:"chain"`  // the hash that covers them
	Ending Ending `json:"ending,omitempty"`
}

// Complete reports whether p is the log's signed end.
func (p Position) Complete() bool { return p.Ending != Unfinished }

// Resume reads on from a position that an earlier Reader of the same log has returned. Data may
// stop anywhere after that: the error is then ErrUnfinished, also from Resume itself within the header.
func Resume(id string, key ed25519.PublicKey, data io.ReaderAt, from Position) (*Reader, error) {
	if len(key) != ed25519.PublicKeySize || from.Size != 0 && len(from.Chain) != sha256.Size {
		return nil, errors.New("open the log: no key or no chain to check it with")
	}
	r := &Reader{id: id, key: key, data: data, head: new(position)}
	if from.Size != 0 {
		r.end, r.seq, r.ending = position{from.Size, from.Events, [sha256.Size]byte(from.Chain)}, from.Events, from.Ending
		return r, nil
	}
	if _, err := data.ReadAt(make([]byte, 1), int64(headerBytes)-1); errors.Is(err, io.EOF) {
		return nil, ErrUnfinished
	}
	if err := r.readHeader(); err != nil {
		return nil, err
	}
	return r, nil
}

// OneBlock has Next return ErrUnfinished after the next block, as if no more had been written.
func (r *Reader) OneBlock() { r.stopAfter = new(r.end.size) }

// Between reports whether Next has returned all the events of the blocks that it has checked.
func (r *Reader) Between() bool { return r.seq == r.end.events }

// Position returns the place behind the last block that was checked.
func (r *Reader) Position() Position {
	chain := r.end.chain
	return Position{r.end.size, r.end.events, chain[:], r.ending}
}

// OwnKey is HostKey, but makes the key on first use.
func OwnKey(keys string) (ed25519.PublicKey, error) {
	if err := os.MkdirAll(keys, 0o700); err != nil {
		return nil, err
	}
	key, err := signingKey(keys)
	if err != nil {
		return nil, err
	}
	return key.Public().(ed25519.PublicKey), nil
}
