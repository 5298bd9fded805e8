package sandbox

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
)

const (
	// answerSilence bounds the wait for each chunk of an answer, and answerTime that for all of them.
	answerSilence = time.Minute
	answerTime    = 30 * time.Minute
)

// answers is the channel on which the kernel answers orders.
type answers struct {
	channel *os.File
	broken  error // why the channel is out of step
}

// Ask gives the paused kernel an order, and copies its answer to w, which must bound its size.
// It takes one call at a time.
func (s *Sandbox) Ask(order byte, w io.Writer) error {
	if s.answers.broken == nil {
		s.order(order)
		var err error
		if err, s.answers.broken = readAnswer(s.answers.channel, w); s.answers.broken == nil {
			return err
		}
	}
	return fmt.Errorf("the sandbox's kernel did not answer: %w", s.answers.broken)
}

type deadlineReader interface {
	io.Reader
	SetReadDeadline(time.Time) error
}

// readAnswer reads on after w has failed, so that the next answer starts in the right place.
func readAnswer(from deadlineReader, w io.Writer) (failed, broken error) {
	buffer := make([]byte, plan.MaxChunk)
	for end := time.Now().Add(answerTime); ; {
		if err := from.SetReadDeadline(time.Now().Add(min(answerSilence, time.Until(end)))); err != nil {
			return nil, err
		}
		if _, err := io.ReadFull(from, buffer[:4]); err != nil {
			return nil, err
		}
		head := binary.LittleEndian.Uint32(buffer)
		size := head &^ plan.AnswerFailed
		if size > plan.MaxChunk {
			return nil, errors.New("a chunk is too long")
		}
		if _, err := io.ReadFull(from, buffer[:size]); err != nil {
			return nil, err
		}
		switch {
		case head == 0:
			return failed, nil
		case head != size:
			return errors.Join(failed, errors.New(string(buffer[:min(size, maxDiagnostics)]))), nil
		case failed == nil:
			if _, failed = w.Write(buffer[:size]); failed != nil {
				end = time.Now().Add(answerSilence)
			}
		}
	}
}
