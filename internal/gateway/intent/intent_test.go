package intent

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"reflect"
	"strings"
	"testing"
)

const (
	jsonType = "application/json"
	formType = "application/x-www-form-urlencoded"
)

// post returns a request, and the most of its body that has been asked for.
func post(target, contentType, body string) (Request, *int) {
	path, query, _ := strings.Cut(target, "?")
	asked := new(int)
	r := Request{Path: path, Query: query, Header: http.Header{}, Length: int64(len(body))}
	r.Content = func(limit int) ([]byte, bool, error) {
		*asked = max(*asked, limit)
		return []byte(body[:min(limit, len(body))]), len(body) <= limit, nil
	}
	if contentType != "" {
		r.Header.Set("Content-Type", contentType)
	}
	return r, asked
}

func read(t *testing.T, target, contentType, body string) Intent {
	t.Helper()
	r, _ := post(target, contentType, body)
	in, err := Read(r, true)
	if err != nil {
		t.Fatal(err)
	}
	return in
}

func text(v any) string {
	b, _ := json.Marshal(v)
	return string(b)
}

func TestJSONIsReadWhateverItsType(t *testing.T) {
	const body = `{"force":true,"n":12345678901234567890}`
	for _, contentType := range []string{jsonType, "Application/JSON; charset=UTF-8", "", formType, "text/plain", "image/png", "application/xml"} {
		for _, prefix := range []string{"", " \n", "\ufeff", strings.Repeat(" ", 2000)} {
			if in := read(t, "/x", contentType, prefix+body); text(in.Body) != body || in.Unread != "" || in.GraphQL != nil {
				t.Errorf("%q, %.4q: %+v", contentType, prefix, in)
			}
		}
	}
}

func TestDoubtfulBodiesAreUnread(t *testing.T) {
	for _, c := range [][3]string{
		{jsonType, `{"force":true,"force":false}`, "twice"},
		{jsonType, `{"a":{"force":false,"\u0046orce":true}}`, "twice"},
		{jsonType, `{"a":1}{"force":true}`, "not valid JSON"},
		{jsonType, `force`, "not valid JSON"},
		{jsonType, "{\"a\":\"\xff\"}", "not valid JSON"},
		{"text/plain", `/**/{"force":true}`, "not valid JSON"},
		{"text/plain", "\x00{\x00}", "not valid JSON"},
		{"text/plain", "\xff\xfe{\x00}\x00", "not valid JSON"},
		{jsonType, `{"n":1e999999999}`, "too large"},
		{jsonType, strings.Repeat("[", 200) + strings.Repeat("]", 200), "nests"},
		{jsonType, "[" + strings.Repeat("1,", maxValues) + "1]", "more than"},
		{"text/plain", strings.Repeat(" ", maxBodyBytes) + "{}", "larger than 4 MiB"},
		{jsonType + "; charset=utf-7", `{}`, "charset"},
		{jsonType + ", text/plain", `{}`, "malformed"},
		{formType, `{"a":"&force=true&"}`, "as JSON or as a form"},
		{formType, `force=true`, "a form"},
		{"", `force=true`, "a form"},
		{"multipart/form-data; boundary=x", `{}`, "multipart"},
		{"application/xml", `<force/>`, "application/xml"},
	} {
		if in := read(t, "/x", c[0], c[1]); in.Body != nil || !strings.Contains(in.Unread, c[2]) {
			t.Errorf("%s, %.40q: %.200s, %q", c[0], c[1], text(in.Body), in.Unread)
		}
	}
	r, _ := post("/x", jsonType, "{}")
	r.Header.Set("Content-Encoding", "br")
	if in, _ := Read(r, true); !strings.Contains(in.Unread, "Content-Encoding") {
		t.Errorf("br: %+v", in)
	}
	r, _ = post("/x", jsonType, `"`+strings.Repeat("a", maxBodyBytes)+`"`)
	r.Length = -1
	if in, _ := Read(r, true); !strings.Contains(in.Unread, "larger") {
		t.Errorf("chunked: %q", in.Unread)
	}
}

