package main

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
)

const (
	// swarmVar sets another number of sandboxes, and trialsVar of trials.
	swarmVar  = "ZARIBA_BENCH_SANDBOXES"
	trialsVar = "ZARIBA_BENCH_TRIALS"
	// lull lets each warden write out its log, so that no step pays for the one before.
	lull = 700 * time.Millisecond
	// standing blocks of earlier trials stay in force: as many as the default cap lets findings make.
	standing = 30
	// fleetResponses differs from the defaults in two things. The caps have room for every trial. And those that wait on
	// a trial's host, which is how their cut is seen from outside, do not yet count as relying on it.
	fleetResponses = "version: 1\nper_hour: {tenant: 500, sandbox: 500}\nrely_after: 1h\n"
)

// swarm is a hub's sandboxes, each a shell, and a server at which they all wait for an answer.
type swarm struct {
	*rig
	hub          *benchHub
	size, trials int
	trial        int
	port         int
	shells       []shell
	arrived      chan struct{}
	cut          chan time.Time
	firsts       []float64
	end          []func()
}

type shell struct {
	in  io.WriteCloser
	out *bufio.Reader
}

func numberFrom(variable string, otherwise int) int {
	n, _ := strconv.Atoi(os.Getenv(variable)) // 0 if it is not set
	return cmp.Or(n, otherwise)
}

// fleet times the whole loop: one sandbox sends what looks like a credential to a host, its warden raises a finding,
// the hub blocks the host, and every other warden closes the request that its sandbox has open there.
func (r *rig) fleet() measurement {
	s := &swarm{rig: r, size: max(2, numberFrom(swarmVar, 100)), trials: min(400, numberFrom(trialsVar, 20))}
	return measurement{
		name: fmt.Sprintf("fleet block, last of %d", s.size), unit: "ms", rounds: s.trials, tail: true, needs: []string{"bash"}, anyUser: true,
		prepare: s.start, zariba: s.run,
		baselines: []baseline{{name: "runsc cold start", atMost: 1, run: func() (float64, error) {
			time.Sleep(lull)
			return milliseconds(r.runsc("", "true"))
		}}},
		remark: func() string {
			defer s.stop()
			return fmt.Sprintf("%d trials; the first sandbox was cut off after a median of %.0f ms", s.trials, quantile(s.firsts, 2))
		},
	}
}

func (s *swarm) stop() {
	for _, sh := range s.shells {
		sh.in.Close()
	}
	for _, end := range slices.Backward(s.end) {
		end()
	}
	s.shells, s.end = nil, nil
}

func trialHost(n int) string { return fmt.Sprintf("trial%d.example.test", n) }

func (s *swarm) start() error {
	hub, err := s.startHub()
	if err != nil {
		return err
	}
	s.hub, s.end, s.cleanUps = hub, append(s.end, hub.stop), slices.Insert(s.cleanUps, 0, s.stop)
	if _, err := hub.Loop.SetResponses(context.Background(), &zaribav1.SetResponsesRequest{Text: fleetResponses}); err != nil {
		return err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	s.port, s.arrived, s.cut = listener.Addr().(*net.TCPAddr).Port, make(chan struct{}, s.size), make(chan time.Time, s.size)
	server := &http.Server{Handler: http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/wait" {
			s.arrived <- struct{}{}
			<-r.Context().Done()
			s.cut <- time.Now()
		}
	})}
	go func() { _ = server.Serve(listener) }() // until Close
	s.end = append(s.end, func() { server.Close() })
	policy := fmt.Sprintf("version: 1\nnetwork:\n  allow: [{host: '*.example.test', port: %d}]\n  hosts:\n", s.port)
	for n := range s.trials + 1 {
		policy += "    " + trialHost(n) + ": 127.0.0.1\n"
	}
	if err := os.WriteFile(s.dir+"/fleet.yaml", []byte(policy), 0o644); err != nil {
		return err
	}
	for range s.size {
		if err := s.join(); err != nil {
			return err
		}
	}
	return nil
}

// join starts one more shell, which outlasts patience.
func (s *swarm) join() error {
	like, cancel := s.command(s.dir+"/bin/zariba", "run", "--quiet", "--policy="+s.dir+"/fleet.yaml", "--", "bash")
	cancel()
	cmd := exec.Command(like.Path, like.Args[1:]...)
	var complaints strings.Builder
	cmd.Dir, cmd.Env, cmd.Stderr = like.Dir, append(like.Env, s.hub.env...), &complaints
	in, inErr := cmd.StdinPipe()
	out, outErr := cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr, cmd.Start()); err != nil {
		return err
	}
	sh := shell{in, bufio.NewReader(out)}
	s.shells, s.end = append(s.shells, sh), append(s.end, func() {
		defer time.AfterFunc(time.Minute, func() { _ = cmd.Process.Kill() }).Stop()
		_ = cmd.Wait() // its figures have been taken
	})
	if err := sh.expect("echo up", "up"); err != nil {
		_ = cmd.Wait() // it has said why
		return fmt.Errorf("sandbox %d: %w: %s", len(s.shells), err, &complaints)
	}
	return nil
}

func (sh shell) expect(script, want string) error {
	fmt.Fprintln(sh.in, script)
	line, err := sh.out.ReadString('\n')
	if err == nil && !strings.Contains(line, want) {
		err = fmt.Errorf("%s printed %q", script, line)
	}
	return err
}

// run returns the time from before the act to when the server sees the last request closed.
func (s *swarm) run() (float64, error) {
	host, culprit := trialHost(s.trial), s.shells[s.trial%s.size]
	if s.trial++; s.trial > standing {
		if _, err := s.hub.Loop.Unblock(context.Background(), &zaribav1.UnblockRequest{Target: trialHost(s.trial - standing - 1)}); err != nil {
			return 0, err
		}
	}
	request := func(path string) string {
		return fmt.Sprintf(`exec 3<>/dev/tcp/%s/%d; printf 'GET %s HTTP/1.1\r\nHost: %[1]s:%[2]d\r\nConnection: close\r\n\r\n' >&3`, host, s.port, path)
	}
	others, late := slices.DeleteFunc(slices.Clone(s.shells), func(sh shell) bool { return sh == culprit }), time.After(time.Minute)
	for _, sh := range others {
		fmt.Fprintln(sh.in, request("/wait"))
		select {
		case <-s.arrived:
		case <-late:
			return 0, errors.New("a sandbox has not reached " + host)
		}
	}
	time.Sleep(lull)
	act := time.Now()
	fmt.Fprintln(culprit.in, request("/AKIA"+"DUMMYQ7DUMMYZ3KW"))
	var cuts []float64
	for range others {
		select {
		case at := <-s.cut:
			cuts = append(cuts, at.Sub(act).Seconds()*1000)
		case <-late:
			return 0, fmt.Errorf("only %d sandboxes were cut off from %s", len(cuts), host)
		}
	}
	if s.firsts = append(s.firsts, slices.Min(cuts)); slices.Min(cuts) < 0 {
		return 0, errors.New("a request ended before the act")
	}
	for _, sh := range others {
		if err := sh.expect(`read -r -t 30 -N 4096 answer <&3; exec 3<&-; echo $answer`, host+" is blocked for the fleet"); err != nil {
			return 0, err
		}
	}
	return slices.Max(cuts), nil
}
