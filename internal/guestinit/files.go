package guestinit

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// The arguments with which pid 1's program acts on one file. Each is followed by PATH, FLAG, MODE and a number.
// The exit status of an act that fails is FileFailed plus the errno, if there is one.
const (
	// ReadArg prints up to MODE bytes from the offset that the number gives.
	ReadArg = "read"
	// WriteArg stores stdin, or with FLAG adds it to the end. Missing parents are made.
	WriteArg = "write"
	// ListArg prints a record for each of the first MODE entries of a folder, or with FLAG for the path itself.
	ListArg = "list"
	// RemoveArg removes a file or an empty folder, or with FLAG all below it too.
	RemoveArg = "remove"

	FileFailed = 64
	maxErrno   = 59 // higher statuses mean other things
)

// IdleArg has pid 1's program wait for a signal, as the first command of a sandbox that is there for further ones.
// NothingArg has it end at once.
const (
	IdleArg    = "idle"
	NothingArg = "nothing"
)

// StatusOf returns the exit status for an error of Main's.
func StatusOf(err error) int {
	if errno := syscall.Errno(0); errors.As(err, new(fileError)) && errors.As(err, &errno) && errno <= maxErrno {
		return FileFailed + int(errno)
	}
	return 1
}

type fileError struct{ error }

func (e fileError) Unwrap() error { return e.error }

func actOnFile(act, name string, flag bool, mode, offset int64) error {
	switch act {
	case ReadArg:
		return readFile(name, offset, mode)
	case WriteArg:
		return writeFile(name, flag, fs.FileMode(mode)&fs.ModePerm)
	case ListArg:
		return listFiles(name, flag, int(mode))
	case RemoveArg:
		if _, err := os.Lstat(name); err != nil {
			return err
		} else if flag {
			return os.RemoveAll(name)
		}
		return os.Remove(name)
	}
	return errors.New("there is no such act")
}

// openRegular does not wait for the other end of a pipe.
func openRegular(name string, flags int) (*os.File, error) {
	f, err := os.OpenFile(name, flags|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0o666)
	if err != nil {
		return nil, err
	}
	info, err := f.Stat()
	if err == nil && info.IsDir() {
		err = &fs.PathError{Op: "open", Path: name, Err: syscall.EISDIR}
	} else if err == nil && !info.Mode().IsRegular() {
		err = fmt.Errorf("%s is not a regular file: %w", name, syscall.EINVAL)
	}
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

func readFile(name string, offset, limit int64) error {
	f, err := openRegular(name, os.O_RDONLY)
	if err != nil {
		return err
	}
	defer f.Close()
	_, err = io.CopyBuffer(struct{ io.Writer }{os.Stdout}, io.NewSectionReader(f, offset, limit), make([]byte, MaxData))
	return err
}

func writeFile(name string, add bool, mode fs.FileMode) error {
	flags := os.O_WRONLY | os.O_CREATE | os.O_TRUNC
	if add {
		flags ^= os.O_TRUNC | os.O_APPEND
	}
	f, err := openRegular(name, flags)
	if errors.Is(err, syscall.ENOENT) {
		if err = os.MkdirAll(path.Dir(name), 0o777); err == nil {
			f, err = openRegular(name, flags)
		}
	}
	if err != nil {
		return err
	}
	if mode != 0 {
		err = f.Chmod(mode)
	}
	if err == nil {
		_, err = io.CopyBuffer(struct{ io.Writer }{f}, struct{ io.Reader }{os.Stdin}, make([]byte, MaxData))
	}
	return errors.Join(err, f.Close())
}

func listFiles(name string, itself bool, limit int) error {
	dir, names := path.Dir(path.Clean(name)), []string{path.Base(name)}
	if !itself {
		folder, err := os.OpenFile(name, os.O_RDONLY|syscall.O_DIRECTORY, 0)
		if err != nil {
			return err
		}
		defer folder.Close()
		if names, err = folder.Readdirnames(-1); err != nil {
			return err
		}
		slices.Sort(names)
		dir, names = name, names[:min(len(names), limit)]
	}
	out := bufio.NewWriterSize(os.Stdout, MaxData)
	for _, entry := range names {
		p := dir + "/" + entry
		if itself {
			p = name
		}
		var st syscall.Stat_t
		if err := syscall.Lstat(p, &st); err != nil && itself {
			return &fs.PathError{Op: "stat", Path: p, Err: err}
		} else if errors.Is(err, syscall.ENOENT) {
			continue // it has just gone; after any other error, the name is all that is known
		}
		var target string
		if st.Mode&syscall.S_IFMT == syscall.S_IFLNK {
			target, _ = os.Readlink(p) // likewise
		}
		fmt.Fprintf(out, "%d %d %d %d %d\x00%s\x00%s\x00", st.Mode, st.Size, st.Mtim.Sec, st.Uid, st.Gid, entry, target)
	}
	return out.Flush()
}

// Entry is a record that ListArg prints.
type Entry struct {
	Name, Target   string
	Mode, UID, GID uint32
	Size, Modified int64 // bytes; seconds since 1970
}

// ParseEntries reads what ListArg has printed.
func ParseEntries(text string) (entries []Entry, _ error) {
	for text != "" {
		parts := strings.SplitN(text, "\x00", 4)
		if len(parts) < 4 {
			return nil, errors.New("the list of files is cut short")
		}
		e := Entry{Name: parts[1], Target: parts[2]}
		if _, err := fmt.Sscanf(parts[0], "%d %d %d %d %d", &e.Mode, &e.Size, &e.Modified, &e.UID, &e.GID); err != nil || e.Size < 0 || e.Name == "" {
			return nil, errors.New("the list of files is malformed")
		}
		entries, text = append(entries, e), parts[3]
	}
	return entries, nil
}

func fileAct(args []string) error {
	mode, err1 := strconv.ParseUint(args[3], 10, 63)
	offset, err2 := strconv.ParseUint(args[4], 10, 62)
	if err := cmp.Or(err1, err2); err != nil {
		return err
	}
	if err := actOnFile(args[0], args[1], args[2] == "true", int64(mode), int64(offset)); err != nil {
		return fileError{err}
	}
	return nil
}
