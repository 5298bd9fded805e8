package cases

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"connectrpc.com/connect"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/evidence"
	"github.com/zariba-sandbox/zariba/internal/hub/fleet"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/story"
)

// GetReport implements CaseService.
func (s *Service) GetReport(ctx context.Context, r *zaribav1.GetReportRequest) (*zaribav1.GetReportResponse, error) {
	response := new(zaribav1.GetReportResponse)
	return response, s.tell(ctx, r.GetSandbox(), func(t *telling) error {
		report, err := t.survey.Report(t.again, t.box.ID, t.integrity)
		if err != nil {
			return err
		}
		if !r.GetHtml() {
			response.Json, err = asJSON(report)
			return err
		}
		var page strings.Builder
		err = report.WriteHTML(&page)
		response.Html = plain.Valid(page.String())
		return err
	})
}

// GetChain implements CaseService.
func (s *Service) GetChain(ctx context.Context, r *zaribav1.GetChainRequest) (*zaribav1.GetChainResponse, error) {
	response := new(zaribav1.GetChainResponse)
	return response, s.tell(ctx, r.GetSandbox(), func(t *telling) error {
		if seq, have := max(r.GetSeq(), 1), t.survey.Events(); seq > have {
			return connect.NewError(connect.CodeFailedPrecondition, fmt.Errorf("sandbox %s has no event %d; the hub has %d that are intact", t.box.ID, seq, have))
		}
		chain, err := t.survey.Why(t.again, r.GetSeq())
		if err == nil {
			t.survey.Ascend(chain, s.otherLogs(ctx))
			response.Json, err = asJSON(chain)
		}
		return err
	})
}

// otherLogs opens the logs of the caller's other sandboxes, within the turn that tell has taken.
func (s *Service) otherLogs(ctx context.Context) story.Opener {
	return func(sandbox string, use func(*story.Survey, story.Log) error) error {
		b, err := s.fleet.Lookup(ctx, sandbox)
		if err != nil {
			return err
		}
		return survey(ctx, b, func(t *telling) error { return use(t.survey, t.again) })
	}
}

func survey(ctx context.Context, b *fleet.Box, use func(*telling) error) error {
	return withLog(b, func(log *io.SectionReader, at evidence.Position) error {
		t := &telling{ctx: ctx, box: b, key: b.Info().GetLogKey(), log: log, survey: story.NewSurvey()}
		if err := t.read(at); err != nil {
			return err
		}
		return use(t)
	})
}

func asJSON(v any) (string, error) {
	text, err := json.Marshal(v)
	return string(text), err
}

// telling is a log that has been read once, as far as the hub had it then.
type telling struct {
	ctx       context.Context
	box       *fleet.Box
	key       []byte
	log       *io.SectionReader
	survey    *story.Survey
	integrity story.Integrity
}

// tell surveys the log of the caller's sandbox name, and has use go on from there.
func (s *Service) tell(ctx context.Context, name string, use func(*telling) error) error {
	b, err := s.fleet.Lookup(ctx, name)
	if err != nil {
		return err
	}
	return s.stories.within(b.Tenant, func() error {
		select {
		case s.telling <- struct{}{}:
			defer func() { <-s.telling }()
		case <-ctx.Done():
			return ctx.Err()
		}
		return survey(ctx, b, use)
	})
}

// withLog calls use with the hub's copy of a log, up to where it has been verified.
func withLog(b *fleet.Box, use func(*io.SectionReader, evidence.Position) error) error {
	at := b.Position()
	if at.Size == 0 {
		return connect.NewError(connect.CodeFailedPrecondition, fmt.Errorf("the hub has nothing of the log of sandbox %s yet", b.ID))
	}
	file, err := b.OpenLog()
	if err != nil {
		return lost(b, err)
	}
	defer file.Close()
	return use(io.NewSectionReader(file, 0, at.Size), at)
}

func lost(b *fleet.Box, err error) error {
	return connect.NewError(connect.CodeDataLoss, fmt.Errorf("the hub's copy of the log of sandbox %s cannot be read: %w", b.ID, err))
}

// read takes the survey of a log that should end at. Damage is no error: the story has what lies before it, and says so.
func (t *telling) read(at evidence.Position) error {
	r, err := evidence.Resume(t.box.ID, t.key, t.log, evidence.Position{})
	if err != nil {
		return lost(t.box, err)
	}
	damage := t.each(r, t.survey.Add)
	if _, damaged := errors.AsType[*evidence.Damage](damage); damage != nil && !damaged {
		return damage
	}
	if alarm := t.box.Info().GetAlarm(); damage == nil && r.Size() != at.Size {
		damage = fmt.Errorf("the hub's copy is cut short: it had %d events", at.Events)
	} else if damage == nil && alarm != "" {
		damage = errors.New("the hub has raised an alarm: " + alarm)
	}
	t.integrity = story.IntegrityOf(r, t.key, !at.Complete(), damage)
	return nil
}

// again is a story.Log.
func (t *telling) again(visit func(*event.Event) error) error {
	r, err := evidence.Resume(t.box.ID, t.key, t.log, evidence.Position{})
	if err != nil {
		return err
	}
	return t.each(r, visit)
}

func (t *telling) each(r *evidence.Reader, visit func(*event.Event) error) error {
	for {
		e, err := r.Next()
		if errors.Is(err, io.EOF) || errors.Is(err, evidence.ErrUnfinished) {
			return nil
		} else if err == nil && r.Between() {
			err = t.ctx.Err()
		}
		if err == nil {
			err = visit(e)
		}
		if err != nil {
			return err
		}
	}
}
