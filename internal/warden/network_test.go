package warden

import (
	"fmt"
	"testing"
)

func TestParsePort(t *testing.T) {
	for text, want := range map[string]string{
		"3000":              "{127.0.0.1:3000 3000 false}",
		"8080:80/tcp":       "{127.0.0.1:8080 80 false}",
		"localhost:53/UDP":  "{127.0.0.1:53 53 true}",
		"0.0.0.0:8080:80":   "{0.0.0.0:8080 80 false}",
		"[::1]:8080:80/udp": "{[::1]:8080 80 true}",
		"":                  "", "0": "", "70000": "", ":80": "", "1:2:3": "", "example.test:80": "", "127.0.0.1": "", "80/sctp": "", "::1:80": "",
	} {
		port, err := ParsePort(text)
		if got := fmt.Sprint(port); want == "" && err == nil || want != "" && got != want {
			t.Errorf("ParsePort(%q) = %s, %v; want %s", text, got, err, want)
		}
	}
}

func FuzzParsePort(f *testing.F) {
	f.Add("[::1]:8080:80/udp")
	f.Fuzz(func(t *testing.T, text string) {
		port, err := ParsePort(text)
		if err == nil && (port.Guest == 0 || port.Host.Port() == 0 || !port.Host.IsValid()) {
			t.Fatalf("%q gives %v", text, port)
		}
	})
}
