package evidence

import (
	"crypto/sha256"
	"errors"
)

// MoveTo makes a Reader that has returned no event yet go on from a position that an earlier
// Reader of the same log has returned. Unlike Resume, it keeps what the log's head says.
func (r *Reader) MoveTo(p Position) error {
	if p.Size == 0 {
		return nil
	}
	if len(p.Chain) != sha256.Size || r.seq != 0 {
		return errors.New("read the log: there is no such position to go on from")
	}
	r.end, r.seq, r.ending = position{p.Size, p.Events, [sha256.Size]byte(p.Chain)}, p.Events, p.Ending
	return nil
}

// Unpacked returns how much memory the strings of the last event's block keep.
func (r *Reader) Unpacked() int { return len(r.block.block) }
