package fleet

import (
	"context"
	"errors"
	"fmt"
	"io"

	"connectrpc.com/connect"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/evidence"
)

const readBytes = 256 << 10

// Service implements FleetService.
type Service struct{ Fleet *Fleet }

// GetSandbox implements FleetService.
func (s Service) GetSandbox(ctx context.Context, r *zaribav1.GetSandboxRequest) (*zaribav1.GetSandboxResponse, error) {
	b, err := s.Fleet.Lookup(ctx, r.GetSandbox())
	if err != nil {
		return nil, err
	}
	return &zaribav1.GetSandboxResponse{Sandbox: b.Info(), Receipt: b.Receipt(b.Position())}, nil
}

// ReadLog implements FleetService.
func (s Service) ReadLog(ctx context.Context, r *zaribav1.ReadLogRequest, stream *connect.ServerStream[zaribav1.ReadLogResponse]) error {
	b, err := s.Fleet.Lookup(ctx, r.GetSandbox())
	if err != nil {
		return err
	}
	for offset := int64(min(r.GetOffset(), maxLogBytes)); ; {
		to := b.Position()
		if to.Size > 0 && offset <= to.Size {
			if err := b.send(stream, offset, to); err != nil {
				return err
			}
			offset = to.Size
		}
		if !r.GetFollow() || to.Complete() {
			return nil
		}
		var closed bool
		if !b.Await(ctx, func() bool {
			b.mu.Lock()
			defer b.mu.Unlock()
			closed = b.at.Size == to.Size && (b.removed || b.refused != "")
			return closed || b.at.Size != to.Size
		}) || closed {
			return ctx.Err()
		}
	}
}

func (b *Box) send(stream *connect.ServerStream[zaribav1.ReadLogResponse], offset int64, to evidence.Position) error {
	lost := func(err error) error {
		return connect.NewError(connect.CodeDataLoss, fmt.Errorf("the hub's copy of the log of sandbox %s cannot be read: %w", b.ID, err))
	}
	file, err := b.OpenLog()
	if err != nil {
		return lost(err)
	}
	defer file.Close()
	buffer := make([]byte, min(readBytes, to.Size-offset))
	for {
		response := &zaribav1.ReadLogResponse{Data: buffer[:min(readBytes, to.Size-offset)]}
		if _, err := file.ReadAt(response.Data, offset); errors.Is(err, io.EOF) {
			return lost(errors.New("it is cut short"))
		} else if err != nil {
			return lost(err)
		}
		if offset += int64(len(response.Data)); offset == to.Size {
			response.Receipt = b.Receipt(to)
		}
		if err := stream.Send(response); err != nil || offset == to.Size {
			return err
		}
	}
}

// RemoveSandbox implements FleetService.
func (s Service) RemoveSandbox(ctx context.Context, r *zaribav1.RemoveSandboxRequest) (*zaribav1.RemoveSandboxResponse, error) {
	b, err := s.Fleet.Lookup(ctx, r.GetSandbox())
	if err != nil {
		return nil, err
	}
	if b.Live() && b.Connected() {
		return nil, connect.NewError(connect.CodeFailedPrecondition, fmt.Errorf("sandbox %s is still running; stop it first", b.ID))
	}
	return new(zaribav1.RemoveSandboxResponse), s.Fleet.Remove(b)
}
