package proxy

import (
	"bytes"
	"crypto/rand"
	"slices"
	"testing"
)

type pieces [][]byte

func (p *pieces) Write(b []byte) (int, error) {
	*p = append(*p, bytes.Clone(b))
	return len(b), nil
}

func TestFramerFillsRecordsAndHoldsNothingAfterAShortPiece(t *testing.T) {
	var got pieces
	var sent []byte
	f := &framer{next: &got}
	for _, size := range []int{fullRecord, 2 * fullRecord, 100} {
		piece := make([]byte, size)
		_, _ = rand.Read(piece)
		if n, err := f.Write(piece); n != size || err != nil {
			t.Fatal(n, err)
		}
		sent = append(sent, piece...)
	}
	if !bytes.Equal(slices.Concat(got...), sent) || len(got) != 4 || len(got[2]) != fullFrame {
		t.Fatalf("%d pieces hold %d of %d bytes", len(got), len(slices.Concat(got...)), len(sent))
	}
}
