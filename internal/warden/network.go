package warden

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway"
	"github.com/zariba-sandbox/zariba/internal/gateway/capture"
	"github.com/zariba-sandbox/zariba/internal/gateway/tape"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// Port is a port of the sandbox that is open to the host.
type Port struct {
	Host  netip.AddrPort
	Guest uint16
	UDP   bool
}

// ParsePort reads [ADDR:]HOSTPORT[:GUESTPORT][/udp]. Without an address it means loopback.
func ParsePort(text string) (Port, error) {
	rest, udp := strings.CutSuffix(strings.TrimSuffix(strings.ToLower(text), "/tcp"), "/udp")
	addr := netip.AddrFrom4([4]byte{127, 0, 0, 1})
	var err error
	if inner, after, ok := strings.Cut(rest, "]:"); ok && strings.HasPrefix(inner, "[") {
		addr, err = netip.ParseAddr(inner[1:])
		rest = after
	} else if first, after, _ := strings.Cut(rest, ":"); first == "localhost" {
		rest = after
	} else if strings.Contains(first, ".") {
		addr, err = netip.ParseAddr(first)
		rest = after
	}
	hostText, guestText, ok := strings.Cut(rest, ":")
	if !ok {
		guestText = hostText
	}
	host, hostErr := strconv.ParseUint(hostText, 10, 16)
	guest, guestErr := strconv.ParseUint(guestText, 10, 16)
	if errors.Join(err, hostErr, guestErr) != nil || host == 0 || guest == 0 {
		return Port{}, fmt.Errorf("--publish %q: expected [ADDR:]HOSTPORT[:GUESTPORT][/udp], as in 3000, 8080:80 or 0.0.0.0:8080:80", text)
	}
	return Port{netip.AddrPortFrom(addr.Unmap(), uint16(host)), uint16(guest), udp}, nil
}

func (p Port) listen() (io.Closer, error) {
	family := "6"
	if p.Host.Addr().Is4() {
		family = "4"
	}
	if p.UDP {
		return net.ListenUDP("udp"+family, net.UDPAddrFromAddrPort(p.Host))
	}
	return net.ListenTCP("tcp"+family, net.TCPAddrFromAddrPort(p.Host))
}

// loopbackWarnings points out destinations that the sandbox takes to mean itself.
func loopbackWarnings(destinations []string) (warnings []string) {
	for _, destination := range destinations {
		host, _, err := net.SplitHostPort(destination)
		if err != nil {
			host = destination
		}
		host, _ = policy.NormalizeHost(host) // the policy reports a bad one
		if addr, _ := netip.ParseAddr(host); host == "localhost" || addr.IsLoopback() {
			warnings = append(warnings, host+" is the sandbox itself; to reach a service on this machine, give it a name under network.hosts")
		}
	}
	return warnings
}

// reportLoss returns a function that logs what source has failed to keep.
func (w *warden) reportLoss(source string) func(reason string, lost uint64) {
	return func(reason string, lost uint64) {
		// A log that fails ends the sandbox by itself.
		_ = w.emit(&event.Event{Time: time.Now(), Kind: event.Gap, Reason: reason, Gap: &event.GapInfo{Source: source, Lost: lost}})
	}
}

// startGateway takes over the gateway's end of the wire.
func (w *warden) startGateway(wire *os.File) error {
	config, err := w.gatewayConfig()
	if err == nil {
		config.Group, err = w.joinGroup()
	}
	if err == nil {
		w.gateway, err = gateway.New(config)
	}
	if err != nil {
		return errors.Join(err, wire.Close())
	}
	if err := w.gateway.Serve(wire); err != nil {
		return err
	}
	for _, port := range w.Publish {
		listener, err := port.listen()
		if err == nil {
			err = w.gateway.Publish(listener, port.Guest)
		}
		if err != nil {
			return fmt.Errorf("--publish: %w", err)
		}
	}
	return nil
}

func (w *warden) gatewayConfig() (config gateway.Config, err error) {
	if c := w.Policy.Capture; c.Mode != policy.CaptureOff {
		w.capture = capture.New(w.record.Dir, capture.Options{
			Full: c.Mode == policy.CaptureFull, Size: c.Size, Payloads: c.Opaque, OnLoss: w.reportLoss("capture"),
		})
	}
	options := tape.Options{TempDir: w.record.Dir, Placeholders: w.secrets.Named, OnLoss: func(reason string) { w.reportLoss("record")(reason, 1) }}
	switch {
	case w.Record != "":
		w.recorder, err = tape.Create(w.Record, options)
	case w.Replay != "":
		if w.player, err = tape.Open(w.Replay, options); err == nil && w.player.Warning() != "" {
			w.Warn(w.player.Warning())
		}
	}
	if w.From != nil {
		config.Lineage = &w.From.state.Gateway
	}
	config = gateway.Config{
		Lineage: config.Lineage, Network: w.Policy.Network, Secrets: w.secrets, Egress: w.Policy.Limits.Egress,
		Models: w.Policy.Models, Capture: w.capture, Record: w.recorder, Replay: w.player,
		Purse: w.budgets.purse, Decoys: w.decoys.Names, Reviewer: reviewer{w}, Emit: w.emit, Barrier: w.barrier,
		Owner: func(f gateway.Flow) []*event.Process { return w.kernel.Owner(f.Protocol, f.SrcPort, f.Dst) },
	}
	w.joinGateway(&config)
	return config, err
}

// stopGateway ends every flow, and then what was keeping them.
func (w *warden) stopGateway() error {
	var errs []error
	if w.gateway != nil {
		errs = append(errs, w.gateway.Close())
	}
	if w.recorder != nil {
		w.mu.Lock()
		ran := w.summary.Ran()
		w.mu.Unlock()
		if !ran {
			errs = append(errs, w.recorder.Restore())
		}
		if warning := w.recorder.Warning(); warning != "" {
			w.Warn(warning)
		}
		errs = append(errs, w.recorder.Close())
	}
	if w.player != nil {
		errs = append(errs, w.player.Close())
	}
	return errors.Join(append(errs, w.capture.Close())...)
}