func TestAParsedBodyIsPaidFor(t *testing.T) {
	r, _ := post("/x", jsonType, "["+strings.Repeat(`{"a":1},`, 1000)+"1]")
	for room, fits := range map[int]bool{1 << 20: true, 100 << 10: false} {
		r.Reserve = func(n int) error {
			if n > room {
				return errors.New("no room")
			}
			return nil
		}
		if in, _ := Read(r, true); (in.Body != nil) != fits || (in.Unread == "") != fits {
			t.Errorf("with room for %d bytes: %q", room, in.Unread)
		}
	}
}

func TestUploadsAreNotHeldUp(t *testing.T) {
	for _, contentType := range []string{"application/octet-stream", "application/x-git-upload-pack-request", "text/plain"} {
		r, asked := post("/x", contentType, "0032want and much more")
		if in, err := Read(r, true); err != nil || in != (Intent{}) || *asked != 1 {
			t.Errorf("%s: %+v, %v, after %d bytes", contentType, in, err, *asked)
		}
	}
	r, asked := post("/x", "application/grpc", "\x00")
	r.Length = -1
	if in, _ := Read(r, true); in.Unread == "" || *asked != 0 {
		t.Errorf("gRPC: %+v after %d bytes", in, *asked)
	}
	r, asked = post("/v1/messages", jsonType, `{"query":"{a}"}`)
	if allocations := testing.AllocsPerRun(10, func() { _, _ = Read(r, false) }); allocations != 0 || *asked != 0 {
		t.Errorf("without Rego: %v allocations, %d bytes", allocations, *asked)
	}
}

func TestGraphQL(t *testing.T) {
	const drop, mutation = `{"mutations":["drop"]}`, "mutation{drop}"
	query := func(s string) string { return text(map[string]string{"query": s}) }
	for _, c := range [][4]string{
		{"/graphql", jsonType, query(`{ viewer { login } }`), `{"queries":["viewer"]}`},
		{"/graphql", jsonType, query(`mutation Safe { viewer: drop(id: "}") { id } }`), `{"operations":["Safe"],"mutations":["drop"]}`},
		{"/graphql", jsonType, query(`mutation { ...A } fragment A on M { ... on M { ...B } } fragment B on M { drop ...A }`), drop},
		{"/graphql", jsonType, query(`mutation { ...A } fragment A on M { a } fragment A on M { b }`), `{"mutations":["a","b"]}`},
		{"/graphql", jsonType, query("query A { a } # x\r\nsubscription B { b }"), `{"operations":["A","B"],"queries":["a"],"subscriptions":["b"]}`},
		{"/graphql", jsonType, "[" + query("{a}") + "," + query(mutation) + "]", `{"queries":["a"],"mutations":["drop"]}`},
		{"/graphql?query=" + url.QueryEscape(mutation), "", "", drop},
		{"/graphql?a=1;query=" + mutation, "", "", drop},
		{"/graphql?query=" + mutation, jsonType, query("{a}"), `{"queries":["a"],"mutations":["drop"]}`},
		{"/api", "application/graphql", mutation, drop},
		{"/api", formType, "query=" + url.QueryEscape(mutation), drop},
		{"/api", "text/plain", `{"Query":"mutation{drop}"}`, drop},
		{"/api?query=" + mutation, "application/x-git-receive-pack-request", "0000", drop},
		{"/api", formType + "; a=\"/x-git-receive-pack\"", "0000&query=" + mutation, drop},
		{"/search?query=cats", jsonType, query("dogs"), "null"},
		{"/graphql", "", "", "null"},
		{"/repos/graphql/graphql-js/issues", jsonType, `{"id":1}`, "null"},

		{"/graphql", jsonType, `{"extensions":{"persistedQuery":{"sha256Hash":"ab"}}}`, "{}"},
		{"/api?extensions=" + url.QueryEscape(`{"persistedQuery":{}}`), "", "", "{}"},
		{"/GraphQL/", jsonType, `{"documentId":"a","query":"{a}"}`, "{}"},
		{"/gr%61phql", jsonType, "[" + query("{a}") + `,{"hash":1}]`, "{}"},
		{"/graphql", "multipart/form-data; boundary=x", "--x", "{}"},
		{"/graphql", "text/plain", mutation, "{}"},
		{"/graphql", jsonType, query("mutation { ...Stored }"), "{}"},
		{"/graphql", jsonType, query("{a} #\rmutation{drop}"), "{}"},
		{"/api", jsonType, `{"query":"{a}","query":"mutation{drop}"}`, "{}"},
		{"/api", jsonType, query("mutation{" + strings.Repeat("a ", maxTokens) + "drop}"), "{}"},
		{"/api", jsonType, query(strings.Repeat("{a", 5000)), "{}"},
		{"/api", jsonType, query(mutation + strings.Repeat(" ", maxBodyBytes)), "{}"},
	} {
		in := read(t, c[0], c[1], c[2])
		if got := text(in.GraphQL); got != c[3] || got == "{}" && in.Unread == "" {
			t.Errorf("%s %.100s: got %s (%s), want %s", c[0], c[2], got, in.Unread, c[3])
		}
	}
	r, _ := post("/graphql", jsonType, query(mutation))
	if in, _ := Read(r, false); text(in.GraphQL) != drop {
		t.Errorf("without Rego: %+v", in)
	}
	r.Length, r.Upgrade = 0, true
	if in, _ := Read(r, true); text(in.GraphQL) != "{}" {
		t.Errorf("a WebSocket: %+v", in)
	}
}

