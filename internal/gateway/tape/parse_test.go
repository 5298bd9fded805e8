package tape

import (
	"io"
	"os"
	"strings"
	"testing"
)

func fixture(t testing.TB) string {
	content, err := os.ReadFile("testdata/v1.jsonl")
	if err != nil {
		t.Fatal(err)
	}
	return string(content)
}

func parse(text string) (*Player, error) {
	return newPlayer("f", strings.NewReader(text), holding("new"))
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	v1 := fixture(t)
	for name, text := range map[string]string{
		"as written": v1, "BOM": "\ufeff" + v1, "CRLF": strings.ReplaceAll(v1, "\n", "\r\n"), "no last newline": strings.TrimSpace(v1),
		"blank lines": "\n" + strings.ReplaceAll(v1, "\n", "\n \n\t"), "joined": v1 + "\ufeff" + v1,
		"no port":      strings.ReplaceAll(v1, "api.example.test:443", "API.example.test"),
		"wrong length": strings.Replace(v1, `"Content-Length":["3"]`, `"content-length":["70"]`, 1),
	} {
		p, err := parse(text)
		if err != nil || p.Warning() != "" {
			t.Fatalf("%s: %v %s", name, err, p.Warning())
		}
		stream, file := answer(p, ask("POST", "/v1/messages?key=new", `{"stream":true,"model":"m"}`)), answer(p, ask("GET", "/file", ""))
		if stream.body != "data: héllo\n\n|data: new\n\n" || stream.trailer.Get("X-Done") != "yes" || file.body != "\x00\x01\xff" || file.header.Get("Content-Length") != "3" {
			t.Errorf("%s: got %q and %q", name, stream, file)
		}
	}
}

func TestACrashCostsOnlyTheLastExchange(t *testing.T) {
	v1 := strings.TrimSpace(fixture(t))
	first, second := strings.Index(v1, "\n")+1, strings.LastIndex(v1, `{"request"`)
	for size := first + 1; size < len(v1); size++ {
		p, err := parse(v1[:size])
		whole := size == second || size == second-1
		if err != nil || len(p.entries) != count(size >= second-1) || (p.Warning() == "") != whole {
			t.Fatalf("at %d bytes: %d exchanges, %v, %q", size, len(p.entries), err, p.Warning())
		}
	}
}

func TestBadLinesAreNamed(t *testing.T) {
	v1 := fixture(t)
	for _, c := range [][3]string{
		{v1, "\n", "f is empty"},
		{v1, "\xff\xfe{\x00", "f:1: the file is in UTF-16"},
		{`{"zariba_tape":1}`, "", "f:2: a recording begins with"},
		{`"zariba_tape":1`, `"zariba_tape":2,"more":1`, "f:1: the recording has version 2"},
		{`"method":"GET"`, `"metod":"GET"`, `f:7: unknown field "metod"`},
		{`"method":"GET"`, `"method":""`, `f:7: "" is not a method`},
		{`"method":"GET"`, `"method":"GET","sha256":"ab"`, "f:7: sha256 must be"},
		{`"method":"POST"`, `"method":"POST","any_body":true`, "f:2: a request has at most one"},
		{"https://api.example.test:443/file", "/file", `f:7: the url "/file" is not like`},
		{`"status":200`, `"status":"200"`, "f:3: response.status cannot be a JSON string"},
		{`"status":200`, `"status":101`, "f:3: the status must be"},
		{`["3"]`, `"3"`, "must be a list"},
		{`["yes"]`, `["a\r\nb"]`, "f:6: the header X-Done holds a line break"},
		{"AAH/", "A!", "f:9: illegal base64"},
		{"é", "\xe9", "f:4: the line is not UTF-8"},
		{`{"base64":"AAH/"}`, `{"base64":`, "f:9: the JSON does not end on this line"},
		{`{"base64":"AAH/"}`, `{"base64":"AAH/"},`, "f:9: something follows"},
		{`{"base64":"AAH/"}`, `{}`, "f:9: a line has exactly one"},
		{`{"end":{"trailer":{"X-Done":["yes"]}}}`, "", "f:7: the exchange on line 2 lacks its"},
		{`{"response":{"status":200,"header":{"Content-Length":["3"]}}}`, "", "f:9: the response to the request on line 7"},
		{`{"end":{}}`, "{\"end\":{}}\n{\"end\":{}}", "f:11: a request must come here"},
	} {
		if _, err := parse(strings.Replace(v1, c[0], c[1], 1)); err == nil || !strings.Contains(err.Error(), c[2]) {
			t.Errorf("with %q: got %v, want %q", c[1], err, c[2])
		}
	}
}

// Every exchange of a tape that opens can be served, at the length that it announces.
func FuzzOpen(f *testing.F) {
	f.Add(fixture(f))
	f.Fuzz(func(t *testing.T, text string) {
		p, err := parse(text)
		if err != nil {
			return
		}
		answer(p, ask("GET", "/absent", ""))
		for _, e := range p.entries {
			resp, err := p.respond(ask("GET", "/", ""), e, p.standIns)
			if err != nil {
				t.Fatal(err)
			}
			n, err := io.Copy(io.Discard, resp.Body)
			if resp.Body.Close(); err != nil && !e.broken || resp.ContentLength >= 0 && n != resp.ContentLength {
				t.Fatalf("line %d gives %d of %d bytes: %v", e.line, n, resp.ContentLength, err)
			}
		}
	})
}
