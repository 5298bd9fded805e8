package tape

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"sync/atomic"
)

// spoolMemory is the longest body that stays in memory.
const spoolMemory = 32 << 10

// spool holds one body. After its first failure it takes no more, and err says why.
type spool struct {
	dir    string
	total  *atomic.Int64 // bytes in all the spools of a tape
	memory []byte
	file   *os.File
	size   int64
	err    error
}

func (s *spool) Write(p []byte) (int, error) {
	if s.err != nil {
		return 0, s.err
	}
	s.size += int64(len(p))
	switch total := s.total.Add(int64(len(p))); {
	case s.size > MaxBody:
		s.err = fmt.Errorf("a body is longer than %d MiB", MaxBody>>20)
	case total > maxSpooled:
		s.err = fmt.Errorf("the bodies in flight are longer than %d MiB", maxSpooled>>20)
	case s.size <= spoolMemory:
		s.memory = append(s.memory, p...)
	default:
		s.err = s.spill(p)
	}
	if s.err != nil {
		s.release()
		return 0, s.err
	}
	return len(p), nil
}

func (s *spool) spill(p []byte) (err error) {
	if s.file == nil {
		if s.file, err = os.CreateTemp(s.dir, "zariba-body-"); err != nil {
			return err
		}
		_, err = s.file.Write(s.memory)
		if s.memory, err = nil, errors.Join(err, os.Remove(s.file.Name())); err != nil {
			return err
		}
	}
	_, err = s.file.Write(p)
	return err
}

func (s *spool) reader() io.Reader {
	if s.file == nil {
		return bytes.NewReader(s.memory)
	}
	return io.NewSectionReader(s.file, 0, s.size)
}

func (s *spool) release() {
	if s.file != nil {
		_ = s.file.Close() // its content is not wanted
	}
	s.total.Add(-s.size)
	s.file, s.memory, s.size = nil, nil, 0
}