var zero, one, two = strings.Repeat("0", 40), strings.Repeat("1", 40), strings.Repeat("aB", 20)

func lines(all ...string) string {
	var b []byte
	for _, line := range all {
		b = appendPacket(b, line)
	}
	return string(b) + "0000PACK"
}

func command(old, next, name string) string { return old + " " + next + " refs/heads/" + name }

var pushes = map[string]string{
	lines(command(one, two, "a")+"\x00 report-status", command(zero, one, "b")+"\n", command(one, zero, "c"), command(zero, zero, "d")): `{"creates":["refs/heads/b"],"updates":["refs/heads/a"],"deletes":["refs/heads/c","refs/heads/d"]}`,
	lines("shallow "+one+"\n", command(one, two, "a")):                    `{"updates":["refs/heads/a"]}`,
	lines(command(strings.Repeat("1", 64), strings.Repeat("0", 64), "é")): `{"deletes":["refs/heads/é"]}`,
	lines("push-cert\x00report-status", "certificate version 0.1\n", "pusher x\n", "\n", command(one, zero, "a")+"\n",
		"-----BEGIN PGP SIGNATURE-----\n", "\n", "abc\n", "-----END PGP SIGNATURE-----\n", "push-cert-end\n"): `{"deletes":["refs/heads/a"]}`,
	"0000": "null",

	"00":                                    "cut short",
	"0099" + one:                            "cut short",
	"0001" + lines(command(one, zero, "a")): "not the length",
	"+004":                                  "not the length",
	lines("hello"):                          "out of place",
	lines(command(one, two, "a/../main")):   "not the full name",
	lines(command(one, two, "a b")):         "not the full name",
	lines(one + " " + two + " HEAD"):        "not the full name",
	lines("shallow " + one + "\n" + command(one, zero, "a")):                                    "out of place",
	lines("push-cert", "a\n\n"+command(one, zero, "a")+"\n", "push-cert-end\n"):                 "not one line",
	lines("push-cert", "\n", "-----BEGIN X\n", command(one, zero, "a")+"\n", "push-cert-end\n"): "out of place",
	lines("push-cert", "\n", command(one, zero, "a")+"\n"):                                      "no end",
}

func TestPush(t *testing.T) {
	for body, want := range pushes {
		r, _ := post("/a.git/git-receive-pack", "", body)
		in, err := Read(r, false)
		if err == nil && text(in.Push) != want || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %s, %v; want %s", body, text(in.Push), err, want)
		}
	}
}

