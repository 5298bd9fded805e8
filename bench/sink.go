package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"google.golang.org/protobuf/proto"
	pb "gvisor.dev/gvisor/pkg/sentry/seccheck/points/points_go_proto"
	"gvisor.dev/gvisor/pkg/sentry/seccheck/sinks/remote/wire"
)

// remoteSink returns how many thousand events a second stock runsc delivers through its remote sink
// while a program does nothing but open a file. As in Zariba, each open is one event that names
// its time, process and path. The receiver only counts them.
func (r *rig) remoteSink() (float64, error) {
	socket := r.dir + "/sink"
	listener, err := net.Listen("unixpacket", socket)
	if err != nil {
		return 0, err
	}
	defer listener.Close()
	type object = map[string]any
	config, err := json.Marshal(object{"trace_session": object{
		"name":   "Default",
		"points": []object{{"name": "syscall/openat/enter", "context_fields": []string{"time", "group_id", "process_name"}}},
		// With retries it drops nothing, as Zariba does not.
		"sinks": []object{{"name": "remote", "config": object{"endpoint": socket, "retries": 100}}},
	}})
	if err := errors.Join(err, os.WriteFile(r.dir+"/trace.json", config, 0o644)); err != nil {
		return 0, err
	}
	var received int
	var took time.Duration
	done := make(chan error, 1)
	go func() {
		var err error
		received, took, err = receive(listener)
		done <- err
	}()
	output, _, err := r.runscWith([]string{"--pod-init-config=" + r.dir + "/trace.json"}, "", r.dir+"/openloop", "/etc/passwd")
	if err != nil {
		listener.Close() // it may never have connected
	}
	var rate float64
	var opens int
	_, scanErr := fmt.Sscan(output, &rate, &opens)
	if err := errors.Join(err, <-done, scanErr); err != nil {
		return 0, err
	}
	if received < opens {
		return 0, fmt.Errorf("the remote sink delivered %d of %d opens", received, opens)
	}
	return float64(received) / took.Seconds() / 1000, nil
}

// receive counts the messages of one sink, and times them from the first to the last.
func receive(listener net.Listener) (count int, took time.Duration, err error) {
	conn, err := listener.Accept()
	if err != nil {
		return 0, 0, err
	}
	defer conn.Close()
	message := make([]byte, 64<<10)
	_, readErr := conn.Read(message)
	greeting, marshalErr := proto.Marshal(&pb.Handshake{Version: wire.CurrentVersion})
	_, writeErr := conn.Write(greeting)
	if err := errors.Join(readErr, marshalErr, writeErr, conn.SetDeadline(time.Now().Add(patience))); err != nil {
		return 0, 0, err
	}
	var first time.Time
	for ; ; count++ {
		if _, err := conn.Read(message); errors.Is(err, io.EOF) {
			return count, took, nil
		} else if err != nil {
			return 0, 0, err
		}
		if count == 0 {
			first = time.Now()
		}
		took = time.Since(first)
	}
}
