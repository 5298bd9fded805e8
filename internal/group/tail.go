package group

import "bytes"

// Tail keeps the last MaxOutput bytes of what is written to it.
type Tail []byte

// Write implements io.Writer.
func (t *Tail) Write(p []byte) (int, error) {
	if *t = append(*t, p...); len(*t) > MaxOutput {
		*t = bytes.Clone((*t)[len(*t)-MaxOutput:])
	}
	return len(p), nil
}

func (t *Tail) String() string { return string(*t) }
