package gateway

import (
	"context"
	"errors"
	"sync"

	"github.com/zariba-sandbox/zariba/internal/gateway/wire"
	"github.com/zariba-sandbox/zariba/internal/peer"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// carryDatagrams hands the sandbox what the peer sends, and the peer what the sandbox answers from
// that port. It lasts as long as the peer's own flow. A ping is answered here.
func (v *visit) carryDatagrams() error {
	flow := Flow{Protocol: v.target.Transport, SrcPort: v.target.Port, Dst: v.source}
	v.conn.CarryDatagrams()
	if err := v.answer("", ""); err != nil {
		return err
	}
	defer context.AfterFunc(v.ctx, func() { _ = v.conn.Close() })() // which ends the reading
	v.replies = make(chan []byte, flowQueue)
	if flow.Protocol == policy.ProtocolUDP {
		defer v.label(flow, v.details, v.process).Close()
	}
	table := &v.peers.visits
	table.mu.Lock()
	table.datagrams[flow] = v // the socket's last user may still have its flow
	table.mu.Unlock()

	var replying sync.WaitGroup
	replying.Go(v.sendReplies)
	err := v.deliver(flow)
	if v.ctx.Err() == nil && errors.Is(err, peer.ErrReset) {
		err = nil
	}
	v.cancel(err)
	replying.Wait()

	table.mu.Lock()
	defer table.mu.Unlock()
	if table.datagrams[flow] == v {
		delete(table.datagrams, flow)
	}
	for len(v.replies) > 0 {
		v.datagrams.queued.Add(-int64(len(<-v.replies)))
	}
	return err
}

func (v *visit) deliver(flow Flow) error {
	buf := make([]byte, maxDatagram)
	for {
		n, err := v.conn.Read(buf)
		if err != nil {
			return err
		}
		if v.details.Received += uint64(n); flow.Protocol == policy.ProtocolICMP {
			v.enqueueReply(append([]byte(nil), buf[:n]...))
		} else if !v.wire.SendUDP(flow.Dst, flow.SrcPort, buf[:n]) {
			v.Dropped("an inbound datagram larger than the MTU")
		}
	}
}

// enqueueReply reports whether there was room. It takes one call at a time.
func (v *visit) enqueueReply(payload []byte) bool {
	if v.datagrams.queued.Load()+int64(len(payload)) > maxQueued || len(v.replies) == flowQueue {
		return false
	}
	v.datagrams.queued.Add(int64(len(payload)))
	v.replies <- payload
	return true
}

func (v *visit) sendReplies() {
	out := &checkedConn{v.conn, v.check}
	for {
		select {
		case <-v.ctx.Done():
			return
		case payload := <-v.replies:
			v.datagrams.queued.Add(-int64(len(payload)))
			n, err := out.Write(payload)
			if v.details.Sent += uint64(n); err != nil {
				v.cancel(err)
			}
		}
	}
}

// answerVisit reports whether d goes from a port that a peer has sent to, back to that peer, and sends it there.
func (r *router) answerVisit(d *wire.Datagram) bool {
	if d.Protocol != policy.ProtocolUDP || !r.peers.Has(d.Dst.Addr()) {
		return false
	}
	table := &r.peers.visits
	table.mu.Lock()
	v := table.datagrams[d.Flow]
	dropped := v != nil && !v.enqueueReply(d.Payload)
	table.mu.Unlock()
	if dropped {
		r.Dropped("too many datagrams wait to leave")
	}
	return v != nil
}

// Unreachable implements wire.Handler. The peer then learns of the closed port, and a scan leaves no flows behind.
func (r *router) Unreachable(flow Flow) {
	table := &r.peers.visits
	table.mu.Lock()
	defer table.mu.Unlock()
	if v := table.datagrams[flow]; v != nil {
		v.cancel(errNoListener)
	}
}
