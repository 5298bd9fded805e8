package e2e

import (
	"fmt"
	"io"
	"net"
	"testing"
	"time"

	"github.com/zariba-sandbox/zariba/internal/testneed"
)

func TestBytesSentBeforeExitArrive(t *testing.T) {
	testneed.Program(t, "python3")
	const size = 8_000_000
	w := newWorld(t)
	addr := newMockAddress().String()
	listener, err := net.Listen("tcp", addr+":7000")
	w.check(err)
	defer listener.Close()
	received := make(chan string, 1)
	go func() {
		var n int64
		conn, err := listener.Accept()
		if err == nil {
			defer conn.Close()
			for err == nil { // a slow reader, so that every buffer is full at the exit
				var part int64
				part, err = io.CopyN(io.Discard, conn, 64<<10)
				n += part
				time.Sleep(5 * time.Millisecond)
			}
		}
		received <- fmt.Sprint(n, err)
	}()
	w.write("send.py", fmt.Sprintf("import os, socket\ns = socket.create_connection(('sink.test', 7000))\ns.sendall(bytes(%d))\nos._exit(0)\n", size))
	w.sh("python3 send.py", w.policy(fmt.Sprintf("network: {hosts: {sink.test: %s}, allow: [{host: sink.test, port: 7000, protocol: tcp}]}", addr))).exits(0)
	if got, want := <-received, fmt.Sprint(size, io.EOF); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
