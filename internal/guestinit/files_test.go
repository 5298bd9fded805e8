package guestinit

import (
	"strings"
	"testing"
)

func FuzzEntries(f *testing.F) {
	f.Add("33188 5 1700000000 0 0\x00a\nb\x00\x0041471 1 -1 7 7\x00link\x00a\x00")
	f.Fuzz(func(t *testing.T, text string) {
		entries, err := ParseEntries(text)
		if err == nil && 3*len(entries) != strings.Count(text, "\x00") {
			t.Fatalf("%q has %d entries", text, len(entries))
		}
	})
}
