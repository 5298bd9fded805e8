package fleet

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/evidence"
	"github.com/zariba-sandbox/zariba/internal/link"
	"github.com/zariba-sandbox/zariba/internal/plain"
)

// The rules of alarms.
const (
	// AlarmDamaged means that a node's log is not the one that the hub has countersigned, or is cut short.
	AlarmDamaged = "hub:log-damaged"
	// AlarmSilent means that a log has stopped without its signed end.
	AlarmSilent = "hub:log-silent"
	// AlarmTooLarge means that the hub takes no more of a log.
	AlarmTooLarge = "hub:log-too-large"

	silentMessage = "its warden has been silent for five minutes, and its log has no end"
)

const (
	maxLogBytes  = 16 << 30
	maxTextBytes = 1024 // of what Info repeats from a log
	// maxHanded events go to the watchers at once. A warden's blocks hold fewer.
	maxHanded = 16 << 10
)

// ending is what a sandbox.end has said. It takes effect when the log is complete.
type ending struct {
	Time    time.Time `json:"time"`
	Outcome string    `json:"outcome"`
	Reason  string    `json:"reason,omitempty"`
	Status  *int32    `json:"status,omitempty"`
}

func (f *Fleet) batchKey(id string) []byte { return Secret(f.Key, "batches "+id) }

// Take adds a batch to a sandbox's log. Of bytes that the hub has already, or that leave a gap, it takes none.
func (f *Fleet) Take(id string, batch []byte, waiting uint64) {
	f.waiting.Store(waiting)
	batches, err := link.NewBatches(f.batchKey(id))
	if err != nil {
		return
	}
	offset, data, err := batches.Open(batch)
	if err != nil {
		return
	}
	f.ingest.Lock()
	defer f.ingest.Unlock()
	b := f.Get(id)
	if b == nil {
		return
	}
	b.mu.Lock()
	size, from, closed := b.size, b.at, b.refused != ""
	b.gap = offset > size
	b.mu.Unlock()
	switch end := offset + int64(len(data)); {
	case closed || offset > size || end <= size:
	case end > maxLogBytes:
		f.refuse(b, AlarmTooLarge, fmt.Sprintf("its log has reached %d GiB, and the hub takes no more of it", maxLogBytes>>30))
	default:
		err := f.extend(b, from, size, data[size-offset:])
		if damage, ok := errors.AsType[*evidence.Damage](err); ok {
			f.refuse(b, AlarmDamaged, "its log does not go on from what the hub has countersigned: "+damage.Error())
		} else if err != nil { // the warden is asked for it again
			f.Log.Error("cannot store a sandbox's events", "sandbox", id, "error", err)
		}
	}
}

// extend writes data at size, and hands on the events of each block that is whole now.
func (f *Fleet) extend(b *Box, from evidence.Position, size int64, data []byte) error {
	file, err := os.OpenFile(f.logPath(b.ID), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err := file.WriteAt(data, size); err != nil {
		return err
	}
	size += int64(len(data))
	defer b.touch()
	r, err := evidence.Resume(b.ID, b.key, io.NewSectionReader(file, 0, size), from)
	for err == nil {
		var e *event.Event
		if e, err = r.Next(); err != nil {
			break
		}
		if f.block = append(f.block, e); r.Between() {
			from = r.Position()
		} else if len(f.block) < maxHanded {
			continue
		}
		f.hand(b, from)
	}
	f.block = f.block[:0]
	if errors.Is(err, io.EOF) || errors.Is(err, evidence.ErrUnfinished) {
		if err = nil; r != nil {
			from = r.Position() // the header and the last block may hold no event
		}
	} else {
		size = from.Size
		err = errors.Join(err, file.Truncate(size))
	}
	b.mu.Lock()
	b.size, b.at = size, from
	b.finish()
	b.mu.Unlock()
	if from.Complete() {
		f.SaveSoon()
	}
	return err
}

// hand counts the events of f.block, and shows the watchers those that they have not seen before a crash.
func (f *Fleet) hand(b *Box, at evidence.Position) {
	events := f.block
	b.mu.Lock()
	for len(events) > 0 && events[0].Seq <= b.info.Events {
		events = events[1:]
	}
	b.at = at
	b.count(events)
	b.mu.Unlock()
	for _, w := range f.watchers {
		if w.Events != nil && len(events) > 0 {
			w.Events(b, events)
		}
	}
	clear(f.block)
	f.block = f.block[:0]
}

func text(s string) string { return strings.Clone(plain.Cut(s, maxTextBytes)) }

// count needs mu.
func (b *Box) count(events []*event.Event) {
	info := b.info
	for _, e := range events {
		if e.Verdict == event.Deny {
			info.Denials++
		}
		switch {
		case e.Kind == event.FindingRaised && e.Finding != nil:
			if info.Findings++; e.Finding.Severity.Rank() > event.Severity(info.Gravest).Rank() {
				info.Gravest = text(string(e.Finding.Severity))
			}
		case e.Kind == event.PolicyChange && e.Policy != nil && e.Policy.Digest != "":
			info.Policy = text(e.Policy.Digest)
		case e.Kind == event.SandboxStart && e.Run != nil:
			if info.Policy, info.Command = text(e.Run.Policy), shortCommand(e.Run.Command); e.Run.Image != nil {
				info.Image = text(e.Run.Image.Reference)
			}
		case e.Kind == event.SandboxEnd && e.Run != nil:
			if b.end = (&ending{Time: e.Time, Outcome: text(string(e.Run.End)), Reason: text(e.Reason)}); e.Run.Status != nil {
				b.end.Status = new(int32(*e.Run.Status))
			}
		}
	}
	if n := len(events); n > 0 {
		info.Events, info.LastEvent = events[n-1].Seq, timestamppb.New(events[n-1].Time)
	}
}

// finish needs mu.
func (b *Box) finish() {
	if !b.at.Complete() {
		return
	}
	end := b.end
	if end == nil || end.Outcome == "" {
		end = &ending{Time: time.Now(), Outcome: string(event.EndFailed), Reason: "its log ends without saying why"}
	}
	b.info.Ended, b.info.Outcome, b.info.Reason, b.info.Status, b.info.Restrictions = timestamppb.New(end.Time), end.Outcome, end.Reason, end.Status, nil
}

// shortCommand keeps 4 KiB of a command line. The log has all of it.
func shortCommand(argv []string) (short []string) {
	room := 4 * maxTextBytes
	for _, arg := range argv {
		if room <= 0 {
			return append(short, "…")
		}
		short = append(short, text(arg))
		room -= len(arg) + 16
	}
	return short
}

// refuse closes a log to further batches. It needs ingest.
func (f *Fleet) refuse(b *Box, rule, message string) {
	message = text(message)
	b.mu.Lock()
	first := b.refused == ""
	if first {
		b.refused = message
	}
	b.mu.Unlock()
	if first {
		f.tell(b, rule, message)
	}
}

func (f *Fleet) alarm(b *Box, rule, message string) {
	f.ingest.Lock()
	defer f.ingest.Unlock()
	f.tell(b, rule, message)
}

// tell needs ingest.
func (f *Fleet) tell(b *Box, rule, message string) {
	f.Log.Warn("alarm", "sandbox", b.ID, "tenant", b.Tenant, "rule", rule, "message", message)
	b.Edit(func(info *zaribav1.Sandbox) { info.Alarm = message })
	for _, w := range f.watchers {
		if w.Alarm != nil {
			w.Alarm(b, rule, message)
		}
	}
	f.SaveSoon()
}