func TestSpellingsDoNotHideAPush(t *testing.T) {
	body := lines(command(one, zero, "a"))
	for _, last := range []string{"git%2dreceive%2Dpack", "/git-receive-pack/", "GIT-Receive-Pack", "git-receive-pack;x", "git-receive-pack/x/..",
		"git-receive-pack.", "git-%2572eceive-pack", "git-ｒeceive-pack"} {
		if in := read(t, "/a.git/"+last, "text/plain", body); in.Push == nil {
			t.Errorf("%s hides it", last)
		}
	}
	if in := read(t, "/%zz", "application/x-git-receive-pack-request", body); in.Push == nil {
		t.Error("its type does not show it")
	}
	if in := read(t, "/contents/git-receive-pack.txt", jsonType, "{}"); in.Body == nil {
		t.Error("a file's name makes a push")
	}
}

func TestManyRefs(t *testing.T) {
	for count, fits := range map[int]bool{1: true, 10_000: true, 30_000: false} {
		var all []string
		for i := range count {
			all = append(all, command(one, two, fmt.Sprint(i)))
		}
		r, asked := post("/git-receive-pack", "", lines(all...)+strings.Repeat("x", 1<<20))
		in, err := Read(r, false)
		if (err == nil) != fits || fits && len(in.Push.Updates) != count || count == 1 && *asked != usualCommandBytes {
			t.Errorf("%d refs: %v, after %d bytes", count, err, *asked)
		}
	}
}

func TestRejection(t *testing.T) {
	const report = "000eunpack ok\n0017ng refs/heads/a no\n0000"
	for capabilities, want := range map[string]string{
		"ofs-delta":                      "",
		"report-status":                  report,
		"report-status-v2 side-band-64k": "000a\x02note\n002e\x01" + report + "0000",
	} {
		push, _ := parsePush(lines(command(one, two, "a") + "\x00" + capabilities))
		if got := string(push.Rejection("no", "note")); got != want {
			t.Errorf("%s: %q", capabilities, got)
		}
	}
}

func FuzzPush(f *testing.F) {
	for body := range pushes {
		f.Add(body)
	}
	f.Fuzz(func(t *testing.T, body string) {
		push, _ := parsePush(body)
		if push == nil {
			return
		}
		for _, ref := range push.refs() {
			if !strings.Contains(body, " "+ref) || strings.ContainsAny(ref, "\n\x00 ") {
				t.Fatalf("the ref %q", ref)
			}
		}
		if answer := push.Rejection("no", "note"); answer != nil {
			if _, err := packets(string(answer)); err != nil {
				t.Fatal(err)
			}
		}
	})
}

func FuzzJSON(f *testing.F) {
	f.Add([]byte(`{"a":[1,-2.5e3,null,true,{"b":"\ud800"}],"":{}}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		got, err := ParseJSON(data)
		if err != nil {
			return
		}
		var want any
		d := json.NewDecoder(bytes.NewReader(bytes.TrimPrefix(data, []byte("\ufeff"))))
		d.UseNumber()
		if err := d.Decode(&want); err != nil || !reflect.DeepEqual(got, want) {
			t.Fatalf("got %v, want %v, %v", got, want, err)
		}
	})
}

func FuzzRead(f *testing.F) {
	f.Add("/graphql?query={a}", jsonType, `[{"query":"mutation M($a:[Int!]=[1]) @x {b:c(d:\"\"\"e\"\"\") ...F} fragment F on T {g}"}]`)
	f.Add("/x", "application/graphql", "subscription{a}")
	f.Add("/x", formType, "query=%7Ba%7D;id=1")
	f.Fuzz(func(t *testing.T, target, contentType, body string) {
		r, _ := post(target, contentType, body)
		in, _ := Read(r, true)
		if text(in.GraphQL) == "{}" && in.Unread == "" {
			t.Fatal("empty GraphQL, and no reason")
		}
		if in.Body == nil && in.Unread == "" && !isPush(r) && strings.HasPrefix(body, "{") {
			t.Fatal("an object passes for a file")
		}
	})
}

func TestAParsedDocumentIsPaidFor(t *testing.T) {
	r, _ := post("/graphql", "application/graphql", "{"+strings.Repeat("a ", 50_000)+"}")
	r.Reserve = func(n int) error {
		if n > 10<<20 {
			return errors.New("no room")
		}
		return nil
	}
	if in, _ := Read(r, false); in.Unread != "no room" {
		t.Errorf("got %+v", in)
	}
}
