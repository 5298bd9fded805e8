package main

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/evidence"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/respond"
)

const (
	eventsPerRound = 2_000_000
	maxEventBytes  = 40 // the target, on disk
)

// replay sends a recording through what the warden does with each event: the log, the rules and the responses.
type replay struct {
	*rig
	recorded []event.Event
	// Of each round, for each event.
	bytes, cpu []float64
}

func (p *replay) prepare() (err error) {
	if p.recorded == nil {
		p.recorded, err = p.record()
	}
	return err
}

func (p *replay) events() measurement {
	return measurement{
		name: "events, rules and log", unit: "k/s", rounds: 7, needs: []string{"git", "npm", "tar"}, anyUser: true,
		prepare: p.prepare, zariba: p.round, remark: p.remark,
		baselines: []baseline{{name: "runsc, remote sink", atLeast: 30, run: p.remoteSink}},
	}
}

// round returns thousands of events a second on one core. Its time is that of the clock or that of all
// threads together, whichever is longer, up to the last fsync. It fails unless the log verifies and is whole.
func (p *replay) round() (float64, error) {
	where := evidence.Log{ID: "replay", Dir: p.dir + "/replay/log", Keys: p.dir + "/replay/keys"}
	defer func() { _ = os.RemoveAll(p.dir + "/replay") }() // it is in the temporary folder
	log, err := evidence.Create(where)
	if err != nil {
		return 0, err
	}
	loop, err := p.loop(log)
	if err != nil {
		return 0, errors.Join(err, log.Close())
	}
	runtime.GC()
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	start, cpuStart := time.Now(), cpuTime()
	err = errors.Join(p.feed(log, loop), log.Close())
	took, cpu := time.Since(start), cpuTime()-cpuStart
	info, statErr := os.Stat(where.Path())
	if err := errors.Join(err, statErr, verify(where)); err != nil {
		return 0, err
	}
	p.bytes, p.cpu = append(p.bytes, float64(info.Size())/eventsPerRound), append(p.cpu, float64(cpu)/eventsPerRound)
	return eventsPerRound / max(took, cpu).Seconds() / 1000, nil
}

func (p *replay) loop(log *evidence.Writer) (*respond.Loop, error) {
	defaults, err := policy.Load(policy.Options{Workspace: p.workspace})
	if err != nil {
		return nil, err
	}
	rules, err := respond.Compile(defaults)
	if err != nil {
		return nil, err
	}
	return respond.New(respond.Config{Rules: rules, Log: log.Append, Apply: func(respond.State) {}}), nil
}

// feed plays the recording again and again, with its own intervals. A block of the log holds
// a small part of it, so the repetition gives the compression nothing.
func (p *replay) feed(log *evidence.Writer, loop *respond.Loop) error {
	length := p.recorded[len(p.recorded)-1].Time.Sub(p.recorded[0].Time)
	var e event.Event
	for i := range eventsPerRound {
		e = p.recorded[i%len(p.recorded)]
		e.Time = e.Time.Add(length * time.Duration(i/len(p.recorded)))
		if e.Kind == event.HTTPRequest && e.Verdict == event.Allow {
			if logged, err := loop.Screen(&e); err != nil {
				return err
			} else if logged {
				continue
			}
		}
		if err := log.Append(&e); err != nil {
			return err
		}
		if err := loop.Observe(&e); err != nil {
			return err
		}
	}
	return nil
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // it fails only for bad arguments
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func verify(where evidence.Log) error {
	key, err := evidence.HostKey(where.Keys)
	if err != nil {
		return err
	}
	reader, err := evidence.Open(where, key)
	if err != nil {
		return err
	}
	defer reader.Close()
	for count := 0; ; count++ {
		if _, err := reader.Next(); errors.Is(err, io.EOF) && count >= eventsPerRound {
			return nil
		} else if err != nil {
			return fmt.Errorf("after %d of %d events: %w", count, eventsPerRound, err)
		}
	}
}

func (p *replay) remark() string {
	kinds, paths := map[event.Kind]int{}, map[string]bool{}
	for _, e := range p.recorded {
		if kinds[e.Kind]++; e.File != nil {
			paths[e.File.Path] = true
		}
	}
	var shares []string
	for _, kind := range slices.SortedFunc(maps.Keys(kinds), func(a, b event.Kind) int { return kinds[b] - kinds[a] }) {
		shares = append(shares, fmt.Sprint(kinds[kind], " ", kind))
	}
	verdict := "met"
	if slices.Max(p.bytes) > maxEventBytes {
		verdict = "MISSED"
	}
	return fmt.Sprintf("%.0f ns of CPU and %.1f bytes on disk for each event (at most %d bytes: %s).\nThe recording has %d events on %d paths: %s.",
		quantile(p.cpu, 2), slices.Max(p.bytes), maxEventBytes, verdict, len(p.recorded), len(paths), strings.Join(shares, ", "))
}
