package kernel

import (
	"gvisor.dev/gvisor/pkg/abi/linux"
	gvisor "gvisor.dev/gvisor/pkg/sentry/kernel"
	"gvisor.dev/gvisor/pkg/sentry/kernel/auth"
)

// letPingStart changes pid 1, before there is any workload, so that a program that is marked
// with CAP_NET_RAW starts without it. Distributions mark ping so, and execve refuses a mark
// that lies outside the bounding set. Under no_new_privs, which containerSpec sets and nothing
// can clear, no process gains the capability, and ping uses a ping socket.
func letPingStart(t *gvisor.Task) {
	for _, thread := range t.PIDNamespace().Tasks() {
		if thread.GetNoNewPrivs() {
			thread.Credentials().BoundingCaps |= auth.CapabilitySetOf(linux.CAP_NET_RAW)
		}
	}
}
