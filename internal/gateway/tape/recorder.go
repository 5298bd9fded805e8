package tape

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/zariba-sandbox/zariba/internal/ownfile"
)

// ownAnswer is the header that marks an answer made by the gateway.
const ownAnswer = "Zariba-Rule"

// errUnanswered is reported, but does not spoil a tape: there was nothing to save.
var errUnanswered = errors.New("it got no answer from the server")

// errTunnel does not spoil a tape either, as no tape holds tunnels.
var errTunnel = errors.New("WebSockets and other tunnels cannot be recorded")

// Recorder writes a tape. An exchange goes into it as a whole, when it ends.
type Recorder struct {
	options Options
	spooled atomic.Int64

	mu        sync.Mutex
	file      *ownfile.File // nil once closed
	out       *bufio.Writer
	size      int64 // up to the end of the last whole exchange
	saved     int
	lost      int
	firstLoss string
	tunnels   int
	previous  *os.File // the file that was replaced, if any
}

// Create starts a tape at path, replacing any file there.
func Create(path string, options Options) (*Recorder, error) {
	file, err := ownfile.Create(path)
	if err != nil {
		return nil, err
	}
	previous, _ := os.OpenFile(path, os.O_RDONLY|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0) // there may be none
	size, err := file.Write(line{Version: new(version)}.encode())
	if err == nil {
		err = file.Publish()
	}
	if err != nil {
		_ = previous.Close() // it was only read
		return nil, errors.Join(err, file.Close())
	}
	return &Recorder{options: options, file: file, previous: previous, out: bufio.NewWriterSize(nil, 64<<10), size: int64(size)}, nil
}

// Wrap returns the writer and the request to use in place of w and r, before anything
// has changed r. Call done once the response, with its trailers, has been written or
// has failed. origin is "https://host:port". The nil Recorder records nothing.
func (t *Recorder) Wrap(w http.ResponseWriter, r *http.Request, origin string) (_ http.ResponseWriter, _ *http.Request, done func(complete bool)) {
	if t == nil {
		return w, r, func(bool) {}
	}
	x := &exchange{
		ResponseWriter: w,
		request:        describe(r, origin, newNames(t.options.placeholders())),
		coding:         r.Header.Get("Content-Encoding"),
		received:       spool{dir: t.options.TempDir, total: &t.spooled},
		sent:           requestBody{ReadCloser: r.Body, left: r.ContentLength, copy: spool{dir: t.options.TempDir, total: &t.spooled}},
	}
	if r.ContentLength != 0 {
		r = r.WithContext(r.Context())
		r.Body = &x.sent
	}
	var once sync.Once
	return x, r, func(complete bool) { once.Do(func() { t.finish(x, complete) }) }
}

// requestBody copies what is read of a request, which may go on after the response has ended.
type requestBody struct {
	io.ReadCloser

	mu      sync.Mutex
	left    int64 // 0 at the end; negative before it if the length is unknown
	stopped bool
	copy    spool
}

func (b *requestBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.stopped {
		_, _ = b.copy.Write(p[:n]) // it keeps its error
		if b.left -= int64(n); errors.Is(err, io.EOF) {
			b.left = 0
		}
	}
	return n, err
}

// stop ends the copying, and reports whether the copy is whole.
func (b *requestBody) stop() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.stopped = true
	return b.left == 0
}

// exchange copies a response as it is written.
type exchange struct {
	http.ResponseWriter
	request *request
	coding  string // of the request's body
	sent    requestBody

	status   int
	header   http.Header
	received spool
	cuts     []uint32 // where each write ended, if the length was not announced
}

// Unwrap lets an http.ResponseController flush and hijack.
func (x *exchange) Unwrap() http.ResponseWriter { return x.ResponseWriter }

func (x *exchange) WriteHeader(status int) {
	if status >= http.StatusOK || status == http.StatusSwitchingProtocols {
		x.begin(status)
	}
	x.ResponseWriter.WriteHeader(status)
}

func (x *exchange) begin(status int) {
	if x.status == 0 {
		if x.status, x.header = status, x.Header().Clone(); x.isTunnel() {
			x.sent.stop()
		}
	}
}

func (x *exchange) Write(p []byte) (int, error) {
	x.begin(http.StatusOK)
	if x.isTunnel() {
		return x.ResponseWriter.Write(p)
	}
	_, _ = x.received.Write(p) // it keeps its error
	if len(x.header["Content-Length"]) == 0 && len(x.cuts) < maxBoundaries {
		x.cuts = append(x.cuts, uint32(x.received.size))
	}
	return x.ResponseWriter.Write(p)
}

