package guestinit

import (
	"bufio"
	"errors"
	"io"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
)

// How a workload asks for a child. The request is HTTP, written by hand here so that this program stays small.
const (
	RunArg = "run"

	ChildHost     = "198.18.0.1:7700"
	ChildPort     = 7700
	ChildPath     = "/v1/children"
	ChildProtocol = "zariba-child" // in Upgrade: Frames follow, both ways
	// MaxChildRequest bounds the encoded form.
	MaxChildRequest = 1 << 20
)

// ChildSignals are those that are carried to a child. SIGKILL is too, but no client can catch it.
var ChildSignals = []syscall.Signal{syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGALRM}

const runUsage = `Usage: /.zariba/init run [flags] -- COMMAND...

Run a command in a child sandbox, which has the workspace and what the flags ask for, and never more than this one.

      --allow HOST[:PORT]   allow HTTP and HTTPS to a host that this sandbox may reach
      --secret VAR@HOST     lend a secret of this sandbox for HOST, and allow HOST
      --inherit             give it all the hosts, secrets and shares of this sandbox
      --policy FILE         read what it may have, and what not, from FILE
      --env NAME=VALUE      set a variable
      --name NAME           call it PARENT/NAME
      --task ID             put this task on its events (default: that of this process)
      --timeout DURATION    end it after, say, 90s or 5m
  -n, --no-stdin            give it no input, and read none

The exit status is the command's own, 128+N for signal N, 123 when a detection ended it, 124 when time ran out,
125 when the child was refused or failed, 126 when the command is denied, and 127 when it is not found.
`

// childStatus is the exit status of a child, or of a refusal that has been printed.
type childStatus int

func (s childStatus) Error() string { return "exit status " + strconv.Itoa(int(s)) }

// RunChild is the command run. It returns the exit status.
func RunChild(args []string) int {
	if len(args) > 0 && (args[0] == "-h" || args[0] == "--help") {
		_, _ = os.Stdout.WriteString(runUsage) // there is nobody to tell
		return 0
	}
	form, input, err := childForm(args)
	if err == nil {
		err = askForChild(form, input)
	}
	if status, ok := errors.AsType[childStatus](err); ok {
		return int(status)
	}
	_, _ = os.Stderr.WriteString("zariba: " + err.Error() + "\n") // as above
	return statusFailed
}

func childForm(args []string) (form []byte, input io.Reader, _ error) {
	input = os.Stdin
	for len(args) > 0 && strings.HasPrefix(args[0], "-") {
		flag, value, given := strings.Cut(args[0], "=")
		if args = args[1:]; flag == "--" && !given {
			break
		}
		switch {
		case (flag == "-n" || flag == "--no-stdin") && !given:
			input = strings.NewReader("")
			continue
		case flag == "--inherit" && !given:
			value = "true"
		case !slices.Contains([]string{"--allow", "--secret", "--policy", "--env", "--name", "--task", "--timeout"}, flag):
			return nil, nil, errors.New("a child has no flag " + strconv.Quote(flag) + " of that form; see /.zariba/init run --help")
		case !given && len(args) == 0:
			return nil, nil, errors.New(flag + " needs a value")
		case !given:
			value, args = args[0], args[1:]
		}
		if flag == "--policy" {
			text, err := readBounded(value)
			if err != nil {
				return nil, nil, err
			}
			value = string(text)
		}
		form = appendField(form, flag[2:], value)
	}
	for _, arg := range args {
		form = appendField(form, "arg", arg)
	}
	if len(args) == 0 {
		return nil, nil, errors.New("there is no command; see /.zariba/init run --help")
	} else if len(form) > MaxChildRequest {
		return nil, nil, errors.New("the command and its policy have more than 1 MiB, once encoded")
	}
	return form, input, nil
}

func readBounded(name string) ([]byte, error) {
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, MaxChildRequest+1))
}

func appendField(form []byte, name, value string) []byte {
	const digits = "0123456789ABCDEF"
	form = append(form, name+"="...)
	for _, c := range []byte(value) {
		if c <= ' ' || c > '~' || strings.IndexByte("%&+;=", c) >= 0 {
			form = append(form, '%', digits[c>>4], digits[c&15])
		} else {
			form = append(form, c)
		}
	}
	return append(form, '&')
}

