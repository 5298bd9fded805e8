package evidence

import "github.com/zariba-sandbox/zariba/internal/event"

// Packed holds events in memory as a block does, in a twentieth of the room, and without their Seq and Sandbox.
type Packed struct{ decoder }

// Pack takes events from next, which it tells their size so far, until that returns nil or
// a block would be full. The result shares no memory with them.
func Pack(next func(bytes int) *event.Event) *Packed {
	var block encoder
	for !block.full() {
		e := next(len(block.buf))
		if e == nil {
			break
		}
		block.add(e)
	}
	return &Packed{decoder{scanner: scanner{block: string(block.buf)}}}
}

// Next returns the next event, or nil after the last.
func (p *Packed) Next() *event.Event { return p.event() }

// Bytes returns how much room the events take.
func (p *Packed) Bytes() int { return len(p.block) }
