package inspect

import (
	"archive/tar"
	"bytes"
	"cmp"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"gvisor.dev/gvisor/pkg/hostarch"
	"gvisor.dev/gvisor/pkg/sentry/kernel"

	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
)

// From Linux's elf.h.
const (
	noteAuxv   = 6
	noteXState = 0x202
	noteFile   = 0x46494c45
	// manyHeaders means that the number of program headers is in the first section header.
	manyHeaders = 0xffff
)

const maxRegisterSet = 16 << 10

var order = binary.LittleEndian

// WriteCores answers plan.Cores. A process whose memory cannot be listed does not keep the others from theirs.
func WriteCores(k *kernel.Kernel, w io.Writer) error {
	k.ReceiveTaskStates()
	all := slices.DeleteFunc(processesOf(k), func(p *process) bool { return len(p.threads) == 0 || p.pid() == 1 })
	slices.SortStableFunc(all, func(a, b *process) int {
		return cmp.Compare(a.memory().ResidentSetSize(), b.memory().ResidentSetSize())
	})
	out, buffer, room := tar.NewWriter(w), make([]byte, plan.MaxChunk), int64(plan.MaxCores)
	for _, p := range all {
		mappings, err := p.mappings()
		if err != nil {
			continue // the warden knows which processes there are
		}
		head, size := layOut(mappings, p.notes(mappings))
		if size > room {
			continue
		}
		room -= size
		if err := out.WriteHeader(&tar.Header{Name: strconv.Itoa(int(p.pid())), Size: size}); err != nil {
			return err
		}
		_, err = out.Write(head)
		for _, m := range mappings {
			for _, e := range m.kept {
				if err == nil {
					err = p.writeExtent(out, e, buffer)
				}
			}
		}
		if err != nil {
			return errors.Join(fmt.Errorf("process %d", p.pid()), err)
		}
	}
	return out.Close()
}

// segments gives each run of kept pages a segment, which also spans the hole after it. Offsets count from the first.
func segments(mappings []mapping) (all []elf.Prog64, size uint64) {
	for _, m := range mappings {
		s := elf.Prog64{Type: uint32(elf.PT_LOAD), Off: size, Vaddr: uint64(m.Start), Align: hostarch.PageSize}
		for flag, set := range map[elf.ProgFlag]bool{elf.PF_R: m.access.Read, elf.PF_W: m.access.Write, elf.PF_X: m.access.Execute} {
			if set {
				s.Flags |= uint32(flag)
			}
		}
		for _, e := range m.kept {
			if start := uint64(e.Start); start != s.Vaddr+s.Filesz {
				s.Memsz = start - s.Vaddr
				all = append(all, s)
				s.Off, s.Vaddr, s.Filesz = size, start, 0
			}
			s.Filesz += uint64(e.Length())
			size += uint64(e.Length())
		}
		s.Memsz = uint64(m.End) - s.Vaddr
		all = append(all, s)
	}
	return all, size
}

// layOut returns all of a core that comes before the memory, and the size of the whole.
func layOut(mappings []mapping, notes []byte) (head []byte, size int64) {
	loads, memory := segments(mappings)
	h := elf.Header64{
		Ident: [16]byte{0x7f, 'E', 'L', 'F', byte(elf.ELFCLASS64), byte(elf.ELFDATA2LSB), byte(elf.EV_CURRENT)},
		Type:  uint16(elf.ET_CORE), Machine: uint16(elf.EM_X86_64), Version: uint32(elf.EV_CURRENT),
		Ehsize: 64, Phoff: 64, Phentsize: 56, Phnum: uint16(min(1+len(loads), manyHeaders)),
	}
	if runtime.GOARCH == "arm64" {
		h.Machine = uint16(elf.EM_AARCH64)
	}
	notesAt := h.Phoff + uint64(h.Phentsize)*uint64(1+len(loads))
	var sections []elf.Section64
	if h.Phnum == manyHeaders {
		h.Shoff, h.Shentsize, h.Shnum = notesAt, 64, 1
		sections = []elf.Section64{{Size: 1, Info: uint32(1 + len(loads))}}
		notesAt += uint64(h.Shentsize)
	}
	start := (notesAt + uint64(len(notes)) + hostarch.PageSize - 1) &^ (hostarch.PageSize - 1)
	for i := range loads {
		loads[i].Off += start
	}
	head = pack(h, elf.Prog64{Type: uint32(elf.PT_NOTE), Off: notesAt, Filesz: uint64(len(notes)), Align: 4}, loads, sections, notes)
	return append(head, make([]byte, int(start)-len(head))...), int64(start + memory)
}

