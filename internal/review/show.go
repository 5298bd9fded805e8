package review

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/rogpeppe/go-internal/diff"
	"golang.org/x/sys/unix"

	"github.com/zariba-sandbox/zariba/internal/plain"
)

// maxText is the size of the largest file whose lines are compared.
const maxText = 4 << 20

// Line describes a change in one line of inert text.
func (c *Change) Line() string {
	line := fmt.Sprintf("%-8s %s", c.Op(), plain.Word(c.Name()))
	from, to := c.from, c.to
	if to.Mode = to.kind() | to.perm(); from.isDir() {
		from.Mode = from.kind() | from.perm() // a folder keeps its setgid
	}
	switch {
	case !to.exists():
	case from.exists() && from.Mode != to.Mode:
		line += fmt.Sprintf(" (%s to %s)", from.describe(), to.describe())
	case !from.exists() && (to.perm()&0o002 != 0 || !to.isDir() && to.perm()&0o111 != 0):
		line += fmt.Sprintf(" (%s)", to.describe())
	}
	if c.Conflict {
		line += " CONFLICT: changed on the host meanwhile"
	}
	return line
}

func (s stamp) describe() string {
	switch s.kind() {
	case unix.S_IFLNK:
		return "link"
	case unix.S_IFDIR:
		return fmt.Sprintf("folder %o", s.Mode&0o7777)
	case unix.S_IFREG:
		return fmt.Sprintf("file %o", s.Mode&0o7777)
	}
	return "special file"
}

// Diff returns the lines of a change as a unified diff, with all that a terminal would act on escaped.
func (r *Review) Diff(c *Change) (string, error) {
	from, err := r.host.text(c.Path, c.from)
	if err != nil {
		return "", err
	}
	to, err := r.changes.text(c.Path, c.to)
	if err != nil {
		return "", err
	}
	name := plain.Text(c.Path)
	var shown strings.Builder
	_, hunks, _ := strings.Cut(string(diff.Diff("a/"+name, from, "b/"+name, to)), "\n")
	for line := range strings.Lines(hunks) {
		cells := strings.Split(strings.TrimSuffix(line, "\n"), "\t")
		for i := range cells {
			cells[i] = plain.Text(cells[i])
		}
		shown.WriteString(strings.Join(cells, "\t") + "\n")
	}
	return shown.String(), nil
}

func (r root) text(p string, s stamp) ([]byte, error) {
	switch s.kind() {
	case unix.S_IFLNK:
		target, err := r.readLink(p)
		return []byte("(a link to " + target + ")\n"), err
	case unix.S_IFREG:
		if s.Size > maxText {
			return fmt.Appendf(nil, "(too large to show: %d bytes, written %s)\n", s.Size, time.Unix(0, s.Modified).Format(time.RFC3339Nano)), nil
		}
		file, err := r.read(p)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		data, err := io.ReadAll(io.LimitReader(file, maxText))
		return summarised(data), err
	}
	return nil, nil
}

// summarised stands a line in for binary data. A stray NUL, which a shell skips, must not keep a script from being shown.
func summarised(data []byte) []byte {
	odd := len(data) - len(bytes.ToValidUTF8(data, nil)) + bytes.Count(data, []byte{0})
	if odd*4 <= len(data) {
		return data
	}
	return fmt.Appendf(nil, "(binary data, not shown: %d bytes, sha256 %x)\n", len(data), sha256.Sum256(data))
}
