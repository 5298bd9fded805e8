package main

import (
	"bufio"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
)

// waiting says when it is up, and ends once it has had a line. A restore of it must print that line.
var waiting = []string{"/bin/sh", "-c", `echo up; read line; echo "$line"`}

// restore resumes a shell that was waiting for its input, and lets it end.
func (r *rig) restore() measurement {
	runsc, checkpoint := r.dir+"/bin/runsc", "--image-path="+r.dir+"/checkpoint"
	var saved string
	resume := func(program string, args ...string) (float64, error) {
		printed, took, err := r.runWith(strings.NewReader("resumed\n"), program, args...)
		if err == nil && printed != "resumed\n" {
			err = fmt.Errorf("%s printed %q", program, printed)
		}
		return milliseconds("", took, err)
	}
	return measurement{
		name: "restore of a shell", unit: "ms", rounds: 31,
		prepare: func() error {
			err := r.whileWaiting(r.dir+"/bin/zariba", append([]string{"run", "--name=waiting", "--"}, waiting...), func() (err error) {
				saved, _, err = r.zariba("snapshot", "waiting", "waiting")
				return err
			})
			args, argsErr := r.runscArgs(nil, "", waiting...)
			if err = errors.Join(err, argsErr); err != nil {
				return err
			}
			return r.whileWaiting(runsc, args, func() error {
				_, _, err := r.run(runsc, append(r.runscFlags("none"), "checkpoint", "--leave-running", checkpoint, args[len(args)-1])...)
				return err
			})
		},
		zariba: func() (float64, error) { return resume(r.dir+"/bin/zariba", "run", "--from=waiting") },
		baselines: []baseline{{name: "runsc restore", atMost: 1.2, run: func() (float64, error) {
			args, err := r.runscArgs(nil, "", waiting...)
			if err != nil {
				return 0, err
			}
			at := slices.Index(args, "run")
			return resume(runsc, slices.Replace(args, at, at+1, "restore", checkpoint)...)
		}}},
		remark: func() string { return strings.TrimSpace(saved) },
	}
}

// whileWaiting calls save once a program that runs waiting is up.
func (r *rig) whileWaiting(program string, args []string, save func() error) error {
	cmd, cancel := r.command(program, args...)
	defer cancel()
	cmd.WaitDelay = time.Second
	input, err1 := cmd.StdinPipe()
	output, err2 := cmd.StdoutPipe()
	if err := errors.Join(err1, err2, cmd.Start()); err != nil {
		return err
	}
	_, err := bufio.NewReader(output).ReadString('\n')
	if err == nil {
		err = save()
	}
	return errors.Join(err, input.Close(), cmd.Wait())
}