func pack(values ...any) (b []byte) {
	for _, v := range values {
		b, _ = binary.Append(b, order, v) // each has a fixed size
	}
	return b
}

func appendNote(b []byte, owner string, kind uint32, data []byte) []byte {
	b = append(b, pack(uint32(len(owner)+1), uint32(len(data)), kind)...)
	for _, part := range [][]byte{append([]byte(owner), 0), data} {
		b = append(append(b, part...), make([]byte, -len(part)&3)...)
	}
	return b
}

func (p *process) notes(mappings []mapping) (b []byte) {
	m, creds := p.memory(), p.leader.Credentials()
	var name [16]byte
	var args [80]byte
	copy(name[:len(name)-1], p.leader.Name())
	copy(args[:len(args)-1], strings.Join(p.vector(m.ArgvStart(), m.ArgvEnd()), " "))
	// struct elf_prpsinfo: state, flags, uid and gid, pid, parent, group and session.
	b = appendNote(b, "CORE", uint32(elf.NT_PRPSINFO), pack([8]byte{3, 'T'}, uint64(0),
		uint32(creds.RealKUID), uint32(creds.RealKGID), [4]int32{p.pid(), p.parent()}, name, args))
	for _, t := range p.threads {
		b = p.appendThread(b, t)
	}
	var auxv []uint64
	for _, entry := range m.Auxv() {
		auxv = append(auxv, entry.Key, uint64(entry.Value))
	}
	b = appendNote(b, "CORE", noteAuxv, pack(append(auxv, 0, 0)))
	files, names := []uint64{0, hostarch.PageSize}, []byte(nil)
	for _, m := range mappings {
		if m.inode != 0 && strings.HasPrefix(m.path, "/") {
			files[0]++
			files = append(files, uint64(m.Start), uint64(m.End), m.offset/hostarch.PageSize)
			names = append(append(names, m.path[:min(len(m.path), maxPath)]...), 0)
		}
	}
	return appendNote(b, "CORE", noteFile, pack(files, names))
}

func (p *process) appendThread(b []byte, t *kernel.Task) []byte {
	registers := func(set uintptr) []byte {
		var out bytes.Buffer
		_, _ = t.Arch().PtraceGetRegSet(set, &out, maxRegisterSet, t.Kernel().FeatureSet()) // none, if the architecture lacks it
		return out.Bytes()
	}
	// struct elf_prstatus: the signal, those pending and held, the ids, four times, the registers and a flag.
	b = appendNote(b, "CORE", uint32(elf.NT_PRSTATUS), pack([16]byte{}, uint64(t.PendingSignals()), uint64(t.SignalMask()),
		[4]int32{int32(p.ids.IDOfTask(t)), p.parent()}, [8]uint64{}, registers(uintptr(elf.NT_PRSTATUS)), uint64(0)))
	if set := registers(uintptr(elf.NT_FPREGSET)); len(set) > 0 {
		b = appendNote(b, "CORE", uint32(elf.NT_FPREGSET), set)
	}
	if set := registers(noteXState); len(set) > 0 {
		b = appendNote(b, "LINUX", noteXState, set)
	}
	return b
}
