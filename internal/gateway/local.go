package gateway

import (
	"net"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/wire"
)

// Local is a service of the warden's, on a TCP port of the gateway's own address. Nothing that is sent to it leaves.
type Local struct {
	Port uint16
	// Serve is given each flow, with its process and that one's ancestors. It logs what is asked, and returns once the sandbox has ended.
	Serve func(conn net.Conn, lineage []*event.Process)
}

// serveLocal reports whether the flow was the local service's.
func (r *router) serveLocal(req *wire.Request) bool {
	if r.local.Serve == nil || req.Dst.Addr() != wire.GatewayAddr || req.Dst.Port() != r.local.Port {
		return false
	}
	lineage := r.owner(req.Flow)
	f, _ := r.describe(req.Flow, lineage)
	defer r.label(req.Flow, f.Net, f.Process).Close()
	if conn, err := req.Accept(); err == nil {
		r.local.Serve(conn, lineage)
	}
	return true
}
