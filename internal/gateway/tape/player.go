package tape

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

const (
	// maxComparing is how many long request bodies are in memory at once.
	maxComparing = 2
	// streamPatience is how long a gRPC client may pause before its request has ended.
	streamPatience = 10 * time.Second
)

// Player answers from a tape. It holds an index, and reads each answer from the file.
type Player struct {
	name       string
	options    Options
	src        io.ReaderAt
	entries    []*entry
	index      map[address][]*entry
	standIns   map[string]string
	unfinished int // the line of a last exchange that has no end, or 0
	spooled    atomic.Int64
	comparing  chan struct{}

	mu sync.Mutex // guards served in each entry
}

// Open reads and checks the tape at path. An error names the line at fault.
func Open(path string, options Options) (*Player, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0) // a FIFO must not hold us up
	if err != nil {
		return nil, fmt.Errorf("reading the recording: %w", err)
	}
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil, errors.Join(fmt.Errorf("the recording %s is not a regular file", path), err, file.Close())
	}
	p, err := newPlayer(path, file, options)
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return p, nil
}

func newPlayer(name string, src io.ReaderAt, options Options) (*Player, error) {
	p := &Player{
		name: name, options: options, src: src, index: make(map[address][]*entry),
		standIns: make(map[string]string), comparing: make(chan struct{}, maxComparing),
	}
	return p, p.load()
}

// Warning says what of the file is not used, or returns "".
func (p *Player) Warning() string {
	if p == nil || p.unfinished == 0 {
		return ""
	}
	return fmt.Sprintf(`%s:%d: the last exchange lacks its {"end":{}} and is left out`, p.name, p.unfinished)
}

// Close releases the file.
func (p *Player) Close() error {
	if p != nil {
		if file, ok := p.src.(io.Closer); ok {
			return file.Close()
		}
	}
	return nil
}

// Answer reads the body of r and returns the recorded response, each Read of whose
// body gives at most one recorded chunk. The error of a miss is fit to show as a reason.
func (p *Player) Answer(r *http.Request, origin string) (*http.Response, error) {
	placeholders := maps.Clone(p.standIns)
	maps.Copy(placeholders, p.options.placeholders())
	n := newNames(placeholders)
	q := describe(r, origin, n)
	if r.Method == http.MethodConnect || strings.Contains(strings.ToLower(r.Header.Get("Upgrade")), "websocket") {
		return nil, fmt.Errorf("%s cannot be replayed: a recording holds no WebSockets or other tunnels", q)
	}
	at, err := q.address()
	var body digest
	if err == nil {
		body, err = p.readBody(r, q, n)
	}
	if err != nil {
		return nil, fmt.Errorf("%s cannot be replayed: %w", q, err)
	}
	e := p.choose(at, body, q)
	if e == nil {
		return nil, p.miss(q, at, body)
	}
	return p.respond(r, e, placeholders)
}

func (p *Player) readBody(r *http.Request, q *request, n *names) (digest, error) {
	if r.Body == nil || r.ContentLength == 0 {
		return q.bodyDigest(), nil
	}
	body := &spool{dir: p.options.TempDir, total: &p.spooled}
	defer body.release()
	var src io.Reader = r.Body
	if r.ProtoMajor == 2 && strings.HasPrefix(r.Header.Get("Content-Type"), "application/grpc") {
		src = impatient{r.Body}
	}
	if _, err := io.Copy(body, src); err != nil {
		return digest{}, fmt.Errorf("reading its body: %w", err)
	}
	select {
	case p.comparing <- struct{}{}:
		defer func() { <-p.comparing }()
	case <-r.Context().Done():
		return digest{}, r.Context().Err()
	}
	err := q.setBody(body, r.Header.Get("Content-Encoding"), n)
	sum := q.bodyDigest()
	q.Text, q.Base64 = "", nil
	return sum, err
}

// impatient gives up on a client that waits for an answer before it ends its request.
type impatient struct{ body io.ReadCloser }

func (i impatient) Read(p []byte) (int, error) {
	timer := time.AfterFunc(streamPatience, func() { _ = i.body.Close() }) // which ends the Read
	n, err := i.body.Read(p)
	if !timer.Stop() {
		err = errors.New("the client waits for an answer first, and a two-way stream cannot be replayed")
	}
	return n, err
}

// choose returns the first fitting exchange that has not been served, or else the last.
// Those with the same body, and then those with the same headers, shut out the others.
func (p *Player) choose(at address, body digest, q *request) (chosen *entry) {
	variant, conditional, best := q.variant(), q.isConditional(), 0
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, e := range p.index[at] {
		if !e.anyBody && e.body != body || e.status == http.StatusNotModified && !conditional {
			continue
		}
		if fit := 2*count(!e.anyBody) + count(e.variant == variant); chosen == nil || fit > best || fit == best && chosen.served {
			chosen, best = e, fit
		}
	}
	if chosen != nil {
		chosen.served = true
	}
	return chosen
}

