package kernel

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"sync/atomic"

	gvisor "gvisor.dev/gvisor/pkg/sentry/kernel"

	"github.com/zariba-sandbox/zariba/internal/guard"
	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
	"github.com/zariba-sandbox/zariba/internal/ring"
)

// runKernel boots gVisor and runs it until pid 1 or the warden ends.
func runKernel() error {
	lifeline := bufio.NewReader(os.NewFile(plan.FDPlan, "lifeline"))
	p, err := readPlan(lifeline)
	if err != nil {
		return err
	}
	events, err := ring.NewWriter(plan.FDRing, plan.FDDoorbell)
	if err != nil {
		return err
	}
	wire, err := openWire(p)
	if err != nil {
		return err
	}
	raiseSIGPIPE()
	var running atomic.Pointer[gvisor.Kernel]
	err = guard.Install(p, events, func(t *gvisor.Task) error {
		running.Store(t.Kernel())
		letPingStart(t)
		err := errors.Join(connectWire(t, p, wire), furnish(t, p, events))
		if err != nil {
			fmt.Fprintln(os.Stderr, err) // pid 1 learns only that it failed
		}
		return err
	})
	if err != nil {
		return err
	}
	ended := make(chan error, 3)
	go func() {
		obey(lifeline, &running, events)
		ended <- nil
	}()
	go func() { ended <- bootAndRun(p, ended) }()
	return <-ended
}

// obey carries out the warden's orders until the lifeline closes.
func obey(lifeline *bufio.Reader, running *atomic.Pointer[gvisor.Kernel], events *ring.Writer) {
	for paused := false; ; {
		order, err := lifeline.ReadByte()
		if err != nil {
			return
		}
		switch k := running.Load(); {
		case k == nil:
		case order == plan.Pause && !paused:
			k.Pause()
			paused = true
			events.Write(&ring.Record{Type: ring.Paused})
		case order == plan.Resume && paused:
			k.Unpause()
			paused = false
		case answers[order] != nil:
			answer(order, k, paused)
		}
	}
}
