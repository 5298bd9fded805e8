package cgroup

import (
	"errors"
	"strings"
)

const (
	hintMount    = "mount the cgroup file system, writable, at /sys/fs/cgroup (in a cgroup namespace, mount it afresh)"
	hintV1       = "cgroup v1 needs root and a writable /sys/fs/cgroup, or a cgroup that your user owns"
	hintV2       = "start zariba alone in a cgroup that it may write to, such as a systemd unit with Delegate=yes or a container with a writable cgroup namespace"
	hintUser     = "log in through systemd-logind (not su) or run 'loginctl enable-linger', so that 'systemctl --user' works"
	hintUnit     = "start zariba as the only process of that unit, with Delegate=yes"
	hintDelegate = "have the controller delegated; for a user, put 'Delegate=cpu memory pids' under [Service] with 'sudo systemctl edit user@.service' and log in again"
	hintSwap     = "boot with swapaccount=1 or turn swap off"
	hintRealtime = "start zariba under the ordinary scheduler, as with 'chrt --other 0 zariba'"
)

// limitError says why the host cannot enforce a limit.
type limitError struct {
	controllers []string // each is named like its field under limits
	cause       error
	fix         string
}

func (e *limitError) Error() string {
	return "cannot enforce " + e.fields() + ": " + e.cause.Error()
}

func (e *limitError) Unwrap() error { return e.cause }

// Hint gives the next thing to try.
func (e *limitError) Hint() string {
	return e.fix + "; or take " + e.fields() + " out of the policy"
}

func (e *limitError) fields() string {
	return "limits." + strings.Join(e.controllers, " and limits.")
}

// refuse blames cause on the limits of controllers, unless it has been blamed already.
func refuse(cause error, fix string, controllers ...string) error {
	if known := (*limitError)(nil); errors.As(cause, &known) {
		return cause
	}
	return &limitError{controllers: controllers, cause: cause, fix: fix}
}
