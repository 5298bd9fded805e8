package main

import (
	"fmt"
	"os"
	"strings"
)

// child runs an empty command in one child after another. The parent's own start is spread over them.
func (r *rig) child() measurement {
	const children = 20
	policy := r.dir + "/delegation.yaml"
	return measurement{
		name: "start and end of a child", unit: "ms", rounds: 7,
		prepare: func() error { return os.WriteFile(policy, []byte("version: 1\ndelegation: {depth: 1}\n"), 0o600) },
		zariba: func() (float64, error) {
			printed, took, err := r.zariba("run", "--policy="+policy, "--", "/bin/sh", "-ec", strings.Repeat("/.zariba/init run -n /bin/echo\n", children))
			if err == nil && printed != strings.Repeat("\n", children) {
				err = fmt.Errorf("the children printed %q", printed)
			}
			return milliseconds("", took/children, err)
		},
		baselines: []baseline{{name: "a cold run", run: func() (float64, error) { return milliseconds(r.zariba("run", "--", "/bin/echo")) }}},
	}
}
