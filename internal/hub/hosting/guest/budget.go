package guest

import (
	"fmt"
	"sync/atomic"

	"connectrpc.com/connect"
)

// maxHeld bounds the output that the open calls of one Budget keep, in bytes.
const maxHeld = 512 << 20

// Budget keeps sandboxes that print a lot from using up the hub's memory. The zero value is ready for use.
type Budget struct{ held atomic.Int64 }

// head keeps the start of a stream. It counts against the budget until release.
type head struct {
	budget *Budget
	limit  int
	kept   []byte
	cut    bool
}

func (h *head) Write(p []byte) (int, error) {
	room := min(len(p), h.limit-len(h.kept))
	h.kept, h.cut = append(h.kept, p[:room]...), h.cut || room < len(p)
	if h.budget.held.Add(int64(room)) > maxHeld && room > 0 {
		return 0, connect.NewError(connect.CodeResourceExhausted, fmt.Errorf("the tenant's open calls hold %d MiB of output; RunStream holds none", maxHeld>>20))
	}
	return len(p), nil
}

func (h *head) release() { h.budget.held.Add(-int64(len(h.kept))) }
