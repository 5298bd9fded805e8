package guard

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"io"
	"strings"

	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/context"
	"gvisor.dev/gvisor/pkg/errors/linuxerr"
	"gvisor.dev/gvisor/pkg/sentry/vfs"
	"gvisor.dev/gvisor/pkg/usermem"
)

// Limits on a program's header; both are Linux's.
const (
	maxShebang        = 256
	maxProgramHeaders = 65536 / 56
)

// header says what else must be loaded to run a file.
type header struct {
	// script holds the interpreter and its optional argument, if the file has a #! line.
	script []string
	// loader is the dynamic loader that an ELF file names, if any.
	loader string
}

// readHeader returns ENOEXEC for a file that is neither a script nor a 64-bit ELF file.
func readHeader(file io.ReaderAt) (header, error) {
	head := make([]byte, maxShebang)
	n, _ := file.ReadAt(head, 0) // a short or failed read leaves too little to pass below
	head = head[:n]
	if line, ok := bytes.CutPrefix(head, []byte("#!")); ok {
		return parseShebang(string(line))
	}
	var h elf.Header64
	if _, err := binary.Decode(head, binary.LittleEndian, &h); err != nil || !bytes.HasPrefix(head, []byte(elf.ELFMAG)) ||
		elf.Class(h.Ident[elf.EI_CLASS]) != elf.ELFCLASS64 || h.Phnum > maxProgramHeaders || int64(h.Phoff) < 0 {
		return header{}, linuxerr.ENOEXEC
	}
	segments := make([]elf.Prog64, h.Phnum)
	if binary.Read(io.NewSectionReader(file, int64(h.Phoff), int64(binary.Size(segments))), binary.LittleEndian, segments) != nil {
		return header{}, linuxerr.ENOEXEC
	}
	var found header
	for _, segment := range segments {
		if elf.ProgType(segment.Type) != elf.PT_INTERP {
			continue
		}
		if found.loader != "" || segment.Filesz > linux.PATH_MAX || int64(segment.Off) < 0 {
			return header{}, linuxerr.ENOEXEC
		}
		name := make([]byte, segment.Filesz)
		n, _ := file.ReadAt(name, int64(segment.Off))
		if found.loader, _, _ = strings.Cut(string(name), "\x00"); n < len(name) || found.loader == "" {
			return header{}, linuxerr.ENOEXEC
		}
	}
	return found, nil
}

func parseShebang(line string) (header, error) {
	if end := strings.IndexAny(line, "\n\x00"); end >= 0 {
		line = line[:end]
	}
	if line = strings.Trim(line, " \t"); line == "" {
		return header{}, linuxerr.ENOEXEC
	}
	if gap := strings.IndexAny(line, " \t"); gap >= 0 {
		return header{script: []string{line[:gap], strings.TrimLeft(line[gap:], " \t")}}, nil
	}
	return header{script: []string{line}}, nil
}

// fileReader reads a file of the sandbox.
type fileReader struct {
	ctx  context.Context
	file *vfs.FileDescription
}

func (r fileReader) ReadAt(b []byte, offset int64) (int, error) {
	n, err := r.file.ReadFull(r.ctx, usermem.BytesIOSequence(b), offset)
	if err == io.ErrUnexpectedEOF { //nolint:errorlint // ReadFull does not wrap it
		err = io.EOF
	}
	return int(n), err
}
