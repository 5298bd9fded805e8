package hosting

import (
	"testing"

	"connectrpc.com/connect"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/hub/hosting/launch"
)

type twoSnapshots struct{ launch.Launcher }

func (twoSnapshots) Snapshots(string) ([]*zaribav1.SnapshotInfo, error) {
	return []*zaribav1.SnapshotInfo{{Name: "bare"}, {Name: "imaged", Image: "python"}}, nil
}

func TestAForkNeedsAnImageWhereTheHubRequiresOne(t *testing.T) {
	for _, required := range []bool{false, true} {
		h := &Host{Options: Options{Config: Config{RequireImage: required}, Launcher: twoSnapshots{}}}
		for _, name := range []string{"bare", "imaged"} {
			err := h.checkForkImage(&plan{Spec: launch.Spec{Snapshot: name}})
			if refused := required && name == "bare"; refused != (err != nil) || refused && connect.CodeOf(err) != connect.CodePermissionDenied {
				t.Errorf("%s, required %v: %v", name, required, err)
			}
		}
	}
}
