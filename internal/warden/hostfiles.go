package warden

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
	"github.com/zariba-sandbox/zariba/internal/view"
)

// hostFiles are the files that a snapshot's processes have and that it does not hold, as the sandbox can only read them.
// One that is merely open has the zero stamp, and only has to exist.
type hostFiles map[string]fileStamp

type fileStamp struct{ Size, Modified int64 }

// stampHostFiles fails if a process has a file that no restore could give it again.
func stampHostFiles(v *view.View, inUse map[string]byte, started time.Time) (hostFiles, error) {
	files := hostFiles{}
	for _, name := range slices.Sorted(maps.Keys(inUse)) {
		var st unix.Stat_t
		source, shared := v.ReadOnlySource(name)
		switch use, found := inUse[name], source != "" && unix.Stat(source, &st) == nil; {
		case name == plan.InitPath: // the build stands for it
		case use == plan.UseLost, found && !shared && use != plan.UseOpen && st.Ctim.Nano() > started.UnixNano():
			return nil, hinted{fmt.Errorf("the host has removed or replaced %s, which a process still has open or mapped", name), "end that process, and take the snapshot again"}
		case found && use == plan.UseOpen:
			files[source] = fileStamp{}
		case found:
			files[source] = fileStamp{st.Size, st.Mtim.Nano()}
		}
	}
	return files, nil
}

// changed returns one that is no longer as it was, or "".
func (files hostFiles) changed() string {
	for _, name := range slices.Sorted(maps.Keys(files)) {
		var st unix.Stat_t
		if was := files[name]; unix.Stat(name, &st) != nil || was != (fileStamp{}) && was != (fileStamp{st.Size, st.Mtim.Nano()}) {
			return name
		}
	}
	return ""
}
