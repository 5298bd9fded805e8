package secrets

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

func load(value string) (*Set, error) {
	return Load([]policy.Secret{{Name: "KEY", Env: "VAR", Hosts: []string{"*.api.test"}}}, func(string) string { return value })
}

func mustLoad(t *testing.T, value string) (*Set, string) {
	t.Helper()
	set, err := load(value)
	if err != nil {
		t.Fatal(err)
	}
	return set, set.Placeholders()["KEY"]
}

func TestBadValuesAreRefused(t *testing.T) {
	for value, want := range map[string]string{
		"":                                "secret KEY: the variable VAR is not set",
		"dummy\nvalue":                    "line break",
		"dummy\x00":                       "control character",
		"dummy ":                          "ends with a space",
		strings.Repeat("dummy", MaxValue): "more than",
	} {
		if _, err := load(value); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "dummy") {
			t.Errorf("%.20q: got %v, want %q", value, err, want)
		}
	}
}

func TestFiles(t *testing.T) {
	spec := []policy.Secret{{Name: "KEY", File: filepath.Join(t.TempDir(), "key")}}
	if _, err := Load(spec, nil); err == nil || !strings.Contains(err.Error(), spec[0].File) {
		t.Errorf("a missing file: %v", err)
	}
	for content, want := range map[string]string{"\ufeffdummy-value\r\n": "dummy-value", "\n": "", "a\nb\n": ""} {
		if err := os.WriteFile(spec[0].File, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		if set, err := Load(spec, nil); (err != nil) != (want == "") || err == nil && set.now().all[0].value != want {
			t.Errorf("%q: %v", content, err)
		}
	}
}

func TestPlaceholdersKeepOnlyTheShape(t *testing.T) {
	for value, shape := range map[string]string{
		"sk-ant-api03-DummyDummyDummyDummy_-":  `sk-ant-api03-[0-9A-Za-z]{22}`,
		"ghp_" + strings.Repeat("Dummy0", 6):   `ghp_[0-9A-Za-z]{36}`,
		strings.Repeat("0badc0de", 4):          `[0-9a-f]{32}`,
		"AKIADUMMYDUMMYDUMMY0":                 `AKIA[0-9A-Z]{16}`,
		"00000000-dead-beef-0000-000000000000": `[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-8[0-9a-f]{3}-[0-9a-f]{12}`,
		"dummy_unknown-prefix":                 `[0-9A-Za-z]{20}`,
		"sk-x":                                 `[0-9A-Za-z]{16}`,
	} {
		set, placeholder := mustLoad(t, value)
		if _, again := mustLoad(t, value); !regexp.MustCompile("^"+shape+"$").MatchString(placeholder) || again == placeholder {
			t.Errorf("%s: got %s, then %s", value, placeholder, again)
		}
		if text := fmt.Sprintf("%v %+v %#v", set, set, set); strings.Contains(text, value) {
			t.Errorf("printing shows the value: %s", text)
		}
	}
}

func TestUsualKeysKeepTheirLength(t *testing.T) {
	set, placeholder := mustLoad(t, "ghp_"+strings.Repeat("Dummy0", 6))
	swapped, err := set.For("a.api.test").Swap(t.Context(), http.Header{"Authorization": {"Basic " + base64.StdEncoding.EncodeToString([]byte("x:"+placeholder))}}, "")
	if err != nil || len(swapped.Uses) != 1 || swapped.Masker.Resizes() {
		t.Errorf("got %v, %v, resizes %v", swapped.Uses, err, swapped.Masker.Resizes())
	}
}

func TestEveryFormIsMasked(t *testing.T) {
	const value = `dummy/va+lue "?>~'0123456789=`
	set, placeholder := mustLoad(t, value)
	quoted, _ := json.Marshal(value)
	for _, form := range []string{
		value, url.QueryEscape(value), url.PathEscape(value), strings.ToLower(url.QueryEscape(value)),
		url.QueryEscape(escape(value)), string(quoted[1 : len(quoted)-1]), `dummy\/va+lue \"?>~'0123456789=`,
	} {
		if got := set.Redact("<" + form + ">"); got != "<"+placeholder+">" {
			t.Errorf("%s became %s", form, got)
		}
	}
	for _, encoding := range []*base64.Encoding{base64.StdEncoding, base64.URLEncoding} {
		for _, before := range []string{"", "u:", "us:", "use:"} {
			for _, after := range []string{"", ":", "more"} {
				got, err := encoding.DecodeString(set.Redact(encoding.EncodeToString([]byte(before + value + after))))
				if err != nil || !strings.Contains(string(got), placeholder[1:len(placeholder)-1]) {
					t.Errorf("between %q and %q: got %q, %v", before, after, got, err)
				}
			}
		}
	}
}

func TestShortValuesAreMaskedOnlyForTheirHosts(t *testing.T) {
	set, placeholder := mustLoad(t, "dummy")
	if own, other := set.For("a.api.test").Masker().String("dummy"), set.For("api.test").Masker().String("dummy"); own != placeholder || other != "dummy" {
		t.Errorf("got %q and %q", own, other)
	}
}

func FuzzSwap(f *testing.F) {
	f.Add("dummy-value-0123456789", "Basic ", "a=")
	f.Add("d/+ =", "Bearer ", "%")
	f.Fuzz(func(t *testing.T, value, header, query string) {
		set, err := load(value)
		if err != nil {
			return
		}
		placeholder := set.Placeholders()["KEY"]
		sent := http.Header{"Authorization": {header + placeholder}}
		if other, err := set.For("other.test").Swap(t.Context(), sent, query+placeholder); err != nil || other.Query != query+placeholder || sent.Get("Authorization") != header+placeholder {
			t.Fatalf("another host's request changed: %v %v", sent, err)
		}
		own, err := set.For("a.api.test").Swap(t.Context(), sent, query+"&"+placeholder)
		if err != nil {
			t.Fatal(err)
		}
		if got, err := url.QueryUnescape(strings.TrimPrefix(own.Query, query+"&")); err != nil || got != value {
			t.Fatalf("the server reads %q, %v", got, err)
		}
		if got := own.Masker.String(value); got != placeholder {
			t.Fatalf("its echo becomes %q", got)
		}
	})
}
