package launch

import (
	"encoding/json"
	"os"
	"os/exec"

	"github.com/zariba-sandbox/zariba/internal/group"
)

// startMember is startWith for the member of a group, whose last input stays open as its lifeline.
func startMember(cmd *exec.Cmd, spec *Spec, inputs ...[]byte) error {
	theirs, ours, err := os.Pipe()
	if err != nil {
		return err
	}
	defer theirs.Close()
	spec.Lifelines.Add(ours)
	go func() { _ = json.NewEncoder(ours).Encode(spec.Member) }() // the program says what it lacks
	cmd.ExtraFiles = []*os.File{theirs}
	return startWith(cmd, inputs...)
}

// Groups implements Launcher.
func (l *Local) Groups(tenant string) (groups, snapshots *group.Store, _ error) {
	store, err := l.store(tenant)
	if err != nil {
		return nil, nil, err
	}
	snapshots, err = group.OpenSnapshots(store)
	return group.OpenStore(store), snapshots, err
}

// Output implements Launcher.
func (l *Local) Output(tenant, id string) string {
	store, err := l.store(tenant)
	if err != nil {
		return ""
	}
	return group.LastOutput(store.Dir(id))
}
