package inspect

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"sort"
	"strings"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/hostarch"
	"gvisor.dev/gvisor/pkg/sentry/mm"
	"gvisor.dev/gvisor/pkg/sentry/pgalloc"
	"gvisor.dev/gvisor/pkg/usermem"
)

// maxNameless bounds what one core holds of programs that no file system has any more.
const maxNameless = 256 << 20

// maxVDSO bounds what a process may have put in the vDSO's place.
const maxVDSO = 64 << 10

// mapping is a line of /proc/PID/maps, and the parts of it that go into the core, in order.
type mapping struct {
	hostarch.AddrRange
	access hostarch.AccessType
	shared bool
	offset uint64
	inode  uint64
	path   string
	kept   []extent
}

// extent is read from a host descriptor or, if fd is negative, as the process would read it.
type extent struct {
	hostarch.AddrRange
	fd     int
	offset int64
}

// mappings keeps what Linux would: all that the process has written or shares in memory, the vDSO and the first
// page of each file. It adds the code of deleted programs. Nothing that was only reserved is touched.
func (p *process) mappings() (all []mapping, _ error) {
	runs := map[uint64]bool{}
	p.memory().ReadMapsDataInto(p.ctx, func(start, end hostarch.Addr, access hostarch.AccessType, private string, offset uint64, _, _ uint32, inode uint64, path string) {
		if path != "[vsyscall]" {
			all = append(all, mapping{hostarch.AddrRange{Start: start, End: end}, access, private == "s", offset, inode, path, nil})
			runs[inode] = runs[inode] || access.Execute
		}
	})
	present, err := p.present()
	if err != nil {
		return nil, err
	}
	var vdso hostarch.Addr // gVisor gives its mapping no name
	for _, entry := range p.memory().Auxv() {
		if entry.Key == linux.AT_SYSINFO_EHDR {
			vdso = entry.Value
		}
	}
	room := hostarch.Addr(maxNameless)
	for i := range all {
		m := &all[i]
		nameless := m.inode != 0 && runs[m.inode] && !m.shared && strings.HasSuffix(m.path, " (deleted)") && m.End-m.Start <= room
		if nameless {
			room -= m.End - m.Start
		}
		if nameless || m.Start == vdso && m.Length() <= maxVDSO {
			m.kept = []extent{{m.AddrRange, -1, 0}}
			continue
		}
		for _, r := range present[sort.Search(len(present), func(i int) bool { return present[i].End > m.Start }):] {
			if r.Start >= m.End {
				break
			}
			if r.private || m.shared {
				if m.kept, err = p.appendData(m.kept, r.Intersect(m.AddrRange)); err != nil {
					return nil, err
				}
			}
		}
		if m.inode != 0 && m.offset == 0 && !m.shared && (len(m.kept) == 0 || m.kept[0].Start != m.Start) {
			m.kept = slices.Insert(m.kept, 0, extent{hostarch.AddrRange{Start: m.Start, End: m.Start + hostarch.PageSize}, -1, 0})
		}
	}
	return all, nil
}

type presentRange struct {
	hostarch.AddrRange
	private bool // the process has a copy of its own
}

// present lists the addresses that have memory behind them. gVisor tells that in no other way.
func (p *process) present() (all []presentRange, _ error) {
	const heading = "PMAs:\n"
	text := p.memory().DebugString(p.ctx)
	at := strings.LastIndex(text, heading) // a file's name may hold it too
	if at < 0 {
		return nil, errors.New("gVisor does not list the pages of a process")
	}
	for line := range strings.Lines(text[at+len(heading):]) {
		var start, end uintptr
		var flags string
		if _, err := fmt.Sscanf(line, "%x-%x %s", &start, &end, &flags); err != nil {
			return nil, fmt.Errorf("gVisor's list of pages: %w", err)
		}
		all = append(all, presentRange{hostarch.AddrRange{Start: hostarch.Addr(start), End: hostarch.Addr(end)}, strings.HasSuffix(flags, "p")})
	}
	return all, nil
}

// appendData leaves out the holes in r. gVisor allocates 2 MiB around each fault, and reading
// those through a mapping would make the host back them all.
func (p *process) appendData(kept []extent, r hostarch.AddrRange) ([]extent, error) {
	pinned, _ := p.memory().Pin(p.ctx, r, hostarch.Read, true) // the rest, such as that past a file's end, holds nothing
	defer mm.Unpin(pinned)
	for _, part := range pinned {
		file, ok := part.File.(*pgalloc.MemoryFile)
		if !ok { // a file of the host's
			continue
		}
		fd, err := file.DataFD(part.FileRange())
		if err != nil {
			return nil, err
		}
		first, last := int64(part.Offset), int64(part.FileRange().End)
		for at := first; at < last; {
			data, err := unix.Seek(fd, at, unix.SEEK_DATA)
			if errors.Is(err, unix.ENXIO) || err == nil && data >= last {
				break
			}
			hole, holeErr := unix.Seek(fd, data, unix.SEEK_HOLE)
			if err := cmp.Or(err, holeErr); err != nil {
				return nil, err
			}
			const mask = hostarch.PageSize - 1
			data, at = data&^mask, min((max(hole, data+1)+mask)&^mask, last)
			start := part.Source.Start
			kept = append(kept, extent{hostarch.AddrRange{Start: start + hostarch.Addr(data-first), End: start + hostarch.Addr(at-first)}, fd, data})
		}
	}
	return kept, nil
}

func (p *process) writeExtent(w io.Writer, e extent, buffer []byte) error {
	for at := e.Start; at < e.End; {
		b := buffer[:min(int(e.End-at), len(buffer))]
		if clear(b); e.fd < 0 {
			_, _ = p.memory().CopyIn(p.ctx, at, b, usermem.IOOpts{IgnorePermissions: true}) // past a file's end, zeros stay
		} else if n, err := unix.Pread(e.fd, b, e.offset+int64(at-e.Start)); errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil {
			return err
		} else if n > 0 {
			b = b[:n]
		}
		if _, err := w.Write(b); err != nil {
			return err
		}
		at += hostarch.Addr(len(b))
	}
	return nil
}
