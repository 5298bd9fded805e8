package cli

import (
	"fmt"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/group"
	"github.com/zariba-sandbox/zariba/internal/peer"
	"github.com/zariba-sandbox/zariba/internal/state"
)

func TestRemovingAMemberDoesNotMendItsGroup(t *testing.T) {
	record := &state.Record{Labels: map[string]string{group.StartLabel: "start", peer.ServiceLabel: "web"}}
	running := []target{&localTarget{found: runningListing(record)}}
	for _, c := range []struct {
		condition group.Condition
		ended     []string
		want      string
	}{
		{group.Started, nil, "degraded"},
		{group.Completed, nil, "running"},
		{group.Started, []string{"db"}, "running"},
	} {
		plan := &group.Plan{Services: []*group.Service{{Name: "web", Needs: []group.Need{{Service: "db", Condition: c.condition}}}, {Name: "db"}}}
		if got := listGroup(&group.Start{ID: "start", Record: group.Record{Plan: plan, Ended: c.ended}}, running).State; got != c.want {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}

func TestALargeGroupsRowShowsItsIsolatedMember(t *testing.T) {
	row := groupListing{Name: "big", State: "running"}
	for i := range 40 {
		row.Members = append(row.Members, memberListing{Service: fmt.Sprint("s", i), State: "running"})
	}
	row.Members[39].Restrictions = []string{"isolated"}
	var table strings.Builder
	if err := writeGroups(&table, []groupListing{row}); err != nil || !strings.Contains(table.String(), "s39 (running,isolated), s0, s1") {
		t.Errorf("got %q, %v", &table, err)
	}
}
