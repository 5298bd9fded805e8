package main

import (
	"fmt"
	"os"
	"strings"
)

// peerRange has a server that counts what it is sent.
const peerRange = `services:
  client: {command: [sleep, "600"]}
  server:
    command: [socat, -b65536, "TCP-LISTEN:7000,fork", "EXEC:wc -c,nofork"]
    healthcheck: {test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/7000"], interval: 1h, start_period: 1m, start_interval: 100ms}
`

// peers sends to that server from the other member, through both wardens, and from within its own sandbox.
func (r *rig) peers() measurement {
	const megabytes = 200
	from := func(service string) func() (float64, error) {
		return func() (float64, error) {
			printed, took, err := r.zariba("exec", "peers/"+service, "--", "socat", "-b65536", "-t60", fmt.Sprintf("OPEN:/dev/zero,readbytes=%d000000!!STDOUT", megabytes), "TCP:server:7000")
			if err == nil && strings.TrimSpace(printed) != fmt.Sprint(megabytes, "000000") {
				err = fmt.Errorf("the server has counted %q", printed)
			}
			return megabytes / took.Seconds(), err
		}
	}
	return measurement{
		name: "peer to peer, bulk TCP", unit: "MB/s", rounds: 7, needs: []string{"socat"}, anyUser: true,
		prepare: func() error {
			file := r.dir + "/peers.yaml"
			if err := os.WriteFile(file, []byte(peerRange), 0o600); err != nil {
				return err
			}
			r.cleanUps = append(r.cleanUps, func() { _, _, _ = r.zariba("group", "down", "peers") }) // it may not have started
			_, _, err := r.zariba("group", "up", file, "--name", "peers")
			return err
		},
		zariba:    from("client"),
		baselines: []baseline{{name: "loopback", run: from("server")}},
	}
}
