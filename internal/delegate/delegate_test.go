package delegate

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net"
	"reflect"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/zariba-sandbox/zariba/internal/guestinit"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/state"
)

const signalPath = guestinit.ChildPath + "/0123456789ab/signal"

func post(path, headers, body string) string {
	return fmt.Sprintf("POST %s HTTP/1.1\r\nHost: %s\r\n%sContent-Length: %d\r\n\r\n%s", path, guestinit.ChildHost, headers, len(body), body)
}

func form(body string) string { return post(guestinit.ChildPath, "", body) }

func parse(text string) (*Request, error) {
	limit := &io.LimitedReader{R: strings.NewReader(text)}
	return readRequest(bufio.NewReader(limit), limit, func() {})
}

func TestARequestIsRead(t *testing.T) {
	for text, want := range map[string]Request{
		form("arg=sh&arg=&arg=a+%FF%26&allow=a.test&secret=K@a.test&env=A%3Db&inherit=true&name=n&task=t&timeout=2s&policy=p&stdin=in&"): {
			ChildWish: policy.ChildWish{Policy: []byte("p"), Allow: []string{"a.test"}, Secrets: []string{"K@a.test"}, Env: []string{"A=b"}, Inherit: true},
			Command:   []string{"sh", "", "a \xff&"}, Name: "n", Task: "t", Timeout: 2 * time.Second, stdin: "in",
		},
		post(guestinit.ChildPath, "Upgrade: Zariba-Child\r\n", "arg=a"): {Command: []string{"a"}, framed: true},
		post(signalPath, "", "signal=sigterm"):                          {Signal: syscall.SIGTERM, Target: "0123456789ab"},
		post(signalPath, "", "signal=9"):                                {Signal: syscall.SIGKILL, Target: "0123456789ab"},
	} {
		if got, err := parse(text); err != nil || !reflect.DeepEqual(*got, want) {
			t.Errorf("%q gives %+v, %v", text, got, err)
		}
	}
}

var badRequests = map[string]string{
	"\x16\x03\x01": "expected an HTTP/1.1 request",
	post(guestinit.ChildPath, "A: "+strings.Repeat("a", maxHead)+"\r\n", "arg=a"): "a head of up to",
	post("/", "", "arg=a"):                                                 "expected POST",
	post(guestinit.ChildPath, "Origin: null\r\n", "arg=a"):                 "no Origin",
	strings.Replace(form("arg=a"), guestinit.ChildHost, "rebound.test", 1): "must have the host",
	strings.TrimSuffix(form("arg=ab"), "b"):                                "cut short",
	form("arg=" + strings.Repeat("a", guestinit.MaxChildRequest)):          "more than 1024 KiB",
	form(strings.Repeat("arg=a&", maxFields+1)):                            "fields",
	form("arg=a" + strings.Repeat("&allow=a", maxFlags+1)):                 "more than 256 times",
	form("name=a"):                      "there is no command",
	form("arg=a%00"):                    "NUL",
	form("arg=%zz"):                     "not a URL-encoded form",
	form("arg=a&image=alpine"):          `unknown field "image"`,
	form("arg=a&name=../b"):             "name must be",
	form("arg=a&name=b&name=c"):         "only once",
	form("arg=a&task=%1b"):              "plain text",
	form("arg=a&timeout=-1s"):           "above zero",
	post(signalPath, "", "signal=TSTP"): "expected one field",
}

func TestABadRequestIsRefusedWithItsCause(t *testing.T) {
	for text, want := range badRequests {
		if _, err := parse(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.100q: got %v, want %q", text, err, want)
		}
	}
}

func FuzzRequest(f *testing.F) {
	f.Add(form("arg=a&name=n&timeout=1s&allow=a.test"))
	f.Add(post(signalPath, "Expect: 100-continue\r\n", "signal=INT"))
	f.Fuzz(func(t *testing.T, text string) {
		switch r, err := parse(text); {
		case err != nil:
		case r.Signal != 0 && carried(r.Signal) && state.IsID(r.Target):
		case r.Signal != 0, len(r.Command) == 0, strings.Contains(strings.Join(r.Command, ""), "\x00"), r.Name != "" && !state.IsWord(r.Name), r.Timeout < 0:
			t.Errorf("%+v", r)
		}
	})
}

