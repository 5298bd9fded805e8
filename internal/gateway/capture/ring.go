package capture

// flowShare is the part of the ring, as a divisor, that one flow may fill.
const flowShare = 4

// What becomes of a flow's payload.
const (
	undecided = iota // held in memory, and never stored
	readable
	opaque
)

// flow is guarded by Capture.mu.
type flow struct {
	tuple
	id           uint32
	state        uint8
	open, closed bool // by the gateway; neither for a flow that it never took
	cut          bool // it takes no more records
	sealed       bool // its later packets keep only their headers
	label        []byte
	undecided    int    // bytes of payload before there was a decision
	keys         int    // bytes of key log
	packets      uint64 // in its chunks
	missed       uint64 // packets that were not taken
	dropped      uint64 // packets that made room for others

	first, last *chunk
	size        int   // bytes in the chunks
	prev, next  *flow // in the ring's list, or nil
}

// chunkSize makes a chunk fill a size class of the allocator, with the allocator's header.
const chunkSize = 1024 - 16

type chunk struct {
	next *chunk
	data [chunkSize]byte
}

// ring holds the records of flows in chunks, which it allocates as needed and then reuses.
type ring struct {
	share   int // the most bytes of one flow
	spare   int // chunks that are free or not yet allocated
	free    *chunk
	list    flow  // next is the least recent flow, prev the most recent
	hand    *flow // no flow before it has chunks
	count   int   // of flows in the list
	dropped uint64
	leaving func(*flow) // sees a flow's records before they are evicted
}

func (r *ring) init(size int64) {
	r.spare, r.share = int(size/1024), int(size/1024)*chunkSize/flowShare
	r.list.prev, r.list.next, r.hand = &r.list, &r.list, &r.list
}

// touch moves f to the recent end of the list, and returns the flow, if any, that left to make room.
func (r *ring) touch(f *flow) (old *flow) {
	if f.next != nil {
		r.unlink(f)
	} else if r.count == maxFlows {
		old = r.list.next
		r.evict(old)
		r.unlink(old)
	}
	f.prev, f.next = r.list.prev, &r.list
	f.prev.next, r.list.prev = f, f
	if r.count++; r.hand == &r.list {
		r.hand = f
	}
	return old
}

func (r *ring) unlink(f *flow) {
	if r.hand == f {
		r.hand = f.next
	}
	f.prev.next, f.next.prev = f.next, f.prev
	f.prev, f.next = nil, nil
	r.count--
}

// add appends a record to f, dropping the least recent flows to make room. It reports
// false if f is cut, which it is once it has had its share.
func (r *ring) add(f *flow, h head, parts ...[]byte) bool {
	size := f.size + headSize + int(h.length)
	// Keys are few, and what is kept is no use without them.
	if h.kind != kindKeys {
		f.cut = f.cut || size > r.share
	}
	if f.cut && (h.kind != kindKeys || f.size == 0) || f.next == nil {
		return false
	}
	r.touch(f)
	for chunks(size)-chunks(f.size) > r.spare { // f is last and has only its share, so the hand stops before it
		r.evict(r.hand)
		r.hand = r.hand.next
	}
	r.append(f, h, parts...)
	return true
}

func chunks(size int) int { return (size + chunkSize - 1) / chunkSize }

func (r *ring) append(f *flow, h head, parts ...[]byte) {
	encoded := h.encode()
	r.write(f, encoded[:])
	left := int(h.length)
	for _, part := range parts {
		n := min(left, len(part))
		r.write(f, part[:n])
		left -= n
	}
	if h.kind != kindKeys {
		f.packets++
	}
}

func (r *ring) write(f *flow, p []byte) {
	for len(p) > 0 {
		used := f.size % chunkSize
		if used == 0 {
			c := r.free
			if c == nil {
				c = new(chunk)
			}
			r.free, c.next = c.next, nil
			if r.spare--; f.last == nil {
				f.first = c
			} else {
				f.last.next = c
			}
			f.last = c
		}
		n := copy(f.last.data[used:], p)
		f.size, p = f.size+n, p[n:]
	}
}

// evict drops a flow for the sake of others. What follows of it is kept, unless it is TLS.
func (r *ring) evict(f *flow) {
	if r.leaving != nil && f.size > 0 {
		r.leaving(f)
	}
	r.dropped += f.packets
	f.cut = f.keys > 0
	r.drop(f)
}

func (r *ring) drop(f *flow) {
	f.dropped += f.packets
	r.release(f)
}

func (r *ring) release(f *flow) {
	if f.last != nil {
		f.last.next, r.free = r.free, f.first
		r.spare += chunks(f.size)
	}
	f.first, f.last, f.size, f.packets = nil, nil, 0, 0
}

// strip rewrites a flow without its payloads, which leaves it room for more headers.
func (r *ring) strip(f *flow) {
	old := r.bytes(nil, f)
	r.release(f)
	for h, data := range records(old) {
		r.append(f, h.stripped(), data)
	}
	f.cut = false
}

// bytes appends the records of f to b.
func (r *ring) bytes(b []byte, f *flow) []byte {
	for c, left := f.first, f.size; c != nil; c, left = c.next, left-chunkSize {
		b = append(b, c.data[:min(left, chunkSize)]...)
	}
	return b
}
