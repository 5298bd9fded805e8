package proxy

import (
	"bytes"
	"net"
	"sync"
)

var corkBuffers = sync.Pool{New: func() any { return new(bytes.Buffer) }}

// cork lies under TLS and joins writes. net/http and TLS cut one piece of a body into
// three or four, and each packet costs both network stacks far more than a copy does.
type cork struct {
	net.Conn

	mu   sync.Mutex
	held *bytes.Buffer // nil while writes go straight through
}

func (c *cork) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.held != nil {
		return c.held.Write(p)
	}
	return c.Conn.Write(p)
}

// hold keeps writes back until release. The caller bounds how much it writes meanwhile.
func (c *cork) hold() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.held = corkBuffers.Get().(*bytes.Buffer)
}

func (c *cork) release() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, err := c.held.WriteTo(c.Conn)
	c.held.Reset()
	corkBuffers.Put(c.held)
	c.held = nil
	return err
}

// Close leaves the closing of the TCP flow to the caller of Serve.
func (*cork) Close() error { return nil }