// framed returns a call whose workload sends rest behind its request, and then closes the connection if hangUp is set.
func framed(t *testing.T, rest []byte, hangUp bool) *Call {
	ours, theirs := net.Pipe()
	t.Cleanup(func() { theirs.Close() })
	go func() { _, _ = io.Copy(io.Discard, theirs) }()
	go func() {
		if _, _ = theirs.Write(append([]byte(post(guestinit.ChildPath, "Upgrade: zariba-child\r\n", "arg=a")), rest...)); hangUp {
			theirs.Close()
		}
	}()
	c := NewCall(ours)
	if _, err := c.Read(); err != nil {
		t.Fatal(err)
	}
	return c
}

func frames(all ...guestinit.Frame) []byte {
	var b bytes.Buffer
	for _, f := range all {
		_ = f.Write(&b)
	}
	return b.Bytes()
}

func TestASignalPassesAFullWindowAndMoreInputEndsTheCall(t *testing.T) {
	window := bytes.Repeat(frames(guestinit.Frame{Kind: guestinit.Input, Data: make([]byte, guestinit.MaxData)}), guestinit.Window/guestinit.MaxData)
	c := framed(t, append(bytes.Clone(window), frames(guestinit.Frame{Kind: guestinit.SignalJob, Value: uint32(syscall.SIGINT)})...), false)
	if s := <-c.Signals; s != syscall.SIGINT || c.Gone.Err() != nil {
		t.Errorf("%v, %v", s, c.Gone.Err())
	}
	for _, f := range []guestinit.Frame{{Kind: guestinit.Input, Data: []byte{1}}, {Kind: guestinit.SignalJob, Value: uint32(syscall.SIGTSTP)}, {Kind: guestinit.Begin}} {
		c = framed(t, append(bytes.Clone(window), frames(f)...), false)
		<-c.Gone.Done()
		var got bytes.Buffer
		if c.Feed(&got); got.Len() != guestinit.Window || len(c.Signals) > 0 {
			t.Errorf("%+v: the child got %d bytes and %d signals", f, got.Len(), len(c.Signals))
		}
	}
}

func TestARefusedCallKeepsNoInputAndEndsByItself(t *testing.T) {
	input := frames(guestinit.Frame{Kind: guestinit.Input, Data: make([]byte, guestinit.MaxData)})
	for _, c := range []struct {
		request string
		later   []byte
	}{
		{form("arg=a&stdin=" + strings.Repeat("a", guestinit.MaxChildRequest/2)), nil},
		{post(guestinit.ChildPath, "Upgrade: zariba-child\r\n", "arg=a") + string(input), input},
	} {
		synctest.Test(t, func(t *testing.T) {
			ours, theirs := net.Pipe()
			defer theirs.Close()
			go func() { _, _ = io.WriteString(theirs, c.request) }()
			call := NewCall(ours)
			if _, err := call.Read(); err != nil {
				t.Fatal(err)
			}
			synctest.Wait()
			go call.Refuse(403, "rule", "reason") // which is never read
			synctest.Wait()
			if _, err := theirs.Write(c.later); err != nil {
				t.Fatal(err)
			}
			if synctest.Wait(); call.input.Cap() > 0 {
				t.Errorf("%d bytes are kept", call.input.Cap())
			}
			time.Sleep(linger)
			if synctest.Wait(); call.Gone.Err() == nil {
				t.Error("the call goes on")
			}
		})
	}
}

func FuzzFrames(f *testing.F) {
	f.Add(frames(guestinit.Frame{Kind: guestinit.Input, Data: []byte("a")}, guestinit.Frame{Kind: guestinit.SignalJob, Value: 15}, guestinit.Frame{Kind: guestinit.Input}))
	f.Fuzz(func(t *testing.T, data []byte) {
		c := framed(t, data, true)
		<-c.Gone.Done()
		var got bytes.Buffer
		if c.Feed(&got); got.Len() > min(len(data), guestinit.Window) {
			t.Errorf("%d bytes of input", got.Len())
		}
		for len(c.Signals) > 0 {
			if s := <-c.Signals; !carried(s) {
				t.Errorf("%v is carried", s)
			}
		}
	})
}
