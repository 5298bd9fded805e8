// Package offline moves a program into a user and network namespace of its own, with no route out.
package offline

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// stageVar tells a restarted program how far it has come, and which namespace it must have left.
const stageVar = "ZARIBA_OFFLINE"

var interrupts = []os.Signal{unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT}

// Run calls body in namespaces that have only loopback, where anyone may listen on any port, and
// returns its exit status. It starts the program again to get there, so whatever comes before it
// happens three times. A signal cancels body's context, and the status is then 128+N.
func Run(body func(context.Context) int) (int, error) {
	here, err := os.Readlink("/proc/self/ns/net")
	if err != nil {
		return 0, refusal{err}
	}
	stage, outside, _ := strings.Cut(os.Getenv(stageVar), " ")
	if stage == "" {
		return restart(here)
	}
	if err := check(here, outside); err != nil {
		return 0, refusal{err}
	}
	if stage == "new" {
		return 0, refusal{configure(outside)}
	}
	return interruptible(body), nil
}

type refusal struct{ error }

func (r refusal) Error() string {
	return "cannot enter a private network namespace, so nothing was run: " + r.error.Error()
}

func (refusal) Hint() string { return "'zariba doctor' says how to allow user namespaces" }

func interruptible(body func(context.Context) int) int {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	signals, done := make(chan os.Signal, 1), make(chan int)
	signal.Notify(signals, interrupts...)
	// With a handler, a closed pipe is an error of the write, and body still gets to clean up.
	signal.Notify(make(chan os.Signal, 1), unix.SIGPIPE)
	go func() { done <- body(ctx) }()
	select {
	case status := <-done:
		return status
	case s := <-signals:
		cancel()
		<-done
		return 128 + int(s.(syscall.Signal))
	}
}

func restart(here string) (int, error) {
	self, err := os.Executable()
	if err != nil {
		return 0, refusal{err}
	}
	cmd := exec.Command(self, os.Args[1:]...)
	cmd.Env = append(os.Environ(), stageVar+"=new "+here)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	uid, gid := os.Geteuid(), os.Getegid()
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  unix.CLONE_NEWUSER | unix.CLONE_NEWNET,
		UidMappings: []syscall.SysProcIDMap{{ContainerID: uid, HostID: uid, Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{ContainerID: gid, HostID: gid, Size: 1}},
		AmbientCaps: []uintptr{unix.CAP_NET_ADMIN},
		Pdeathsig:   unix.SIGTERM, // which leaves it time to clean up
	}
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, interrupts...)
	defer signal.Stop(signals)
	runtime.LockOSThread() // the parent-death signal follows this thread
	defer runtime.UnlockOSThread()
	if err := cmd.Start(); err != nil {
		return 0, refusal{err}
	}
	done := make(chan error)
	go func() { done <- cmd.Wait() }()
	for {
		select {
		case s := <-signals:
			_ = cmd.Process.Signal(s) // it may have ended
		case err := <-done:
			if cmd.ProcessState == nil {
				return 0, err
			}
			if status := cmd.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
				return 128 + int(status.Signal()), nil
			}
			return cmd.ProcessState.ExitCode(), nil
		}
	}
}

// check does not take the variable's word for it.
func check(here, outside string) error {
	if !strings.HasPrefix(outside, "net:[") || here == outside {
		return errors.New(stageVar + " is set; unset it")
	}
	return OnlyLoopback()
}

// OnlyLoopback fails if the network namespace has another link that is up.
func OnlyLoopback() error {
	links, err := net.Interfaces()
	if err != nil {
		return err
	}
	for _, link := range links {
		if link.Flags&net.FlagUp != 0 && link.Flags&net.FlagLoopback == 0 {
			return fmt.Errorf("this is not a private namespace: %s is up", link.Name)
		}
	}
	return nil
}

// OpenLoopback raises loopback in a new network namespace, and lets anyone listen on any port there.
func OpenLoopback() error {
	sock, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	lo, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	if err := unix.IoctlIfreq(sock, unix.SIOCGIFFLAGS, lo); err != nil || lo.Uint16()&unix.IFF_UP != 0 {
		return errors.Join(err, errors.New("the namespace is not a new one"))
	}
	lo.SetUint16(unix.IFF_UP)
	if err := unix.IoctlIfreq(sock, unix.SIOCSIFFLAGS, lo); err != nil {
		return fmt.Errorf("raising loopback: %w", err)
	}
	// This setting belongs to the namespace, not to the machine.
	return os.WriteFile("/proc/sys/net/ipv4/ip_unprivileged_port_start", []byte("0"), 0)
}

// configure opens loopback and replaces the program with a copy that has no extra
// capability. It returns only on failure.
func configure(outside string) error {
	if err := OpenLoopback(); err != nil {
		return err
	}
	runtime.LockOSThread() // capabilities and the parent-death signal are a thread's, and this one execs
	self, err := os.Executable()
	if err = errors.Join(err,
		unix.Prctl(unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0),
		unix.Prctl(unix.PR_SET_PDEATHSIG, uintptr(unix.SIGTERM), 0, 0, 0),
		os.Setenv(stageVar, "ready "+outside),
	); err != nil {
		return err
	}
	return unix.Exec(self, os.Args, os.Environ())
}
