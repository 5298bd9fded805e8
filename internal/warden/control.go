package warden

import (
	"errors"
	"slices"
	"time"

	"connectrpc.com/connect"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// order is something for the supervisor to do, which alone pauses the kernel and writes the sandbox's record.
type order struct {
	do   func(*supervision) error
	done chan orderDone // has room for the one answer
}

type orderDone struct {
	restrictions []string
	err          error
}

// order waits until the command has started and the supervisor has run do. It returns what then restricts the sandbox.
func (w *warden) order(do func(*supervision) error) ([]string, error) {
	o := order{do, make(chan orderDone, 1)}
	select {
	case w.orders <- o:
		done := <-o.done
		return done.restrictions, done.err
	case <-w.over:
		return nil, connect.NewError(connect.CodeUnavailable, errEnded)
	}
}

func (s *supervision) onOrder(o order) ending {
	end := s.catchUp()
	var err error = connect.NewError(connect.CodeUnavailable, errEnded)
	if end.how == "" {
		err = o.do(s)
		end = s.catchUp()
	}
	o.done <- orderDone{s.record.Restrictions, err}
	return end
}

// catchUp makes the kernel follow the responses and the user's wishes. The network has done so already.
func (s *supervision) catchUp() ending {
	s.followHalt()
	state := s.state()
	frozen := state.Frozen != ""
	switch {
	case state.Killed != "":
		return detected(state.Killed, true)
	case frozen && !s.paused && !s.pause(state.Frozen):
		return detected(state.Frozen+", and killed because it would not pause", true)
	case frozen:
		s.storeFreeze(state.Frozen, s.pausedKernel())
	default:
		s.custody.ofFreeze = false
	}
	s.holdDescendants(s.held)
	held := s.held || s.heldAbove()
	if held && !s.paused && s.overtime == 0 && !s.pause("its parent is paused") {
		return failure(errors.New("the sandbox would not pause with its parent"))
	}
	switch {
	case frozen && (!s.eldest().Detached || s.stopping != ""): // nobody would come to thaw it
		return detected(state.Frozen, false)
	case s.stopping != "" && (s.paused || s.stopGrace <= 0):
		return s.stoppedWith(statusKilled, !s.paused)
	case s.paused && !frozen && !held:
		s.unpause()
	}
	restrictions := slices.Clone(state.Words)
	if s.rules.Load().Policy.Shortfall.Closed && !slices.Contains(restrictions, "isolated") {
		restrictions = append(restrictions, "isolated")
	}
	if frozen {
		restrictions = append(restrictions, "frozen")
	} else if s.paused {
		restrictions = append(restrictions, "paused")
	}
	if s.Hub != nil && !slices.Equal(restrictions, s.record.Restrictions) {
		s.restricted.Store(&restrictions)
		s.Hub.ReportSoon()
	}
	return ending{}.spoiledBy(s.record.SetRestrictions(restrictions))
}

// pause reports whether the kernel has paused. The time limit's clock then stands still.
func (s *supervision) pause(why string) bool {
	if s.paused = s.kernel.Pause(); !s.paused {
		return false
	}
	if s.overtime == 0 && s.timer.Stop() {
		s.timeLeft = max(time.Until(s.deadline), 1)
	}
	s.followClock()
	s.note(event.SandboxPause, why)
	return true
}

func (s *supervision) unpause() {
	s.note(event.SandboxResume, s.resumedBy)
	s.custody.current = false
	s.kernel.Resume()
	if s.timeLeft > 0 {
		s.runFor(s.timeLeft)
	}
	s.paused, s.timeLeft, s.resumedBy = false, 0, ""
}

// note writes an event to the disk. A log that fails ends the sandbox by itself.
func (s *supervision) note(kind event.Kind, reason string) {
	if s.emit(&event.Event{Time: time.Now(), Kind: kind, Reason: reason, Run: new(event.Run)}) == nil {
		_ = s.record.Log.Flush()
	}
}

func (s *supervision) pauseFor(by string) error {
	switch {
	case s.overtime > 0:
		return connect.NewError(connect.CodeFailedPrecondition, errors.New("the sandbox is ending"))
	case !s.paused && !s.pause("asked for by "+by):
		s.kernel.Resume()
		return connect.NewError(connect.CodeAborted, errors.New("the sandbox did not pause in time, and runs on"))
	}
	s.held = true
	return nil
}

func (s *supervision) resumeFor(by string, keepFrozen bool) error {
	if s.held = false; s.paused {
		s.resumedBy = "asked for by " + by
	}
	if keepFrozen {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.loop.Thaw(by)
}

// stopFor takes the steps of a time limit, with another grace. A later call can only shorten that.
func (s *supervision) stopFor(by string, grace time.Duration) {
	s.stopping, s.stopGrace = "asked for by "+by, grace
	switch {
	case grace <= 0 || s.paused: // catchUp ends it
	case s.overtime == 0:
		s.overtime++
		s.terminate()
		s.runFor(grace)
	case grace < time.Until(s.deadline):
		s.runFor(grace)
	}
}

func (s *supervision) stoppedWith(status int, abrupt bool) ending {
	if s.expired {
		return ending{how: event.EndLimit, limit: expiryLimit, status: StatusOutOfTime, reason: "it has expired", abrupt: abrupt}
	}
	return ending{how: event.EndStopped, status: status, reason: s.stopping, abrupt: abrupt}
}

func detected(reason string, abrupt bool) ending {
	return ending{how: event.EndDetection, status: StatusDetected, reason: reason, abrupt: abrupt}
}
