package wire

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/adapters/gonet"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/waiter"
)

// firstPeek is all that a silent flow holds for Peek.
const firstPeek = 256

// Conn is an established TCP flow.
type Conn struct {
	*gonet.TCPConn

	wire           *Wire
	endpoint       tcpip.Endpoint
	ctx            context.Context
	cancel         context.CancelFunc
	closing        sync.Once
	sent, received atomic.Uint64
	large          atomic.Bool // it holds one of MaxLargeFlows

	reading sync.Mutex
	peeked  []byte
}

func (w *Wire) newConn(queue *waiter.Queue, endpoint tcpip.Endpoint) *Conn {
	c := &Conn{TCPConn: gonet.NewTCPConn(queue, endpoint), wire: w, endpoint: endpoint}
	c.ctx, c.cancel = context.WithCancel(w.ctx)
	check := func(waiter.EventMask) {
		switch tcp.EndpointState(endpoint.State()) {
		case tcp.StateClose, tcp.StateError, tcp.StateTimeWait:
			c.cancel()
		}
	}
	entry := waiter.NewFunctionEntry(waiter.EventHUp|waiter.EventErr, check)
	queue.EventRegister(&entry) // the queue ends with the endpoint
	check(0)
	return c
}

// Context ends when the flow does, even if nobody is reading from it.
func (c *Conn) Context() context.Context { return c.ctx }

// Counts returns how many bytes were read from the guest and written to it.
func (c *Conn) Counts() (sent, received uint64) { return c.sent.Load(), c.received.Load() }

// Peek waits until enough accepts what the guest has sent, and returns that. It consumes
// nothing: Read yields the same bytes. With an error it returns what there is; at limit
// bytes the error is io.ErrShortBuffer.
func (c *Conn) Peek(limit int, enough func([]byte) bool) ([]byte, error) {
	c.reading.Lock()
	defer c.reading.Unlock()
	for len(c.peeked) == 0 || !enough(c.peeked) {
		size := len(c.peeked)
		if size >= limit {
			return c.peeked, io.ErrShortBuffer
		}
		if size == cap(c.peeked) {
			c.peeked = slices.Grow(c.peeked, min(max(size, firstPeek), limit-size))
		}
		n, err := c.read(c.peeked[size:min(cap(c.peeked), limit)])
		if c.peeked = c.peeked[:size+n]; err != nil {
			return c.peeked, err
		}
	}
	return c.peeked, nil
}

// Read reads what the guest sent.
func (c *Conn) Read(p []byte) (int, error) {
	c.reading.Lock()
	defer c.reading.Unlock()
	if len(c.peeked) == 0 {
		return c.read(p)
	}
	n := copy(p, c.peeked)
	if c.peeked = c.peeked[n:]; len(c.peeked) == 0 {
		c.peeked = nil
	}
	return n, nil
}

func (c *Conn) read(p []byte) (int, error) {
	n, err := c.TCPConn.Read(p)
	if c.sent.Add(uint64(n)) >= smallBuffer {
		c.enlarge()
	}
	if errors.Is(err, io.EOF) {
		c.probe()
	}
	return n, err
}

// probe notices when a half-closed flow is abandoned: the guest's kernel forgets it without a word.
func (c *Conn) probe() {
	idle := tcpip.KeepaliveIdleOption(probeInterval)
	_ = c.endpoint.SetSockOpt(&idle) // never fails
	c.endpoint.SocketOptions().SetKeepAlive(true)
}

// Write sends p to the guest.
func (c *Conn) Write(p []byte) (int, error) {
	if c.received.Load()+uint64(len(p)) >= smallBuffer {
		c.enlarge()
	}
	n, err := c.TCPConn.Write(p)
	c.received.Add(uint64(n))
	return n, err
}

// enlarge gives a busy flow large buffers, unless MaxLargeFlows have them.
func (c *Conn) enlarge() {
	if c.large.Load() || c.wire.large.Load() >= MaxLargeFlows {
		return
	}
	c.wire.mu.Lock()
	granted := c.ctx.Err() == nil && c.wire.large.Load() < MaxLargeFlows && !c.large.Swap(true)
	if granted {
		c.wire.large.Add(1)
	}
	c.wire.mu.Unlock()
	if granted {
		c.endpoint.SocketOptions().SetSendBufferSize(largeBuffer, true)
		c.endpoint.SocketOptions().SetReceiveBufferSize(2*largeBuffer, true)
	}
}

// Close ends the flow once the guest has taken what was written.
func (c *Conn) Close() error {
	c.closing.Do(c.endpoint.Close)
	return nil
}

// Reset ends the flow at once.
func (c *Conn) Reset() { c.endpoint.Abort() }

// finish waits until the stack has let go of the flow, whose buffers count
// against the limits for as long as they exist.
func (c *Conn) finish() {
	c.closing.Do(c.endpoint.Close)
	timeout := time.NewTimer(lingerTimeout)
	defer timeout.Stop()
	select {
	case <-c.ctx.Done():
	case <-timeout.C:
		c.Reset()
	}
	c.cancel()
	c.wire.mu.Lock()
	defer c.wire.mu.Unlock()
	if c.large.Load() {
		c.wire.large.Add(-1)
	}
}
