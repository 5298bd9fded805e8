package launch

import (
	"bytes"
	"encoding/json"
	"io"
	"os"
	"os/exec"
	"sync"

	"github.com/zariba-sandbox/zariba/internal/group"
	"github.com/zariba-sandbox/zariba/internal/output"
)

// Lifelines keep the wardens of a group's start waiting. When they are cut, or the hub has died, those of a start that is not committed end.
type Lifelines struct {
	mu    sync.Mutex
	lines []io.Closer
	cut   bool
}

// Add takes over a line.
func (l *Lifelines) Add(line io.Closer) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.cut {
		line.Close()
	} else {
		l.lines = append(l.lines, line)
	}
}

// Cut closes the lines, and each that is added later.
func (l *Lifelines) Cut() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, line := range l.lines {
		line.Close()
	}
	l.lines, l.cut = nil, true
}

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
func (l *Local) Output(tenant, id string) (text string) {
	store, err := l.store(tenant)
	if err != nil {
		return ""
	}
	readers, err := output.Open(store.Dir(id))
	if err != nil {
		return ""
	}
	for _, reader := range readers {
		defer reader.Close()
		var last group.Tail
		_, _ = reader.CopyNew(&last) // what could be read is shown
		if len(last) > 0 {
			text += string(bytes.TrimSuffix(last, []byte("\n"))) + "\n"
		}
	}
	return text
}
