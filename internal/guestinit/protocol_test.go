package guestinit

import (
	"bytes"
	"io"
	"reflect"
	"testing"
)

func encode(t testing.TB, c *Command) []byte {
	var b bytes.Buffer
	if err := c.Write(&b); err != nil {
		t.Fatal(err)
	}
	return b.Bytes()
}

var sample = &Command{
	Argv: []string{"sh", "", "\xff"}, Env: []string{"A=b"}, Dir: "/work",
	Umask: 0o27, Stdio: [3]Stream{Null, Terminal, Pipe}, Ignored: 1 << 1,
}

func TestACommandArrivesWhole(t *testing.T) {
	order := encode(t, sample)
	if got, err := readCommand(bytes.NewReader(order)); err != nil || !reflect.DeepEqual(got, sample) {
		t.Fatalf("got %+v, %v", got, err)
	}
	for n := range order {
		if got, err := readCommand(bytes.NewReader(order[:n])); err == nil {
			t.Fatalf("the first %d bytes gave %+v", n, got)
		}
	}
	if (&Command{Argv: []string{"one\x00two"}}).Write(io.Discard) == nil {
		t.Fatal("an argument with a NUL would arrive as two")
	}
}

// Whatever decodes has a program to run, and encodes to the same bytes.
func FuzzDecodeCommand(f *testing.F) {
	const header = 8
	f.Add(encode(f, sample)[header:])
	f.Add([]byte("\x00\x00\x00\x00\x00\x00\xff\xff\xff\xff/\x00sh"))
	f.Fuzz(func(t *testing.T, b []byte) {
		c, err := decodeCommand(b)
		if err == nil && (len(c.Argv) == 0 || !bytes.Equal(encode(t, c)[header:], b)) {
			t.Fatalf("%q decodes to %+v", b, c)
		}
	})
}