// miss names the request, and the recorded one that is most like it.
func (p *Player) miss(q *request, at address, body digest) error {
	var nearest *entry
	best := -1
	p.mu.Lock()
	for _, e := range p.entries {
		shared := 0
		for shared < min(len(e.path), len(at.path), 255) && e.path[shared] == at.path[shared] {
			shared++
		}
		score := count(e.origin == at.origin)<<14 | count(e.path == at.path)<<13 | shared<<4 |
			count(e.method == at.method)<<3 | count(e.query == at.query)<<2 | count(e.body == body)<<1 | count(!e.served)
		if score > best {
			nearest, best = e, score
		}
	}
	p.mu.Unlock()
	if nearest == nil {
		return fmt.Errorf("%s is not in the recording, which has no exchanges", q)
	}
	var differences []string
	note := func(differs bool, what string) {
		if differs {
			differences = append(differences, what)
		}
	}
	note(nearest.method != at.method, "method")
	note(nearest.origin != at.origin, "origin")
	note(nearest.path != at.path, "path")
	note(nearest.query != at.query, "query")
	note(nearest.byteRange != at.byteRange, "Range")
	note(nearest.body != body && !nearest.anyBody, "body")
	why := "differs in its " + strings.Join(differences, " and ")
	if len(differences) == 0 {
		why = "was answered with 304, since the client had a copy then"
	}
	return fmt.Errorf("%s is not in the recording; the nearest, %s %s on line %d, %s",
		q, nearest.method, shorten(nearest.origin+nearest.path), nearest.line, why)
}

var errChanged = errors.New("the recording has changed since the run began")

func (p *Player) respond(r *http.Request, e *entry, placeholders map[string]string) (*http.Response, error) {
	lines := &scanner{r: bufio.NewReader(io.NewSectionReader(p.src, e.offset, MaxTape))}
	l, err := lines.next()
	if err != nil || l.Response == nil {
		return nil, errChanged
	}
	resp := &http.Response{
		StatusCode: l.Response.Status, Status: fmt.Sprintf("%d %s", l.Response.Status, http.StatusText(l.Response.Status)),
		Proto: r.Proto, ProtoMajor: r.ProtoMajor, ProtoMinor: r.ProtoMinor, Request: r,
		Header: make(http.Header), Trailer: make(http.Header), ContentLength: -1,
	}
	body := &responseBody{lines: lines, placeholders: placeholders, trailer: resp.Trailer}
	body.revealInto(resp.Header, l.Response.Header)
	for _, name := range slices.Concat(announced(resp.Header), e.trailers) {
		resp.Trailer[name] = nil
	}
	resp.Header.Del("Trailer")
	resp.Body = body
	// The length is counted, since the body may have been edited.
	switch hasLength := resp.Header.Get("Content-Length") != ""; {
	case r.Method == http.MethodHead || resp.StatusCode == http.StatusNoContent || resp.StatusCode == http.StatusNotModified:
		resp.ContentLength, resp.Body = 0, http.NoBody
	case e.marked || e.broken:
		resp.Header.Del("Content-Length")
	case hasLength:
		resp.ContentLength = e.size
		resp.Header.Set("Content-Length", strconv.FormatInt(e.size, 10))
	case e.size == 0: // such as a gRPC error, whose header must end the stream
		resp.ContentLength = 0
	}
	return resp, nil
}

// responseBody reads the chunks of one exchange, and fills in the trailers at their end.
type responseBody struct {
	lines        *scanner
	placeholders map[string]string
	trailer      http.Header
	chunk        []byte
	err          error
}

func (b *responseBody) revealInto(dst, src http.Header) {
	for name, values := range src {
		for _, value := range values {
			dst.Add(name, string(reveal([]byte(value), b.placeholders)))
		}
	}
}

func (b *responseBody) Read(p []byte) (int, error) {
	for len(b.chunk) == 0 {
		if b.err != nil {
			return 0, b.err
		}
		switch l, err := b.lines.next(); {
		case err == nil && (l.Text != nil || l.Base64 != nil):
			b.chunk = reveal(l.chunk(), b.placeholders)
		case err != nil || l.End == nil:
			b.err = errChanged
		case l.End.Broken:
			b.err = fmt.Errorf("the recorded response broke off here: %w", io.ErrUnexpectedEOF)
		default:
			b.revealInto(b.trailer, l.End.Trailer)
			b.err = io.EOF
		}
	}
	n := copy(p, b.chunk)
	b.chunk = b.chunk[n:]
	return n, nil
}

func (*responseBody) Close() error { return nil }
