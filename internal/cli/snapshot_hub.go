package cli

import (
	"context"
	"time"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/client"
	"github.com/zariba-sandbox/zariba/internal/plain"
)

// hubSnapshots are those of the sandboxes that a hub hosts.
type hubSnapshots struct{ *client.Hub }

// hubSnapshot is what --format json prints of one.
type hubSnapshot struct {
	Name         string    `json:"name"`
	ID           string    `json:"id"`
	Sandbox      string    `json:"sandbox"`
	Group        string    `json:"group,omitempty"`
	Seq          uint64    `json:"seq"`
	Time         time.Time `json:"time"`
	Size         int64     `json:"size"`
	Command      []string  `json:"command,omitempty"`
	Restrictions []string  `json:"restrictions,omitempty"`
	Error        string    `json:"error,omitempty"`
}

func (s hubSnapshots) list(ctx context.Context) (rows []snapshotRow, _ error) {
	response, err := askHub(ctx, s.Hub, s.Sandboxes.ListSnapshots, new(zaribav1.ListSnapshotsRequest))
	for _, i := range response.GetSnapshots() {
		e := hubSnapshot{i.GetName(), i.GetId(), i.GetSandbox(), i.GetGroup(), i.GetSeq(), i.GetTaken().AsTime(), i.GetSize(), i.GetCommand(), i.GetRestrictions(), i.GetError()}
		of := e.Sandbox
		if e.Group != "" {
			of = "group " + e.Group
		}
		rows = append(rows, snapshotRow{
			json: e, name: e.Name, of: of, fault: e.Error, taken: e.Time, size: e.Size, command: e.Command,
			restores: append([]string{"memory and files"}, e.Restrictions...),
		})
	}
	return rows, err
}

func (s hubSnapshots) remove(ctx context.Context, name string) error {
	_, err := askHub(ctx, s.Hub, s.Sandboxes.RemoveSnapshot, &zaribav1.RemoveSnapshotRequest{Name: plain.Valid(name)})
	return err
}

// snapshot leaves that of a sandbox which the hub does not host on the sandbox's own machine.
func (t *hubTarget) snapshot(ctx context.Context, request *zaribav1.SnapshotRequest) (_ *zaribav1.SnapshotResponse, where string, _ error) {
	if !t.info.GetHosted() {
		saved, err := snapshotByWarden(ctx, t, request)
		return saved, " on " + plain.Word(t.info.GetNode()), err
	}
	response, err := t.Sandboxes.TakeSnapshot(ctx, &zaribav1.TakeSnapshotRequest{Sandbox: t.id, Name: request.GetName(), Replace: request.GetReplace()})
	saved := response.GetSnapshot()
	return &zaribav1.SnapshotResponse{Size: uint64(saved.GetSize()), Pause: saved.GetPause()}, " on the hub", explainHub(t.Hub, err)
}
