package capture

import (
	"bytes"
	"os"
	"strings"
	"testing"
	"unicode"
)

func FuzzExport(f *testing.F) {
	for _, name := range []string{"v1-ring", "v1-full"} {
		content, err := os.ReadFile("testdata/" + name)
		if err != nil {
			f.Fatal(err)
		}
		f.Add(content)
	}
	f.Fuzz(func(t *testing.T, stored []byte) {
		var out bytes.Buffer
		if _, err := export(&out, bytes.NewReader(stored), Filter{}); err != nil {
			return
		}
		for _, b := range blocksOf(t, out.Bytes()) {
			if len(b.data) > b.size || strings.ContainsFunc(b.comment, unicode.IsControl) {
				t.Fatalf("exported %+v", b)
			}
		}
	})
}

func FuzzParsePacket(f *testing.F) {
	f.Add(headersOf(tcpFlow(1), true, syn), true)
	f.Add(append([]byte{0x45, 9: protocolICMP, 20: 3, 27: 0}, headersOf(tcpFlow(1), true, syn)...), false)
	f.Add([]byte{0x60, 6: protocolICMPv6, 40: 128, 50: 0}, true)
	f.Fuzz(func(t *testing.T, b []byte, fromGuest bool) {
		b = b[:min(len(b), maxHeaders)]
		if p := parse(b, fromGuest); p.headers > len(b) || p.headers == 0 && len(b) > 0 {
			t.Fatalf("%d bytes of headers in %x", p.headers, b)
		}
	})
}
