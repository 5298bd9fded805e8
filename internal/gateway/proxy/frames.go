package proxy

import "io"

const (
	fullRecord = 16 << 10
	// fullFrame is the HTTP/2 payload that, with its header, just fills a TLS record.
	fullFrame = fullRecord - 9
)

// framer cuts a download into frames that each fill one TLS record. Passed on as it comes,
// each of the server's records would become a full one and another of nine bytes, and the
// client would pay for both. Only the tail of a full record waits, and only for the next.
type framer struct {
	next io.Writer
	rest []byte
}

func (f *framer) Write(p []byte) (int, error) {
	f.rest = append(f.rest, p...)
	sent := 0
	for len(f.rest)-sent >= fullFrame {
		if _, err := f.next.Write(f.rest[sent : sent+fullFrame]); err != nil {
			return 0, err
		}
		sent += fullFrame
	}
	if f.rest = f.rest[:copy(f.rest, f.rest[sent:])]; len(p) < fullRecord {
		return len(p), f.flush()
	}
	return len(p), nil
}

func (f *framer) flush() (err error) {
	if len(f.rest) > 0 {
		_, err = f.next.Write(f.rest)
		f.rest = f.rest[:0]
	}
	return err
}
