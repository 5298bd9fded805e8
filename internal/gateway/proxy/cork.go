package proxy

import (
	"net"
	"sync"
	"time"
)

const (
	bulkSize   = 16 << 10 // a full TLS record, after which more is likely to follow at once
	packetSize = 48 << 10 // with one more record, as much as a packet on the wire holds
	bulkDelay  = time.Millisecond
)

var corkBuffers = sync.Pool{New: func() any { return new(make([]byte, 0, packetSize+2*bulkSize+1024)) }}

// cork lies under TLS and joins writes, since each packet costs both network stacks far
// more than a copy does. A small write goes out at once. A large one waits for a
// packet's worth, a small write, a push or bulkDelay, whichever comes first.
type cork struct {
	net.Conn

	mu      sync.Mutex
	held    *[]byte // nil if there is nothing
	holding bool
	start   int // how much was held when holding began
	timer   *time.Timer
	armed   bool
	err     error
}

func (c *cork) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		return 0, c.err
	}
	if c.held == nil {
		if !c.holding && len(p) < bulkSize {
			return c.Conn.Write(p)
		}
		c.held = corkBuffers.Get().(*[]byte)
	}
	if *c.held = append(*c.held, p...); !c.holding {
		c.settle(len(p))
	}
	return len(p), c.err
}

// hold makes the writes until release count as one. The caller bounds how much it writes meanwhile.
func (c *cork) hold() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.holding, c.start = true, c.size()
}

func (c *cork) release() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.holding = false
	c.settle(c.size() - c.start)
	return c.err
}

func (c *cork) size() int {
	if c.held == nil {
		return 0
	}
	return len(*c.held)
}

// settle sends what is held, or lets it wait, after a write of n bytes.
func (c *cork) settle(n int) {
	switch {
	case n < bulkSize*3/4 || c.size() >= packetSize-bulkSize/4: // a header may have had its share of a record
		c.send()
	case c.timer == nil:
		c.timer, c.armed = time.AfterFunc(bulkDelay, c.expire), true
	case !c.armed:
		c.timer.Reset(bulkDelay)
		c.armed = true
	}
}

func (c *cork) send() {
	if c.held == nil {
		return
	}
	if c.err == nil {
		_, c.err = c.Conn.Write(*c.held)
	}
	*c.held = (*c.held)[:0]
	corkBuffers.Put(c.held)
	c.held, c.start = nil, 0
}

func (c *cork) expire() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.armed = false
	c.send()
}

// push sends what is held. A failure is left for the next write to report.
func (c *cork) push() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.send()
}

// Close leaves the closing of the TCP flow to the caller of Serve.
func (c *cork) Close() error {
	c.push()
	return nil
}
