package kernel

import (
	"errors"
	"fmt"
	"net/netip"

	gvisor "gvisor.dev/gvisor/pkg/sentry/kernel"
	"gvisor.dev/gvisor/pkg/sentry/socket/netstack"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/link/fdbased"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/runsc/boot"

	"github.com/zariba-sandbox/zariba/internal/kernel/acks"
	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
)

// openWire makes a link of the socket pair. The seccomp filter would not let it.
func openWire(p *plan.Plan) (stack.LinkEndpoint, error) {
	link, err := fdbased.New(&fdbased.Options{
		FDs:                  []int{plan.FDWire},
		MTU:                  uint32(p.MTU),
		PacketDispatchMode:   fdbased.RecvMMsg,
		TXChecksumOffload:    true,
		RXChecksumOffload:    true,
		ProcessorsPerChannel: 1,
	})
	if err != nil {
		return nil, fmt.Errorf("opening the wire: %w", err)
	}
	return acks.Delay(link), nil
}

// connectWire gives the sandbox loopback and the wire, its only other link.
func connectWire(t *gvisor.Task, p *plan.Plan, wire stack.LinkEndpoint) error {
	network, ok := t.NetworkContext().(*netstack.Stack)
	if !ok {
		return errors.New("the sandbox does not have gVisor's network stack")
	}
	s := network.Stack
	loopback := &boot.CreateLinksAndRoutesArgs{LoopbackLinks: []boot.LoopbackLink{boot.DefaultLoopbackLink}}
	if err := (&boot.Network{Stack: s, Kernel: t.Kernel()}).CreateLinksAndRoutes(loopback, nil); err != nil {
		return err
	}
	nic := s.NextNICID()
	err := s.CreateNICWithOptions(nic, wire, stack.NICOptions{Name: "eth0"})
	add := func(addr netip.Addr, protocol tcpip.NetworkProtocolNumber, everywhere tcpip.Subnet) {
		if err == nil {
			own := tcpip.ProtocolAddress{Protocol: protocol, AddressWithPrefix: tcpip.AddrFromSlice(addr.AsSlice()).WithPrefix()}
			err = s.AddProtocolAddress(nic, own, stack.AddressProperties{})
			s.AddRoute(tcpip.Route{Destination: everywhere, NIC: nic})
		}
	}
	add(p.Address, header.IPv4ProtocolNumber, header.IPv4EmptySubnet)
	add(p.Address6, header.IPv6ProtocolNumber, header.IPv6EmptySubnet)
	if err != nil {
		return fmt.Errorf("connecting the wire: %s", err)
	}
	bridgeLoopback(s, p)
	return nil
}
