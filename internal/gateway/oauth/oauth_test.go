package oauth

import (
	"encoding/base64"
	"strings"
	"testing"
	"time"
)

func jwt(header, claims string) string {
	encode := base64.RawURLEncoding.EncodeToString
	return encode([]byte(header)) + "." + encode([]byte(claims)) + "." + strings.Repeat("s", 43)
}

func TestEditsTouchOnlyTokens(t *testing.T) {
	for body, want := range map[string]string{
		`{ "access_token" : "a\u0062", "n": 1.50 }`:                        `{ "access_token" : "\"X\"", "n": 1.50 }`,
		`{"user":[{"accessToken":"a"}],"id\u005ftoken":"b","scope":"c"}`:   `{"user":[{"accessToken":"\"X\""}],"id\u005ftoken":"\"X\"","scope":"c"}`,
		`{"refresh_token":null,"access_token":"a","access_token":"b"}`:     `{"refresh_token":null,"access_token":"\"X\"","access_token":"\"X\""}`,
		"access_token=a%20b&scope=repo%2Cgist&refresh_token=&id_token=c\n": "access_token=%22X%22&scope=repo%2Cgist&refresh_token=&id_token=%22X%22",
	} {
		m, err := ParseReply([]byte(body))
		if err != nil {
			t.Fatalf("%s: %v", body, err)
		}
		values := map[int]string{}
		for i, f := range m.Fields {
			if f.Token() != "" {
				values[i] = `"X"`
			}
		}
		if got := string(m.With(values)); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestOtherRepliesAreRefused(t *testing.T) {
	for _, body := range []string{
		"<access_token>a</access_token>", `cb({"access_token":"a"})`, `["a"]`, `{"a":1}{"access_token":"a"}`, `{"a":`, "bare-token",
		"a=1\naccess_token=b", strings.Repeat(`{"a":`, 40) + "1" + strings.Repeat("}", 40),
	} {
		if _, err := ParseReply([]byte(body)); err == nil {
			t.Errorf("%s was accepted", body)
		}
	}
}

func TestAmbiguousRequestsHaveNoField(t *testing.T) {
	for _, c := range []struct{ kind, body, want string }{
		{Form, "x&refresh%5Ftoken=a+b", "a b"},
		{JSON + "; charset=UTF-8", `{"refresh_token":"a"}`, "a"},
		{Form, "refresh_token=a&refresh_token=b", ""},
		{Form, "refresh_token=a&Refresh_Token=b", ""},
		{Form, "x=1;y=&refresh_token=a", ""},
		{Form + "; charset=utf-16", "refresh_token=a", ""},
		{JSON, `{"state":{"refresh_token":"a"}}`, ""},
		{"text/plain", `{"refresh_token":"a"}`, ""},
	} {
		got := ""
		if m, err := ParseRequest(c.kind, []byte(c.body)); err == nil {
			got = m.Get(RefreshToken)
		}
		if got != c.want {
			t.Errorf("%s %s: got %q", c.kind, c.body, got)
		}
	}
}

func TestExpiry(t *testing.T) {
	for body, want := range map[string]int64{
		`{"access_token":"a","expires_in":60}`:                              1060,
		`{"access_token":"a","expires_in":"60"}`:                            1060,
		`{"access_token":"a","expires_in":1e300}`:                           1000 + int64(maxLifetime.Seconds()),
		`{"id_token":"` + jwt(`{"alg":"RS256"}`, `{"exp":2000}`) + `"}`:     2000,
		`{"access_token":"` + jwt(`{"alg":"RS256"}`, `{"exp":5}`) + `"}`:    time.Time{}.Unix(),
		`{"access_token":"` + jwt(`{"alg":"none"}`, `{"exp":2000}`) + `"}`:  time.Time{}.Unix(),
		`{"refresh_token":"` + jwt(`{"alg":"RS256"}`, `{}`) + `","exp":60}`: time.Time{}.Unix(),
	} {
		m, err := ParseReply([]byte(body))
		if err != nil {
			t.Fatal(err)
		}
		if got := m.Expiry(m.Fields[0], time.Unix(1000, 0)).Unix(); got != want {
			t.Errorf("%s: got %d, want %d", body, got, want)
		}
	}
}

func TestResembles(t *testing.T) {
	for path, want := range map[string]bool{
		"/oauth/token/": true, "//OAuth/./%74oken": true, "/x/../oauth;a/token.json": true, `/oauth\%2574oken`: true,
		"/oauth/tokens": false, "/oauth": false,
	} {
		if Resembles("/oauth/token", path) != want {
			t.Errorf("%s: want %v", path, want)
		}
	}
}

func FuzzMessage(f *testing.F) {
	f.Add(`{"a":[{"access_token":"b"}], "c" : "d"}`)
	f.Add("a=b&c=%41")
	f.Fuzz(func(t *testing.T, body string) {
		for _, kind := range []string{Form, JSON} {
			m, err := ParseRequest(kind, []byte(body))
			if err != nil {
				continue
			}
			const value = `new &"= value`
			values := map[int]string{}
			for i, f := range m.Fields {
				if m.Expiry(f, time.Now()); f.Text {
					values[i] = value
				}
			}
			again, err := ParseRequest(kind, m.With(values))
			if err != nil || len(again.Fields) != len(m.Fields) {
				t.Fatalf("the edit changed the structure: %s, %v", m.With(values), err)
			}
			for i, f := range again.Fields {
				if f.Name != m.Fields[i].Name || f.Text && f.Value != value {
					t.Fatalf("field %d is %+v", i, f)
				}
			}
		}
	})
}
