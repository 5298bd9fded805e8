package blocklist

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"strings"
	"testing"
	"testing/iotest"

	"golang.org/x/text/encoding/unicode"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

const sample = `# a feed
! and another's comment
127.0.0.1 localhost
::1 localhost ip6-localhost ip6-loopback
0.0.0.0 0.0.0.0
0.0.0.0	ads.test  Track.TEST. # two
evil.test
*.wild.test

203.0.113.7/24 ; SBL1
2001:db8::/32
198.51.100.1
`

func TestEveryWayOfSavingAListReadsTheSame(t *testing.T) {
	want, err := Parse(strings.NewReader(sample), false)
	if err != nil || want.Entries != 7 || want.Skipped != 0 {
		t.Fatalf("%+v, %v", want, err)
	}
	set, err := policy.OpenHostSet(want.Set)
	if err != nil {
		t.Fatal(err)
	}
	for host, listed := range map[string]bool{
		"track.test": true, "a.b.wild.test": true, "203.0.113.255": true, "2001:db8::5": true, "198.51.100.1": true,
		"localhost": false, "127.0.0.1": false, "0.0.0.0": false, "a.evil.test": false, "wild.test": false, "198.51.100.2": false,
	} {
		if set.Has(host) != listed {
			t.Errorf("%s: want %v", host, listed)
		}
	}
	wide, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(sample)
	var packed bytes.Buffer
	packer := gzip.NewWriter(&packed)
	fmt.Fprint(packer, sample)
	packer.Close()
	for i, text := range []string{"\ufeff" + strings.ReplaceAll(sample, "\n", "\r\n"), strings.ReplaceAll(sample, "\n", "\r"), wide, packed.String(), sample + "\ufeff" + strings.TrimSpace(sample)} {
		if got, err := Parse(iotest.OneByteReader(strings.NewReader(text)), false); err != nil || got.Digest != want.Digest || got.Skipped != 0 {
			t.Errorf("%d: %+v, %v", i, got, err)
		}
	}
	if _, err := Parse(bytes.NewReader(packed.Bytes()[:packed.Len()-9]), false); err == nil {
		t.Error("a download that is cut short passes for a list")
	}
}

func TestWhatIsNoListIsRefused(t *testing.T) {
	for text, want := range map[string]string{
		"": "empty", "<html>\n<body>Not found</body>\n</html>\n": "line 1", "https://github.com/a/b\n": "URL", "example.test##.ad\n": "ad blocker",
		"a.test\n" + strings.Repeat("x", maxLine+1): "line 2 is longer", "1.2.3.4 7\n": "several words", "*\n": "no destination",
	} {
		if _, err := Parse(strings.NewReader(text), false); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.40q: %v", text, err)
		}
	}
	if list, err := Parse(strings.NewReader("a.test\nnot one\n"), false); err != nil || list.Skipped != 1 || !strings.HasPrefix(list.Examples[0], "line 2") {
		t.Errorf("a stray line: %+v, %v", list, err)
	}
}

func TestALargeListIsSmall(t *testing.T) {
	var text bytes.Buffer
	for i := range 100_000 {
		fmt.Fprintf(&text, "0.0.0.0 host%d.test\n", i)
	}
	list, err := Parse(&text, true)
	if err != nil || len(list.Set) > 25*100_000 {
		t.Fatal(err)
	}
	if set, err := policy.OpenHostSet(list.Set); err != nil || !set.Has("host99999.test") || !set.Has("a.host0.test") || set.Has("host100000.test") {
		t.Errorf("it does not hold what it should: %v", err)
	}
}

func FuzzParse(f *testing.F) {
	f.Add([]byte(sample))
	f.Fuzz(func(t *testing.T, text []byte) {
		if list, err := Parse(bytes.NewReader(text), len(text)%2 == 0); err == nil {
			if _, err := policy.OpenHostSet(list.Set); err != nil {
				t.Fatal(err)
			}
		}
	})
}
