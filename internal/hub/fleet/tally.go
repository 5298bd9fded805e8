package fleet

import (
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/plain"
)

// ending is what a sandbox.end has said. It takes effect when the log is complete.
type ending struct {
	Time    time.Time `json:"time"`
	Outcome string    `json:"outcome"`
	Reason  string    `json:"reason,omitempty"`
	Status  *int32    `json:"status,omitempty"`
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
		case e.Kind == event.FindingRaised && e.Finding != nil && e.Finding.Expected:
			info.ExpectedFindings++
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
