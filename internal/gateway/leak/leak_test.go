package leak

import (
	"bytes"
	"encoding/base64"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

const decoy = "Zq81kfPw02LmxY7c5HbT9dNe44Ru"

var (
	placeholder = "ghp_" + strings.Repeat("p", 36)
	scanner     = New(map[string]string{decoy: "bait"}, func(text []byte) bool { return strings.Contains(placeholder, string(text)) })
)

// found scans the parts as one text.
func found(parts ...string) string {
	names := map[string]bool{}
	var stream Stream
	for i, part := range parts {
		scanner.Next(&stream, []byte(part), i == len(parts)-1, func(m Match) { names[m.Name] = true })
	}
	return strings.Join(slices.Sorted(maps.Keys(names)), " ")
}

func dummy(anchor string, size int) string { return anchor + strings.Repeat("D", size) }

func TestEachShapeAndItsNearMiss(t *testing.T) {
	for _, s := range shapes {
		for _, anchor := range s.anchors {
			whole, short := dummy(anchor, s.least), dummy(anchor, max(0, s.least-1))
			if s.rest == nil {
				whole, short = anchor+" OPENSSH PRIVATE KEY-----", anchor+" CERTIFICATE----- PRIVATE"
			}
			for _, before := range []string{"", "key=", `"line\n`, "a%20"} {
				if got := found(before + whole + "."); got != s.name {
					t.Errorf("%s%s: got %q", before, whole, got)
				}
			}
			if got := found(short + "."); got != "" {
				t.Errorf("%s: got %q", short, got)
			}
		}
	}
	for _, text := range []string{placeholder, "task-" + strings.Repeat("a", 60), dummy("xAKIA", 16), "npm_config_registry_of_a_rather_long_name_indeed", decoy[:10]} {
		if got := found(text); got != "" {
			t.Errorf("%s: got %q", text, got)
		}
	}
}

func TestADecoyIsFoundInBase64AtAnyOffset(t *testing.T) {
	for offset := range 80 {
		encoded := base64.StdEncoding.EncodeToString([]byte(strings.Repeat("x", offset) + decoy + strings.Repeat("y", 80)))
		if got := found(encoded[:76] + "\n" + encoded[76:]); got != "bait" && offset%57 > 43 || found(encoded) != "bait" {
			t.Errorf("at %d: got %q", offset, got)
		}
	}
}

func TestTheStartOfACredentialIsUndecided(t *testing.T) {
	for text, want := range map[string]int{"plain text": 0, "key AKIA123": 7, "key AKIA123.": 0, "-----BEGIN RSA PRI": 18, dummy("AKIA", 16): 0} {
		for _, before := range []string{"", strings.Repeat(" ", 1000)} {
			if got := scanner.Next(new(Stream), []byte(before+text), false, func(Match) {}); got != want {
				t.Errorf("%q: %d bytes, want %d", text, got, want)
			}
		}
	}
}

func FuzzAnySplitFindsTheSame(f *testing.F) {
	padding := strings.Repeat(".", 300)
	for seed := range uint64(200) {
		f.Add(padding+dummy("AKIA", 16)+padding+"x"+dummy("ghp_", 36)+padding+decoy+" "+placeholder+" -----BEGIN PRIVATE", seed)
	}
	f.Fuzz(func(t *testing.T, text string, seed uint64) {
		random := rand.New(rand.NewPCG(seed, 0))
		var parts []string
		for rest, most := text, 1+random.IntN(600); rest != ""; {
			size := min(len(rest), random.IntN(most+1))
			parts, rest = append(parts, rest[:size]), rest[size:]
		}
		if whole, split := found(text), found(parts...); whole != split {
			t.Errorf("%q when whole, and %q as %q", whole, split, parts)
		}
	})
}

func BenchmarkScan(b *testing.B) {
	text := bytes.Repeat([]byte("the sandbox asks for a high risk task, as Agents ASK.\n"), 1000)
	b.SetBytes(int64(len(text)))
	for b.Loop() {
		scanner.Scan(text, func(Match) {})
	}
}
