package guestinit

import (
	"bytes"
	"testing"
)

func FuzzFrames(f *testing.F) {
	begin, _ := (&Exec{Argv: []string{"sh", ""}, Env: []string{"A=b"}, Dir: "/", Size: 1, Own: true}).Encode()
	var seed bytes.Buffer
	_ = Frame{Kind: Begin, Exec: 7, Data: begin}.Write(&seed)
	f.Add(seed.Bytes())
	f.Fuzz(func(t *testing.T, data []byte) {
		frame, err := ReadFrame(bytes.NewReader(data), MaxData)
		if err != nil {
			return
		}
		var again bytes.Buffer
		if _ = frame.Write(&again); !bytes.HasPrefix(data, again.Bytes()) {
			t.Fatalf("%q became %q", data, again.Bytes())
		}
		if e, err := decodeExec(frame.Data); err == nil {
			if encoded, err := e.Encode(); err != nil || !bytes.Equal(encoded[9:], frame.Data[9:]) {
				t.Fatalf("%q became %q: %v", frame.Data, encoded, err)
			}
		}
	})
}
