// Package link joins a warden to its hub: it sends the log, and keeps the connection on which the hub
// calls back. It also holds the formats that both ends share. docs/hub.md describes them.
package link

import (
	"crypto/aes"
	"crypto/cipher"
	"encoding/binary"
	"errors"
	"math"
)

// The routes on which a warden turns an HTTP connection into something else.
const (
	// TunnelRoute makes the hub the HTTP/2 client of the warden.
	TunnelRoute = "/link/tunnel"
	// NATSRoute leads to the hub's embedded NATS server.
	NATSRoute = "/link/nats"

	// Protocol is the value of their Upgrade header.
	Protocol = "zariba-link/1"
	// NonceHeader carries a challenge.
	NonceHeader = "Zariba-Nonce"
	// ProofHeader carries the hub's signature of ProofMessage, in base64.
	ProofHeader = "Zariba-Proof"
	// CallerHeader tells a warden on whose behalf the hub calls.
	CallerHeader = "Zariba-Caller"
)

// ProofMessage is what a hub signs to show that it is the one that the sandbox has enrolled with.
func ProofMessage(id, nonce string) []byte {
	return []byte("zariba hub proof v1\x00" + id + "\x00" + nonce)
}

// LogSubjects and a sandbox's id make the one subject on which its warden may publish.
const LogSubjects = "zariba.log."

// Inbox is the prefix of the only subjects to which a sandbox's warden may subscribe.
func Inbox(id string) string { return "zariba.inbox." + id }

// MaxBatchBytes of a log go in one message, which so stays below NATS's default limit.
const MaxBatchBytes = 512 << 10

// MaxMessageBytes is the most that a batch takes with its header, nonce and tag.
const MaxMessageBytes = batchHeaderBytes + 12 + MaxBatchBytes + 16

const (
	batchVersion     = 1
	batchHeaderBytes = 1 + 8
)

// Batches seals and opens the batches of one sandbox. A batch is a version, an offset in the log and the bytes
// there. Those are signed already; the seal keeps whoever can use NATS from reading them, or from forging damage.
type Batches struct{ aead cipher.AEAD }

// NewBatches takes the sandbox's batch key.
func NewBatches(key []byte) (Batches, error) {
	block, err := aes.NewCipher(key)
	if err != nil {
		return Batches{}, err
	}
	aead, err := cipher.NewGCMWithRandomNonce(block)
	return Batches{aead}, err
}

// Seal returns the message for data at offset.
func (b Batches) Seal(offset int64, data []byte) []byte {
	header := binary.LittleEndian.AppendUint64([]byte{batchVersion}, uint64(offset))
	return b.aead.Seal(append(make([]byte, 0, batchHeaderBytes+len(data)+b.aead.Overhead()), header...), nil, data, header)
}

var errBatch = errors.New("the batch is not from this sandbox's warden")

// Open undoes Seal.
func (b Batches) Open(message []byte) (offset int64, data []byte, _ error) {
	if len(message) < batchHeaderBytes || len(message) > MaxMessageBytes || message[0] != batchVersion {
		return 0, nil, errBatch
	}
	at := binary.LittleEndian.Uint64(message[1:])
	data, err := b.aead.Open(nil, nil, message[batchHeaderBytes:], message[:batchHeaderBytes])
	if err != nil || at > math.MaxInt64-MaxBatchBytes {
		return 0, nil, errBatch
	}
	return int64(at), data, nil
}
