package evidence

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// mix returns events like those of a build: mostly opens of many files by a few
// processes at a time, with some execs, writes and requests.
func mix(n int) []*event.Event {
	rng := rand.New(rand.NewPCG(5, 6))
	var live [4]*event.Process
	events := make([]*event.Event, n)
	for i := range events {
		slot, roll := rng.IntN(len(live)), rng.IntN(100)
		path := fmt.Sprintf("/home/dev/project/node_modules/package-%d/lib/module%d.js", i/40%700, rng.IntN(300))
		e := &event.Event{Verdict: event.Allow}
		switch {
		case live[slot] == nil || roll < 1:
			live[slot] = &event.Process{
				ID: uint64(i), PID: int32(i), UID: 1000, Exe: "/usr/bin/node", Name: "node", Argv: []string{"node", path},
				Cwd: "/home/dev/project", Parent: 1, Ancestors: []string{"/usr/bin/dash", "/usr/bin/make"},
			}
			e.Kind = event.ProcessExec
		case roll < 3:
			e.Kind, e.Rule = event.HTTPRequest, "builtin:npm"
			e.HTTP = &event.HTTP{Conn: 7, Scheme: "https", Method: "GET", Host: "registry.example", Port: 443, Path: path[30:], Status: 200}
		case roll < 13:
			e.Kind, e.File = event.FileWrite, &event.File{Path: path, Op: "write", Shared: true}
		default:
			e.Kind, e.File = event.FileOpen, &event.File{Path: path, Op: "read", Shared: true}
		}
		e.Process, events[i] = live[slot], e
	}
	return events
}

func cpuTime(b *testing.B) time.Duration {
	var usage syscall.Rusage
	must(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// measure reports the CPU time of all goroutines, and the size on disk, for each event.
func measure(b *testing.B, events []*event.Event, path string, add func(*event.Event) error, finish func() error) {
	rng, now := rand.New(rand.NewPCG(7, 8)), epoch
	b.ReportAllocs()
	b.ResetTimer()
	start := cpuTime(b)
	for i := range b.N {
		e := events[i&(len(events)-1)]
		now = now.Add(time.Duration(2000 + rng.Uint64()%2048))
		e.Time = now
		if err := add(e); err != nil {
			b.Fatal(err)
		}
	}
	must(b, finish())
	b.ReportMetric(float64(cpuTime(b)-start)/float64(b.N), "cpu-ns/event")
	info, err := os.Stat(path)
	must(b, err)
	b.ReportMetric(float64(info.Size())/float64(b.N), "disk-B/event")
}

func BenchmarkAppend(b *testing.B) {
	build := mix(1 << 14)
	loop := &event.Event{Kind: event.FileOpen, Verdict: event.Allow, Process: build[0].Process, File: &event.File{Path: "/etc/hostname", Op: "read"}}
	for name, events := range map[string][]*event.Event{"loop": {loop}, "build": build} {
		b.Run(name+"/log", func(b *testing.B) {
			l := newLog(b)
			w, err := Create(l)
			must(b, err)
			measure(b, events, l.Path(), w.Append, w.Close)
		})
		b.Run(name+"/json-lines", func(b *testing.B) {
			f, err := os.Create(filepath.Join(b.TempDir(), "events.jsonl"))
			must(b, err)
			buf := bufio.NewWriterSize(f, targetBlockBytes)
			out := json.NewEncoder(buf)
			measure(b, events, f.Name(), func(e *event.Event) error { return out.Encode(e) },
				func() error { return errors.Join(buf.Flush(), f.Sync(), f.Close()) })
		})
	}
}

func BenchmarkShortLog(b *testing.B) {
	l, events := newLog(b), mix(20)
	writeStages(b, l, 0) // makes the key
	for i := 0; b.Loop(); i++ {
		l.Dir = filepath.Join(l.Keys, "..", fmt.Sprint(i))
		w, err := Create(l)
		must(b, err)
		for _, e := range events {
			must(b, w.Append(e))
		}
		must(b, w.Close())
	}
}
