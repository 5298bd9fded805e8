package evidence

import (
	"crypto/ed25519"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io"
	"strings"
)

// Pin is where a copy of an unfinished log ends. Whoever vouches for it stands in for the log's head.
type Pin struct {
	Events uint64
	Chain  string // as Reader.Chain gives it
}

// OpenCopy is Open for a copy of the log of the sandbox id. Without a pin, the copy must be finished.
func OpenCopy(id string, key ed25519.PublicKey, data *io.SectionReader, pin *Pin) (*Reader, error) {
	if len(key) != ed25519.PublicKeySize {
		return nil, errors.New("open the log: no key to check it with")
	}
	r := &Reader{id: id, key: key, data: data}
	if pin != nil {
		chain, err := hex.DecodeString(strings.TrimPrefix(pin.Chain, "sha256:"))
		if err != nil || len(chain) != sha256.Size {
			return nil, r.end.damage("its end is pinned to no chain")
		}
		r.head = &position{size: data.Size(), events: pin.Events, chain: [sha256.Size]byte(chain)}
	}
	if err := r.readHeader(); err != nil {
		return nil, err
	}
	return r, nil
}

// Size returns how many bytes of the log Chain covers.
func (r *Reader) Size() int64 { return r.end.size }

// PrivateKey returns the signing key in the folder keys. It never makes one.
// Whatever else it signs must start with a purpose of its own.
func PrivateKey(keys string) (ed25519.PrivateKey, error) { return readPrivateKey(keys) }
