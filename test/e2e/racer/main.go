// Racer runs in a sandbox. For each line of input it reads a file and sends it at once, and then says so.
// A line names who reads (self, thread or process), the way out, and whether that is new or open.
package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"time"
)

const (
	host     = "far.example.test"
	clean    = "clean"
	patience = time.Minute
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func readFile() string { return string(must(os.ReadFile(os.Args[1]))) }

func main() {
	lines := bufio.NewScanner(os.Stdin)
	if len(os.Args) > 2 {
		for lines.Scan() {
			fmt.Println(readFile())
		}
		return
	}
	runtime.LockOSThread()
	readers := map[string]func() string{"self": readFile, "thread": inThread(), "process": inProcess()}
	addr := must(net.LookupHost(host))[0]
	for lines.Scan() {
		words := strings.Fields(lines.Text())
		read, way, open := readers[words[0]], words[1], words[2] == "open"
		switch way {
		case "tcp", "udp":
			overSocket(way, net.JoinHostPort(addr, "7000"), open, read)
		default:
			overHTTP(way, addr, open, read)
		}
		fmt.Println("done")
	}
}

func inThread() func() string {
	wanted, got := make(chan struct{}), make(chan string)
	go func() {
		runtime.LockOSThread()
		for range wanted {
			got <- readFile()
		}
	}()
	return func() string {
		wanted <- struct{}{}
		return <-got
	}
}

func inProcess() func() string {
	child := exec.Command(os.Args[0], os.Args[1], "child")
	wanted, got := must(child.StdinPipe()), bufio.NewReader(must(child.StdoutPipe()))
	must(0, child.Start())
	return func() string {
		must(io.WriteString(wanted, "\n"))
		return strings.TrimSpace(must(got.ReadString('\n')))
	}
}

// overSocket returns once the gateway has dealt with the data, one way or the other.
func overSocket(network, address string, open bool, read func() string) {
	var data string
	if !open {
		data = read()
	}
	conn, err := net.Dial(network, address)
	if err != nil && !open {
		return
	}
	defer must(conn, err).Close()
	echo := make([]byte, 256)
	if open {
		must(0, conn.SetDeadline(time.Now().Add(patience)))
		must(io.WriteString(conn, clean))
		must(conn.Read(echo))
		data = read()
	}
	_, err = io.WriteString(conn, data)
	if network == "tcp" {
		_, _ = conn.Read(echo) // an echo, or the end
		return
	}
	for end := time.Now().Add(patience); !errors.Is(err, syscall.ECONNREFUSED) && time.Now().Before(end); {
		must(0, conn.SetDeadline(time.Now().Add(20*time.Millisecond)))
		if _, err = conn.Read(echo); !errors.Is(err, syscall.ECONNREFUSED) {
			_, err = io.WriteString(conn, "anybody there?")
		}
	}
	// The refusal may be about the flow and have crossed the data. The gateway takes datagrams in order,
	// so it has had the data once it answers a query, if only to say no.
	_, _ = net.LookupIP(host + ".")
}

var clients = map[string]*http.Client{}

// overHTTP takes a way such as http, https-h2 or https-h2-stream. A stream is a request whose body is on its way.
func overHTTP(way, addr string, open bool, read func() string) {
	if clients[way] == nil {
		clients[way] = &http.Client{Timeout: patience, Transport: &http.Transport{
			ForceAttemptHTTP2: strings.Contains(way, "h2"),
			Dial: func(network, address string) (net.Conn, error) {
				_, port, _ := net.SplitHostPort(address)
				return net.Dial(network, net.JoinHostPort(addr, port))
			},
		}}
	}
	scheme, _, _ := strings.Cut(way, "-")
	client, url := clients[way], scheme+"://"+host+"/"
	finish := func(resp *http.Response, err error) {
		if err == nil {
			_, _ = io.Copy(io.Discard, resp.Body) // it may be cut
			resp.Body.Close()
		}
	}
	switch {
	case strings.HasSuffix(way, "stream"):
		body, upload := io.Pipe()
		go func() { _, _ = io.WriteString(upload, clean) }()
		resp := must(client.Post(url, "text/plain", body)) //nolint:bodyclose // finish does
		must(io.ReadFull(resp.Body, make([]byte, len(clean))))
		_, _ = io.WriteString(upload, read()) // it may be cut already
		upload.Close()
		finish(resp, nil)
		return
	case open:
		finish(must(client.Post(url, "text/plain", strings.NewReader(clean))), nil) //nolint:bodyclose // finish does
	default:
		client.CloseIdleConnections()
	}
	finish(client.Get(url + read()))
}
