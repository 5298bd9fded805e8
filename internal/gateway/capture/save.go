package capture

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

// saveRing replaces the file at path with the ring, and with what kept, which may be nil, has
// rescued from it. It returns the file's size, or 0 if there was nothing to store.
// Packets wait only while one flow is copied.
func (c *Capture) saveRing(path string, kept *window, last bool) (int64, error) {
	c.mu.Lock()
	flows := make([]*flow, 0, c.ring.count)
	for f := c.ring.list.next; f != &c.ring.list; f = f.next {
		flows = append(flows, f)
	}
	c.mu.Unlock()
	if len(flows) == 0 {
		return 0, nil
	}
	if kept != nil {
		_ = os.Mkdir(filepath.Dir(path), 0o700) // if it is missing, the next call says so
	} else {
		kept = new(window)
	}
	file, err := os.OpenFile(path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return 0, fmt.Errorf("storing the capture: %w", err)
	}
	w := bufio.NewWriterSize(file, 64<<10) // keeps its first error for Flush
	var size int64
	write := func(b []byte) {
		_, _ = w.Write(b)
		size += int64(len(b))
	}
	write(preamble(modeRing))
	var raw, out []byte
	var missed uint64
	// A flow that is evicted after it has been copied must not be stored twice.
	rescuedBefore := make(map[uint32]int, len(flows))
	for _, f := range flows {
		c.mu.Lock()
		raw = c.ring.bytes(raw[:0], f)
		label, whole := f.label, f.state == readable
		missed += f.missed
		rescuedBefore[f.id] = len(kept.rescued)
		c.mu.Unlock()
		out = appendFlow(out[:0], f.id, label, raw, whole)
		write(out)
	}
	c.mu.Lock()
	dropped, rescued, lost := c.ring.dropped-kept.packets-kept.lost, kept.rescued, kept.lost
	c.mu.Unlock()
	for i, r := range rescued {
		if n, copied := rescuedBefore[r.flow]; !copied || i < n {
			write(r.records)
		}
	}
	if out = out[:0]; dropped > 0 {
		out = appendNotice(out, fmt.Sprintf("the ring dropped its oldest flows (%d packets); 'capture: full' keeps them", dropped))
	}
	if lost > 0 {
		out = appendNotice(out, fmt.Sprintf("%s (%d packets)", tooMuchTraffic, lost))
	}
	if missed > 0 {
		out = appendNotice(out, fmt.Sprintf("the ring keeps only the start of a long flow (%d packets left out); 'capture: full' keeps the rest", missed))
	}
	if last {
		out = appendRecord(out, head{kind: kindEnd})
	}
	write(out)
	if err = errors.Join(w.Flush(), file.Close()); err == nil {
		err = os.Rename(file.Name(), path)
	}
	if err != nil {
		return 0, errors.Join(fmt.Errorf("storing the capture: %w", err), os.Remove(file.Name()))
	}
	return size, nil
}

// appendFlow appends a flow's label and its records raw, with their payloads only if whole.
func appendFlow(b []byte, id uint32, label, raw []byte, whole bool) []byte {
	if len(raw) == 0 {
		return b
	}
	b = appendRecord(b, head{kind: kindLabel, flow: id, length: uint32(len(label))}, label)
	if whole {
		return append(b, raw...)
	}
	for h, data := range records(raw) {
		b = appendRecord(b, h.stripped(), data)
	}
	return b
}
