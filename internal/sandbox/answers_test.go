package sandbox

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"testing"
	"time"

	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
)

type untimed struct{ io.Reader }

func (untimed) SetReadDeadline(time.Time) error { return nil }

func chunk(flags uint32, text string) string {
	return string(binary.LittleEndian.AppendUint32(nil, flags|uint32(len(text)))) + text
}

type full struct{}

func (full) Write([]byte) (int, error) { return 0, io.ErrShortWrite }

func TestAnAnswerThatFailsLeavesTheNextWhole(t *testing.T) {
	whole := chunk(0, "one ") + chunk(0, "two") + chunk(0, "")
	from := untimed{bytes.NewBufferString(whole + chunk(0, "half") + chunk(plan.AnswerFailed, "why") + whole + chunk(plan.MaxChunk+1, ""))}
	if failed, broken := readAnswer(from, full{}); !errors.Is(failed, io.ErrShortWrite) || broken != nil {
		t.Fatal(failed, broken)
	}
	if failed, broken := readAnswer(from, io.Discard); failed == nil || failed.Error() != "why" || broken != nil {
		t.Fatal(failed, broken)
	}
	var got bytes.Buffer
	if failed, broken := readAnswer(from, &got); got.String() != "one two" || failed != nil || broken != nil {
		t.Fatal(got.String(), failed, broken)
	}
	if _, broken := readAnswer(from, &got); broken == nil {
		t.Fatal("a chunk that is too long was taken")
	}
}

func FuzzAnswer(f *testing.F) {
	f.Add([]byte(chunk(0, "data") + chunk(plan.AnswerFailed, "why")))
	f.Fuzz(func(t *testing.T, stream []byte) {
		var got bytes.Buffer
		if _, _ = readAnswer(untimed{bytes.NewReader(stream)}, &got); got.Len() > len(stream) {
			t.Fatal("the answer is longer than what was sent")
		}
	})
}
