package upstream

import "net"

// Answer lets p leave through send, on a flow that came in through a published port. Like
// any write it passes the gate and the egress budget. Whole says that a part is of no use.
func (c *Client) Answer(p []byte, whole bool, send func([]byte) (int, error)) (int, error) {
	if err := c.Pass(); err != nil {
		return 0, err
	}
	if d := c.config.Rules.Current().DecideAnswer(); !d.Allowed {
		return 0, denial(d)
	}
	return c.budget.write(p, whole, send)
}

// SetLinger is that of a TCP connection, so that the owner of a flow can cut it short.
func (c *conn) SetLinger(seconds int) error {
	if tcp, ok := c.Conn.(*net.TCPConn); ok {
		return tcp.SetLinger(seconds)
	}
	return nil
}
