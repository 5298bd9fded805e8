package capture

import (
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
)

// maxNotices is how many different notices a reader keeps.
const maxNotices = 16

// stored is the index of a stored capture.
type stored struct {
	src     io.ReaderAt
	mode    byte
	end     int64 // of the last whole record
	flows   map[uint32]*storedFlow
	late    map[int64]int64 // from a packet's time to the offset of its kindPayload
	order   []position      // of a ring's packets, by time
	notices []string
	closed  bool
}

type position struct{ time, offset int64 }

type storedFlow struct {
	label
	keys []byte
	last int64 // the time of its last packet

	hasPayload, isHTTP bool
}

// index reads a capture once. One that ends within a record, as after a crash or while
// it is written, is read up to there; so is a damaged one, with a notice.
func index(src io.ReaderAt) (*stored, error) {
	start := make([]byte, len(magic)+2)
	if n, err := src.ReadAt(start, 0); n < len(start) && !errors.Is(err, io.EOF) {
		return nil, err
	} else if n == 0 {
		return &stored{src: src}, nil
	}
	s := &stored{src: src, mode: start[len(magic)+1], end: math.MaxInt64, flows: make(map[uint32]*storedFlow), late: make(map[int64]int64)}
	switch v := start[len(magic)]; {
	case string(start[:len(magic)]) == magic && v > version:
		return nil, fmt.Errorf("it has version %d: a later release of Zariba wrote it", v)
	case string(start[:len(magic)]) != magic || v != version || s.mode != modeRing && s.mode != modeFull:
		return nil, errors.New("it is not a capture")
	}
	end, err := s.scan(s.add)
	if errors.Is(err, errDamaged) {
		s.notices = append(s.notices, fmt.Sprintf("the stored capture is damaged at byte %d, and was read up to there", end))
	} else if err != nil {
		return nil, err
	}
	s.end = end
	slices.SortFunc(s.order, func(a, b position) int { return cmp.Compare(a.time, b.time) })
	return s, nil
}

var errDamaged = errors.New("the stored capture is damaged")

func (s *stored) add(h head, data []byte, offset int64) error {
	f := s.flows[h.flow]
	switch {
	case h.kind == kindEnd:
		s.closed = true
	case h.kind == kindNotice:
		if len(s.notices) < maxNotices && !slices.Contains(s.notices, string(data)) {
			s.notices = append(s.notices, string(data))
		}
	case h.kind == kindLabel:
		var l label
		if json.Unmarshal(data, &l) != nil {
			return errDamaged
		}
		if f == nil {
			f = new(storedFlow)
			s.flows[h.flow] = f
		}
		f.label = l
	case f == nil:
		return errDamaged
	case h.kind == kindKeys && len(f.keys)+len(data) <= maxKeys:
		f.keys = append(f.keys, data...)
	case h.kind == kindPayload && h.length == h.size:
		s.late[h.time] = offset
		f.notePayload(h, data)
	case h.kind == kindPacket && h.length <= h.size:
		f.notePayload(h, data)
		if f.last = max(f.last, h.time); s.mode == modeRing {
			s.order = append(s.order, position{h.time, offset})
		}
	default:
		return errDamaged
	}
	return nil
}

// scan visits each whole record, and returns the offset at which it stopped.
func (s *stored) scan(visit func(h head, data []byte, offset int64) error) (int64, error) {
	offset := int64(len(magic) + 2)
	r := bufio.NewReaderSize(io.NewSectionReader(s.src, offset, s.end-offset), 2*maxData)
	for {
		b, err := r.Peek(headSize)
		var h head
		if err == nil {
			if h = decodeHead(b); h.length > maxData {
				return offset, errDamaged
			}
			b, err = r.Peek(headSize + int(h.length))
		}
		if errors.Is(err, io.EOF) {
			return offset, nil
		}
		if err == nil {
			err = visit(h, b[headSize:], offset)
		}
		if err != nil {
			return offset, err
		}
		_, _ = r.Discard(len(b)) // they are buffered
		offset += int64(len(b))
	}
}

// packets visits each packet in the order of time, with as much of it as is stored.
func (s *stored) packets(visit func(h head, data []byte) error) error {
	buffer := make([]byte, maxData)
	visitAt := func(offset int64) error {
		if _, err := s.src.ReadAt(buffer[:headSize], offset); err != nil {
			return err
		}
		h := decodeHead(buffer)
		if h.length > maxData {
			return errDamaged
		}
		if n, err := s.src.ReadAt(buffer[:h.length], offset+headSize); n < int(h.length) {
			return err
		}
		return visit(h, buffer[:h.length])
	}
	if s.mode == modeFull {
		_, err := s.scan(func(h head, data []byte, _ int64) error {
			if h.kind != kindPacket {
				return nil
			}
			if offset, ok := s.late[h.time]; ok {
				return visitAt(offset)
			}
			return visit(h, data)
		})
		return err
	}
	for _, p := range s.order {
		if err := visitAt(p.offset); err != nil {
			return err
		}
	}
	return nil
}
