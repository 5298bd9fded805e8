// Package evidence writes and reads a sandbox's log: compressed blocks of events,
// each chained to all before it by a hash and signed. docs/log.md gives the format.
package evidence

import (
	"crypto/ed25519"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"path/filepath"
)

// Log says where one sandbox's log and its keys are.
type Log struct {
	ID   string // the sandbox's id
	Dir  string // the folder that holds the log
	Keys string // the folder that holds the signing key and the heads of open logs
}

// Path returns the name of the log's one file.
func (l Log) Path() string { return filepath.Join(l.Dir, "events.zlog") }

const (
	magic         = "ZARIBLOG"
	formatVersion = 1

	maxIDBytes = 64
	nonceBytes = 16
	// The file starts with the magic, the version, the padded id, the public key and a nonce.
	idOffset    = len(magic) + 4
	keyOffset   = idOffset + maxIDBytes
	nonceOffset = keyOffset + ed25519.PublicKeySize
	headerBytes = nonceOffset + nonceBytes

	frameBytes = 25

	maxEventBytes  = 4 << 20
	maxBlockBytes  = 2 * maxEventBytes     // before compression
	maxPackedBytes = maxBlockBytes + 1<<16 // zstd can add a little

	// Each signature starts with its purpose, so that none can stand in for another.
	blockDomain = "zariba log block v1\x00"
	headDomain  = "zariba log head v1\x00"
)

// Ending says how a log was finished. It is signed with the last block.
type Ending uint8

// The endings.
const (
	Unfinished  Ending = iota // more blocks follow
	Closed                    // by its warden, with every event
	WriteFailed               // by its warden, which could not write every event
	Sealed                    // by a later command, after the warden died
)

// frame precedes each block's compressed events.
type frame struct {
	packed, raw uint32 // bytes after and before compression
	count       uint32 // events
	first       uint64 // Seq of the first event
	ending      Ending
}

// put fills b[:frameBytes]. The checksum is no defence: it lets a reader tell a
// damaged length from a block that is not all there yet.
func (f frame) put(b []byte) {
	binary.LittleEndian.PutUint32(b[0:], f.packed)
	binary.LittleEndian.PutUint32(b[4:], f.raw)
	binary.LittleEndian.PutUint32(b[8:], f.count)
	binary.LittleEndian.PutUint64(b[12:], f.first)
	b[20] = byte(f.ending)
	binary.LittleEndian.PutUint32(b[21:], crc32.ChecksumIEEE(b[:21]))
}

func parseFrame(b []byte) (f frame, ok bool) {
	f = frame{
		packed: binary.LittleEndian.Uint32(b[0:]),
		raw:    binary.LittleEndian.Uint32(b[4:]),
		count:  binary.LittleEndian.Uint32(b[8:]),
		first:  binary.LittleEndian.Uint64(b[12:]),
		ending: Ending(b[20]),
	}
	return f, binary.LittleEndian.Uint32(b[21:]) == crc32.ChecksumIEEE(b[:21]) &&
		f.packed <= maxPackedBytes && f.raw <= maxBlockBytes && f.count <= f.raw && f.ending <= Sealed
}

// position is a place between two blocks.
type position struct {
	size   int64  // bytes before it
	events uint64 // events before it
	chain  [sha256.Size]byte
}

func startOf(header []byte) position {
	return position{size: int64(len(header)), chain: sha256.Sum256(header)}
}

// after returns the position behind a block, given the block without its signature.
func (p position) after(block []byte, count uint32) position {
	h := sha256.New()
	h.Write(p.chain[:])
	h.Write(block)
	h.Sum(p.chain[:0])
	p.size += int64(len(block) + ed25519.SignatureSize)
	p.events += uint64(count)
	return p
}

// message returns what the block before p signs.
func (p position) message() []byte { return append([]byte(blockDomain), p.chain[:]...) }

// Damage says what is wrong with a log, and where.
type Damage struct {
	Offset  int64  // where the part that cannot be trusted starts
	Events  uint64 // how many events before it are intact
	Problem string
}

// Error implements error.
func (d *Damage) Error() string {
	if d.Events == 0 {
		return fmt.Sprintf("at byte %d, before the first event: %s", d.Offset, d.Problem)
	}
	return fmt.Sprintf("at byte %d, after event %d: %s", d.Offset, d.Events, d.Problem)
}

func (p position) damage(format string, args ...any) error {
	return &Damage{Offset: p.size, Events: p.events, Problem: fmt.Sprintf(format, args...)}
}
