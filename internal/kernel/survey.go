package kernel

import (
	"archive/tar"
	"cmp"
	"io"
	"strconv"

	gvisor "gvisor.dev/gvisor/pkg/sentry/kernel"

	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
)

const smallFile = 16 << 20

// survey makes a layer into evidence, from which no file's name, size or depth can keep the others.
type survey struct {
	bytes  int64
	failed error // the first
}

func writeChanges(k *gvisor.Kernel, w io.Writer) error {
	s := new(survey)
	err := writeUpper(k, w, s)
	return cmp.Or(s.failed, err)
}

// passOver puts off an entry's error until the end.
func (s *survey) passOver(err error) error {
	if s == nil {
		return err
	}
	s.failed = cmp.Or(s.failed, err)
	return nil
}

// omits reports whether there is no room for a file's contents, and then has its header say so.
func (s *survey) omits(h *tar.Header) bool {
	if s == nil {
		return false
	}
	// Large files have half of the room, so that they leave some for the small.
	if h.Size <= plan.MaxChanges/2-s.bytes || h.Size <= smallFile && h.Size <= plan.MaxChanges-s.bytes {
		s.bytes += h.Size
		return false
	}
	h.PAXRecords, h.Size = map[string]string{plan.OmittedSize: strconv.FormatInt(h.Size, 10)}, 0
	return true
}
