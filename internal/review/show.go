package review

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"strings"

	"github.com/rogpeppe/go-internal/diff"
	"golang.org/x/sys/unix"

	"github.com/zariba-sandbox/zariba/internal/plain"
)

// maxText is the size of the largest file whose lines are compared.
const maxText = 4 << 20

// Line describes a change in one line of inert text.
func (c *Change) Line() string {
	line := fmt.Sprintf("%-8s %s", c.Op(), plain.Word(c.Name()))
	switch {
	case !c.to.exists():
	case c.from.exists() && c.from.Mode != c.to.Mode:
		line += fmt.Sprintf(" (%s to %s)", c.from.describe(), c.to.describe())
	case !c.from.exists() && !c.to.isDir() && c.to.perm()&0o111 != 0:
		line += fmt.Sprintf(" (%s)", c.to.describe())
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
		return fmt.Sprintf("folder %o", s.perm())
	case unix.S_IFREG:
		return fmt.Sprintf("file %o", s.perm())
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
	if max(len(from), len(to)) > maxText {
		return fmt.Sprintf("too large to show: %d to %d bytes\n", c.from.Size, c.to.Size), nil
	}
	from, to = summarised(from), summarised(to)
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

// text returns one byte more than maxText of a larger file.
func (r root) text(p string, s stamp) ([]byte, error) {
	switch s.kind() {
	case unix.S_IFLNK:
		target, err := r.readLink(p)
		return []byte("(a link to " + target + ")\n"), err
	case unix.S_IFREG:
		file, err := r.read(p)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		return io.ReadAll(io.LimitReader(file, maxText+1))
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
