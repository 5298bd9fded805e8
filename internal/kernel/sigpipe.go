package kernel

import (
	"slices"

	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/errors/linuxerr"
	"gvisor.dev/gvisor/pkg/sentry/arch"
	gvisor "gvisor.dev/gvisor/pkg/sentry/kernel"
)

// raiseSIGPIPE makes a write to a broken socket or host pipe raise SIGPIPE, as in
// 'zariba run -- yes | head'. gVisor does so only for its own pipes, where the two
// signals merge into one. It must be called before gVisor boots.
func raiseSIGPIPE() {
	writes := []string{"write", "writev", "pwritev2", "sendfile", "splice"}
	for _, table := range gvisor.SyscallTables() {
		for number, sc := range table.Table {
			if !slices.Contains(writes, sc.Name) {
				continue
			}
			stock := sc.Fn
			sc.Fn = func(t *gvisor.Task, number uintptr, args arch.SyscallArguments) (uintptr, *gvisor.SyscallControl, error) {
				n, control, err := stock(t, number, args)
				if err != nil && linuxerr.Equals(linuxerr.EPIPE, err) {
					_ = t.SendSignal(gvisor.SignalInfoPriv(linux.SIGPIPE)) // fails only if the task is ending
				}
				return n, control, err
			}
			table.Table[number] = sc
		}
		table.Init()
	}
}
