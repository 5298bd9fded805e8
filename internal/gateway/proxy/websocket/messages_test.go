package websocket

import (
	"bufio"
	"bytes"
	"reflect"
	"strings"
	"testing"
)

func readMessages(wire []byte, fromClient bool, limit int) (all []Message, err error) {
	err = Messages(bufio.NewReader(bytes.NewReader(wire)), fromClient, func(size int) bool { return size <= limit }, func(m Message) error {
		all = append(all, m)
		return nil
	})
	return all, err
}

func TestMessagesJoinsFragmentsUpToALimit(t *testing.T) {
	wire := []byte("\x01\x82\x01\x02\x03\x04``" + "\x89\x81\x00\x00\x00\x00p" + "\x80\x81\x01\x00\x00\x00b")
	if got, err := readMessages(wire, true, 3); err != nil || !reflect.DeepEqual(got, []Message{{9, []byte("p")}, Text([]byte("abc"))}) {
		t.Errorf("got %q and %v", got, err)
	}
	if _, err := readMessages(wire, true, 2); err == nil || !strings.Contains(err.Error(), "too long") {
		t.Errorf("got %v", err)
	}
}

// FuzzMessages holds that the far side reads the very messages that were judged.
func FuzzMessages(f *testing.F) {
	for _, size := range []int{1, 126, 1 << 16} {
		f.Add(Text(make([]byte, size)).Frame(size%2 == 0), size%2 == 0)
	}
	f.Fuzz(func(t *testing.T, wire []byte, fromClient bool) {
		judged, _ := readMessages(wire, fromClient, 1<<20)
		var sent []byte
		for _, m := range judged {
			sent = append(sent, m.Frame(fromClient)...)
		}
		if got, err := readMessages(sent, fromClient, 1<<20); err != nil || !reflect.DeepEqual(got, judged) {
			t.Fatalf("%q became %q and %v", judged, got, err)
		}
	})
}
