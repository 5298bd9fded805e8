package capture

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"
)

const (
	// After is how long after a finding its packets are still kept.
	After = 5 * time.Second
	// before is how far back from a finding the flows of a full capture are exported.
	before = time.Minute

	keptFolder = "kept"
	keptName   = "%s-%d-%d" // the class, and the Seq of the first and the last finding

	// Each class starts no further file once it has keptRings times the ring's size, or maxKept files.
	keptRings = 16
	maxKept   = 256
	// A window rescues packets that came after its last finding until it holds the size of the ring.
	// What came before may fill it to rescueRings times that, so that a flood cannot displace it.
	rescueRings = 3

	tooMuchTraffic = "more traffic came around a finding than could be kept"
)

// keeper knows which findings' packets are being kept.
type keeper struct {
	size  int64 // of the ring; 0 for a full capture, which keeps everything anyway
	after time.Duration

	// mu is taken last, and is never held while anything is copied or written.
	mu          sync.Mutex
	closed      bool
	open        []*window // replaced, never changed, so that it can be walked without mu
	mild, grave class
}

// class is the room of the mild findings, or of the grave ones.
type class struct {
	newest  *window
	bytes   int64
	files   int
	refused uint64 // findings that found no room
}

func (k *keeper) class(grave bool) (*class, string) {
	if grave {
		return &k.grave, "grave"
	}
	return &k.mild, "mild"
}

// window is the time around some findings that came close together. While it is open,
// it takes what the ring evicts; its file is that and the ring.
type window struct {
	grave  bool
	first  uint64
	opened int64

	// Guarded by keeper.mu.
	last   uint64
	lastAt int64
	timer  *time.Timer

	// Guarded by Capture.mu.
	rescued       []rescuedFlow
	size          int64
	packets, lost uint64

	// Guarded by Capture.flushing.
	path   string
	stored int64
	done   bool
}

type rescuedFlow struct {
	flow    uint32
	records []byte // as they are stored
}

// Keep stores the packets that the ring holds now and those of the next few seconds, as
// belonging to the finding with this Seq. Grave findings have room of their own.
// Keep waits neither for the disk nor for the wire, and never calls OnLoss itself.
func (c *Capture) Keep(finding uint64, grave bool) {
	if c == nil || c.keeper.size == 0 {
		return
	}
	k := &c.keeper
	k.mu.Lock()
	defer k.mu.Unlock()
	now := c.wall() // under mu, or it could join a window that tend has just found to be over
	class, _ := k.class(grave)
	switch w := class.newest; {
	case k.closed:
	case w != nil && now-w.opened < int64(k.after):
		w.last, w.lastAt = max(w.last, finding), now
	case class.bytes >= keptRings*k.size || class.files >= maxKept:
		if class.refused++; class.refused == 1 {
			go c.refuse(finding, grave) // ends with Close at the latest
		}
	default:
		w = &window{grave: grave, first: finding, last: finding, opened: now, lastAt: now}
		// It is stored at once too, in case the warden does not live to its end.
		w.timer = time.AfterFunc(0, func() { c.tend(w) })
		class.newest, k.open = w, append(slices.Clip(k.open), w)
		class.files++
	}
}

func (c *Capture) refuse(finding uint64, grave bool) {
	c.flushing.Lock()
	defer c.flushing.Unlock()
	c.mu.Lock()
	closed := c.closed
	c.mu.Unlock()
	if _, name := c.keeper.class(grave); !closed {
		c.report(fmt.Sprintf("the room for the packets around %s findings is used up, so none are kept for finding %d or later ones", name, finding), 0)
	}
}

// tend stores a window, and closes it if its time is up.
func (c *Capture) tend(w *window) {
	c.flushing.Lock()
	defer c.flushing.Unlock()
	if w.done {
		return
	}
	k := &c.keeper
	left := func() time.Duration { return time.Duration(w.lastAt-c.wall()) + k.after }
	k.mu.Lock()
	over := left() <= 0 // and so no finding can join it any more
	k.mu.Unlock()
	if c.saveWindow(w, over); !over {
		k.mu.Lock()
		w.timer.Reset(left())
		k.mu.Unlock()
	}
}

// saveWindows needs flushing held.
func (c *Capture) saveWindows(last bool) {
	k := &c.keeper
	k.mu.Lock()
	k.closed = last
	open, refused := k.open, k.mild.refused+k.grave.refused
	k.mu.Unlock()
	for _, w := range open {
		c.saveWindow(w, last)
	}
	if last && refused > 0 {
		c.report(fmt.Sprintf("findings whose packets were not kept, for want of room: %d", refused), 0)
	}
}

// saveWindow needs flushing held. A failure is reported only the last time, since a later try makes up for it.
func (c *Capture) saveWindow(w *window, last bool) {
	k := &c.keeper
	class, name := k.class(w.grave)
	k.mu.Lock()
	path := filepath.Join(filepath.Dir(c.path), keptFolder, fmt.Sprintf(keptName, name, w.first, w.last))
	k.mu.Unlock()
	size, err := c.saveRing(path, w, last)
	if size == 0 {
		size, path = w.stored, w.path
	} else if w.path != "" && w.path != path {
		err = os.Remove(w.path)
	}
	k.mu.Lock()
	class.bytes += size - w.stored
	if w.path, w.stored, w.done = path, size, last; last {
		w.timer.Stop()
		k.open = slices.DeleteFunc(slices.Clone(k.open), func(o *window) bool { return o == w })
		if size == 0 {
			class.files--
		}
	}
	k.mu.Unlock()
	if !last {
		return
	}
	c.mu.Lock()
	lost := w.lost
	w.rescued = nil
	c.mu.Unlock()
	if err != nil {
		c.report(fmt.Sprintf("the packets around finding %d were not kept: %v", w.first, err), 0)
	} else if lost > 0 {
		c.report(fmt.Sprintf("%s (finding %d)", tooMuchTraffic, w.first), lost)
	}
}

// rescue copies a flow that the ring is about to evict into every open window. It needs mu held.
func (c *Capture) rescue(f *flow) {
	k := &c.keeper
	k.mu.Lock()
	open := k.open
	k.mu.Unlock()
	var raw []byte
	for _, w := range open {
		k.mu.Lock()
		lastAt := w.lastAt
		k.mu.Unlock()
		if w.size >= k.size && decodeHead(f.first.data[:]).time > lastAt {
			w.lost += f.packets // without a copy, which a flood would pay for
			continue
		}
		if raw == nil {
			raw = c.ring.bytes(make([]byte, 0, f.size), f)
		}
		end, packets := 0, uint64(0)
		for h, data := range records(raw) {
			room := k.size
			if h.time <= lastAt || h.kind == kindKeys {
				room *= rescueRings
			}
			if w.size+int64(end) >= room {
				break // a TLS flow is of use only without holes
			}
			if end += headSize + len(data); h.kind != kindKeys {
				packets++
			}
		}
		if stored := appendFlow(nil, f.id, f.label, raw[:end], f.state == readable); stored != nil {
			w.rescued = append(w.rescued, rescuedFlow{f.id, stored})
			w.size += int64(len(stored))
		}
		w.packets, w.lost = w.packets+packets, w.lost+f.packets-packets
	}
}

// covers reports whether the kept file of this name was open at the time of a finding.
func covers(name string, finding uint64) bool {
	for _, class := range []string{"grave", "mild"} {
		var first, last uint64
		if _, err := fmt.Sscanf(name, class+"-%d-%d", &first, &last); err == nil && name == fmt.Sprintf(keptName, class, first, last) {
			return first <= finding && finding <= last
		}
	}
	return false
}
