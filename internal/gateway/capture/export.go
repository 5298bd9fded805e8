package capture

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// Filter chooses flows. A flow must match one element of each list that is not empty.
type Filter struct {
	Hosts     []string // normalised names or addresses, or "*.name"
	Ports     []uint16 // at either end
	Protocols []string // tcp, udp or icmp
	Processes []string // a name, a path or a pid
	Conns     []uint64
	// Since leaves out the flows that were over by then. The others keep their earlier
	// packets, which decryption needs. Until leaves out every later packet.
	Since, Until time.Time
	// RealPorts changes no port, not even where Wireshark would misread the flow.
	RealPorts bool
}

func anyOf[T any](list []T, match func(T) bool) bool {
	return len(list) == 0 || slices.ContainsFunc(list, match)
}

func (q *Filter) matches(f *storedFlow) bool {
	return anyOf(q.Hosts, func(h string) bool { return policy.MatchHost(h, f.Host) || h == f.Addr }) &&
		anyOf(q.Ports, func(p uint16) bool { return p == f.Port || p == f.GuestPort }) &&
		anyOf(q.Protocols, func(p string) bool { return p == f.Protocol }) &&
		anyOf(q.Conns, func(c uint64) bool { return c == f.Conn }) &&
		anyOf(q.Processes, func(p string) bool {
			return f.Exe != "" && (p == f.Name || p == f.Exe || p == path.Base(f.Exe) || p == strconv.Itoa(int(f.PID)))
		}) &&
		!time.Unix(0, f.last).Before(q.Since)
}

// comment is one line of inert text, whatever the sandbox called its programs.
func (l *label) comment() string {
	text := "process=unknown"
	if l.Exe != "" {
		text = fmt.Sprintf("process=%s pid=%d id=%d exe=%s", plain.Word(cmp.Or(l.Name, path.Base(l.Exe))), l.PID, l.Process, plain.Word(l.Exe))
	}
	if l.Conn != 0 {
		text += fmt.Sprintf(" conn=%d", l.Conn)
	}
	remote := cmp.Or(l.Host, l.Addr)
	if l.Port != 0 {
		remote = net.JoinHostPort(remote, strconv.Itoa(int(l.Port)))
	}
	return text + " remote=" + plain.Word(remote)
}

// Report says what an export holds.
type Report struct {
	Packets, Flows int
	Decryptable    int      // flows that come with TLS keys
	Moved          int      // flows that are shown on another port
	Stored         int      // flows before filtering
	Closed         bool     // false while the sandbox runs, and if its warden died
	Notices        []string // what the capture lacks
}

// Export writes as pcapng the chosen flows of the capture in dir, with their keys and
// no others. The error is fs.ErrNotExist if nothing is stored there.
func Export(w io.Writer, dir string, filter Filter) (Report, error) {
	file, err := os.Open(filepath.Join(dir, fileName))
	if err != nil {
		return Report{}, err
	}
	return exportFile(w, file, filter)
}

// ErrNotKept means that a ring capture has no packets from around a finding.
var ErrNotKept = errors.New("no packets were kept around the finding")

// ExportFinding is Export for the packets around the finding that has this Seq and time.
func ExportFinding(w io.Writer, dir string, finding uint64, at time.Time, filter Filter) (Report, error) {
	file, err := openKept(dir, finding)
	if errors.Is(err, fs.ErrNotExist) {
		file, err = openFull(dir)
		if filter.Since.IsZero() {
			filter.Since = at.Add(-before)
		}
		if filter.Until.IsZero() {
			filter.Until = at.Add(After)
		}
	}
	if err != nil {
		return Report{}, err
	}
	return exportFile(w, file, filter)
}

func openKept(dir string, finding uint64) (file *os.File, err error) {
	// A file gets a new name when a finding joins it, which may happen between the two looks.
	for range 3 {
		var entries []os.DirEntry
		if entries, err = os.ReadDir(filepath.Join(dir, keptFolder)); err != nil {
			return nil, err
		}
		i := slices.IndexFunc(entries, func(e os.DirEntry) bool { return covers(e.Name(), finding) })
		if i < 0 {
			return nil, fs.ErrNotExist
		}
		if file, err = os.Open(filepath.Join(dir, keptFolder, entries[i].Name())); !errors.Is(err, fs.ErrNotExist) {
			break
		}
	}
	return file, err
}

func openFull(dir string) (*os.File, error) {
	file, err := os.Open(filepath.Join(dir, fileName))
	if err != nil {
		return nil, err
	}
	start := make([]byte, len(magic)+2)
	if _, err := file.ReadAt(start, 0); err == nil && start[len(magic)+1] == modeRing {
		return nil, errors.Join(ErrNotKept, file.Close())
	}
	return file, nil
}

func exportFile(w io.Writer, file *os.File, filter Filter) (Report, error) {
	defer file.Close()
	report, err := export(w, file, filter)
	if err != nil {
		err = fmt.Errorf("exporting %s: %w", file.Name(), err)
	}
	return report, err
}

func export(w io.Writer, src io.ReaderAt, filter Filter) (Report, error) {
	s, err := index(src)
	if err != nil {
		return Report{}, err
	}
	report := Report{Stored: len(s.flows), Closed: s.closed}
	for _, notice := range s.notices {
		report.Notices = append(report.Notices, plain.Text(notice))
	}
	buffered := bufio.NewWriterSize(w, 64<<10)
	out := &pcapng{w: buffered}
	if err := out.start(report.Notices); err != nil {
		return report, err
	}
	type choice struct {
		comment string // empty for a flow that is left out
		port    uint16 // to show, or 0
	}
	choices := make(map[uint32]choice)
	var moved []byte
	err = s.packets(func(h head, data []byte) error {
		f := s.flows[h.flow]
		if f == nil || !filter.Until.IsZero() && time.Unix(0, h.time).After(filter.Until) {
			return nil
		}
		c, met := choices[h.flow]
		if !met && filter.matches(f) {
			c.comment = f.comment()
			if port := f.shownPort(); port != 0 && !filter.RealPorts {
				c = choice{fmt.Sprintf("%s shown_as_port=%d", c.comment, port), port}
				report.Moved++
			}
			if report.Flows++; len(f.keys) > 0 {
				report.Decryptable++
				if err := out.secrets(f.keys); err != nil {
					return err
				}
			}
		}
		if choices[h.flow] = c; c.comment == "" {
			return nil
		}
		report.Packets++
		if c.port != 0 {
			moved = withRemotePort(moved[:0], data, h.fromGuest, c.port)
			data = moved
		}
		return out.packet(h, data, c.comment)
	})
	if err != nil {
		return report, err
	}
	return report, buffered.Flush()
}