// trailer collects the trailers, which a handler can set in two ways.
func (x *exchange) trailer() http.Header {
	trailer := make(http.Header)
	for name, values := range x.Header() {
		if name, ok := strings.CutPrefix(name, http.TrailerPrefix); ok {
			trailer[http.CanonicalHeaderKey(name)] = values
		}
	}
	for _, name := range announced(x.header) {
		if trailer[name] == nil {
			trailer[name] = x.Header()[name]
		}
	}
	return trailer
}

// announced lists the names in the Trailer header.
func announced(header http.Header) (names []string) {
	for name := range strings.FieldsFuncSeq(strings.Join(header["Trailer"], ","), func(r rune) bool { return r == ',' || r == ' ' }) {
		names = append(names, http.CanonicalHeaderKey(name))
	}
	return names
}

func (x *exchange) isTunnel() bool {
	return x.status == http.StatusSwitchingProtocols || x.request.Method == http.MethodConnect && x.status/100 == 2
}

// unfit says why an exchange cannot be saved, if it cannot.
func (x *exchange) unfit(complete bool) error {
	switch {
	case x.isTunnel():
		return errTunnel
	case x.status < http.StatusOK || x.header.Get(ownAnswer) != "" && !complete:
		return errUnanswered
	}
	_, err := x.request.address()
	return cmp.Or(err, x.sent.copy.err, x.received.err)
}

func (t *Recorder) finish(x *exchange, complete bool) {
	x.request.AnyBody = !x.sent.stop() // the server answered without it
	defer x.sent.copy.release()
	defer x.received.release()
	err := x.unfit(complete)

	t.mu.Lock()
	if err == nil {
		err = t.save(x, complete)
	}
	var reason string
	if err != nil {
		reason = fmt.Sprintf("%s was not recorded: %v", x.request, err)
		if errors.Is(err, errTunnel) {
			t.tunnels++
		} else if !errors.Is(err, errUnanswered) {
			t.lost, t.firstLoss = t.lost+1, cmp.Or(t.firstLoss, reason)
		}
	}
	t.mu.Unlock()
	if err != nil && t.options.OnLoss != nil {
		t.options.OnLoss(reason)
	}
}

// save appends an exchange, or leaves the file as it was.
func (t *Recorder) save(x *exchange, complete bool) error {
	if t.file == nil {
		return errors.New("the recording has ended")
	}
	if t.saved == MaxExchanges {
		return fmt.Errorf("a recording holds at most %d exchanges", MaxExchanges)
	}
	size := t.size
	t.out.Reset(io.NewOffsetWriter(t.file, size))
	err := x.lines(newNames(t.options.placeholders()), complete, func(l line) error {
		text := l.encode()
		if size += int64(len(text)); size > MaxTape {
			return fmt.Errorf("a recording holds at most %d GiB", MaxTape>>30)
		}
		_, err := t.out.Write(text)
		return err
	})
	if err == nil {
		err = t.out.Flush()
	}
	if err != nil {
		return errors.Join(err, t.file.Truncate(t.size))
	}
	t.size, t.saved = size, t.saved+1
	return nil
}

func (x *exchange) lines(n *names, complete bool, put func(line) error) error {
	if !x.request.AnyBody {
		if err := x.request.setBody(&x.sent.copy, x.coding, n); err != nil {
			return err
		}
	}
	if err := put(line{Request: x.request}); err != nil {
		return err
	}
	if err := put(line{Response: &response{Status: x.status, Header: n.header(x.header)}}); err != nil {
		return err
	}
	if err := n.chunks(x.received.reader(), x.cuts, func(chunk []byte) error { return put(chunkLine(chunk)) }); err != nil {
		return err
	}
	// A client that has all it was promised may hang up before the handler is done.
	complete = complete || x.header.Get("Content-Length") == strconv.FormatInt(x.received.size, 10)
	return put(line{End: &end{Trailer: n.header(x.trailer()), Broken: !complete}})
}

// Warning says what the tape leaves out by design, or is empty.
func (t *Recorder) Warning() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.tunnels == 0 {
		return ""
	}
	return fmt.Sprintf("%v; the recording leaves out %d", errTunnel, t.tunnels)
}

// Restore puts back what Create replaced, unless an exchange has been saved. Only Close may follow.
func (t *Recorder) Restore() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.file == nil || t.previous == nil || t.saved > 0 {
		return nil
	}
	size, err := io.Copy(io.NewOffsetWriter(t.file, 0), t.previous)
	return errors.Join(err, t.file.Truncate(size))
}

// Close ends the tape. Its error says how many answers are missing from it.
func (t *Recorder) Close() error {
	if t == nil {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.file == nil {
		return nil
	}
	_ = t.previous.Close() // it was only read, and may be nil
	name, err := t.file.Name(), t.file.Close()
	if t.file = nil; t.lost > 0 {
		err = errors.Join(err, fmt.Errorf("%s lacks %d of %d exchanges, such as this: %s", name, t.lost, t.lost+t.saved, t.firstLoss))
	}
	return err
}