func dialWarden() (*os.File, error) {
	fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	_ = syscall.SetsockoptInt(fd, syscall.IPPROTO_TCP, syscall.TCP_NODELAY, 1) // it only saves time
	for err = syscall.EINTR; errors.Is(err, syscall.EINTR) || errors.Is(err, syscall.EALREADY); {
		err = syscall.Connect(fd, &syscall.SockaddrInet4{Port: ChildPort, Addr: [4]byte{198, 18, 0, 1}})
	}
	if err != nil && !errors.Is(err, syscall.EISCONN) {
		return nil, errors.New("cannot reach the warden: " + err.Error())
	}
	return os.NewFile(uintptr(fd), "the warden"), nil
}

// askForChild always returns an error, which is a childStatus if all has gone well.
func askForChild(form []byte, input io.Reader) error {
	if _, err := os.Stat("/.zariba/ca.pem"); err != nil { // elsewhere, that address is somebody else's
		return errors.New("this program runs only inside a sandbox")
	}
	conn, err := dialWarden()
	if err != nil {
		return err
	}
	head := "POST " + ChildPath + " HTTP/1.1\r\nHost: " + ChildHost + "\r\nConnection: Upgrade\r\nUpgrade: " + ChildProtocol +
		"\r\nContent-Type: application/x-www-form-urlencoded\r\nContent-Length: " + strconv.Itoa(len(form)) + "\r\n\r\n"
	if _, err := conn.Write(append([]byte(head), form...)); err != nil {
		return err
	}
	answer := bufio.NewReaderSize(conn, MaxFrame)
	first, err := answer.ReadString('\n')
	for line := first; err == nil && line != "\r\n"; {
		line, err = answer.ReadString('\n')
	}
	if err != nil {
		return errors.New("the warden has not answered: " + err.Error())
	}
	if !strings.HasPrefix(first, "HTTP/1.1 101 ") {
		reason, _ := io.ReadAll(io.LimitReader(answer, MaxData)) // what has come is all there is to say
		return errors.New("no child: " + strings.TrimSpace(string(reason)))
	}
	return (&childRelay{conn: conn, credit: Window}).carry(answer, input)
}

// childRelay carries the streams and the signals of one child.
type childRelay struct {
	writing sync.Mutex
	conn    *os.File

	mu     sync.Mutex
	credit int
	more   sync.Cond // credit has grown
}

func (r *childRelay) send(f Frame) {
	r.writing.Lock()
	defer r.writing.Unlock()
	_ = f.Write(r.conn) // the reader finds out
}

func (r *childRelay) carry(from io.Reader, input io.Reader) error {
	r.more.L = &r.mu
	signals := make(chan os.Signal, 16)
	for _, s := range ChildSignals {
		if !signal.Ignored(s) {
			signal.Notify(signals, s)
		}
	}
	signal.Ignore(syscall.SIGTTIN) // in the background, a terminal then has no input, and does not stop the job
	go func() {
		for s := range signals {
			r.send(Frame{Kind: SignalJob, Value: uint32(s.(syscall.Signal))})
		}
	}()
	go r.feed(input)
	for {
		f, err := ReadFrame(from, MaxData)
		if err != nil {
			return errors.New("the child's streams were cut: " + err.Error())
		}
		switch f.Kind {
		case Stdout:
			_, err = os.Stdout.Write(f.Data)
		case Stderr:
			_, err = os.Stderr.Write(f.Data)
		case Credit:
			r.mu.Lock()
			r.credit += int(f.Value)
			r.more.Signal()
			r.mu.Unlock()
		case Ended:
			return childStatus(f.Value)
		}
		if err != nil {
			return err
		}
	}
}

func (r *childRelay) feed(input io.Reader) {
	defer r.send(Frame{Kind: Input})
	for buffer := make([]byte, MaxData); ; {
		n, err := input.Read(buffer)
		r.mu.Lock()
		for r.credit < n {
			r.more.Wait()
		}
		r.credit -= n
		r.mu.Unlock()
		if n > 0 {
			r.send(Frame{Kind: Input, Data: buffer[:n]})
		}
		if err != nil {
			return
		}
	}
}
