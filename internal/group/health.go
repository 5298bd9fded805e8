package group

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/zariba-sandbox/zariba/internal/image"
)

// HealthTask is the task of the events of health checks.
const HealthTask = "healthcheck"

// Docker's defaults.
const (
	defaultInterval      = 30 * time.Second
	defaultTimeout       = 30 * time.Second
	defaultStartInterval = 5 * time.Second
	defaultRetries       = 3
)

// firstPause is the shortest between two checks, unless the file asks for less.
const firstPause = 50 * time.Millisecond

// HealthOf lays a service's check over its image's and the defaults, as Docker does. Either may be nil.
// The result is nil if there is nothing to run, and else has the whole command for its Test.
func HealthOf(own, ofImage *image.Healthcheck) *image.Healthcheck {
	h := image.Healthcheck{Interval: defaultInterval, Timeout: defaultTimeout, StartInterval: defaultStartInterval, Retries: defaultRetries}
	for _, over := range []*image.Healthcheck{ofImage, own} {
		if over == nil {
			continue
		}
		if len(over.Test) > 0 {
			h.Test = over.Test
		}
		h.Interval, h.Timeout = cmp.Or(max(over.Interval, 0), h.Interval), cmp.Or(max(over.Timeout, 0), h.Timeout)
		h.StartPeriod, h.StartInterval = cmp.Or(max(over.StartPeriod, 0), h.StartPeriod), cmp.Or(max(over.StartInterval, 0), h.StartInterval)
		h.Retries = cmp.Or(max(over.Retries, 0), h.Retries)
	}
	switch {
	case len(h.Test) > 1 && h.Test[0] == "CMD":
		h.Test = h.Test[1:]
	case len(h.Test) > 1 && h.Test[0] == "CMD-SHELL":
		h.Test = append([]string{"/bin/sh", "-c"}, h.Test[1:]...)
	default:
		return nil
	}
	return &h
}

// schedule says when to check. A service has as long as Docker would give it: only one failure in each interval
// counts, and none in the start period. But it is checked early too, so that a quick one is not kept waiting.
type schedule struct {
	*image.Healthcheck
	due      time.Duration // from the start, when the next failure counts
	failures int
	short    bool
}

func newSchedule(h *image.Healthcheck) *schedule {
	return &schedule{Healthcheck: h, due: max(h.StartPeriod, h.Interval)}
}

// failed takes a check that ran from began to now, and returns the pause before the next, unless that was the last.
func (s *schedule) failed(began, now time.Duration) (pause time.Duration, last bool) {
	if began >= s.due {
		s.failures, s.due = s.failures+1, now+s.Interval
	}
	longest := s.Interval
	if now < s.StartPeriod {
		longest = s.StartInterval
	}
	// The pauses grow with the wait, which keeps the log short. Even ones would look like a beacon.
	if pause = min(max(firstPause, now/3), longest); pause == longest {
		if s.short = !s.short; s.short {
			pause = pause * 2 / 5
		}
	}
	return max(min(pause, s.due-now), 0), s.failures >= s.Retries
}

func (s *starting) probe(ctx context.Context, service *Service, member Member, h *image.Healthcheck) error {
	completed := s.reached[service.Name][Completed]
	for start, when := time.Now(), newSchedule(h); ; {
		began, before := time.Since(start), when.failures
		status, output, err := member.Check(ctx, h.Test, h.Timeout)
		if err == nil && status == 0 {
			return nil
		} else if err == nil {
			err = fmt.Errorf("status %d", status)
		}
		pause, last := when.failed(began, time.Since(start))
		if last {
			return &Failure{Service: service.Name, CheckOutput: output, Err: fmt.Errorf(
				"it is not healthy after %v; its check ended with: %w", time.Since(start).Round(10*time.Millisecond), err)}
		} else if before == 0 && when.failures > 0 {
			s.tell(service, "is not healthy yet")
		}
		select {
		case <-time.After(pause):
		case <-completed:
			return &Failure{Service: service.Name, Err: errors.New("it has exited before its health check passed")}
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
