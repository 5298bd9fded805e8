package view

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/policy/access"
)

func TestAHostedWorkspaceNeverShowsTheHostsFolderOfThatName(t *testing.T) {
	workspace := policy.Resolve(t.TempDir())
	b := &builder{Request: &Request{Workspace: workspace, State: "/nowhere", Hosted: new(Hosted)}, entries: map[string]plan.Entry{}}
	if err := b.share(workspace, false); err == nil || !strings.Contains(err.Error(), "not the host's") {
		t.Errorf("the workspace: %v", err)
	}
	if err := b.share(t.TempDir(), false); err != nil || len(b.Shares) != 1 {
		t.Errorf("another folder: %v", err)
	}
}

func TestNoShareStartsInsideWhatTheHubHides(t *testing.T) {
	data := policy.Resolve(t.TempDir())
	hub := data + "/hub"
	for source, refused := range map[string]bool{
		hub: true, hub + "/admin.token": true, hub + "/hosted/blue": true,
		data: false, hub + "-not": false, hub + "/hosted/red/caches/1": false,
	} {
		v := &View{View: plan.View{Shares: []plan.Share{{Path: source, Source: source}}}}
		err := v.KeepOut(&Hosted{Hide: []string{hub}}, hub+"/hosted/red")
		if refused != (err != nil) || refused && !strings.Contains(err.Error(), "the hub's own") {
			t.Errorf("%s: %v", source, err)
		}
	}
}

func TestASnapshotsViewHidesWhatTheHubHidesNow(t *testing.T) {
	system, elsewhere := policy.Resolve(t.TempDir()), policy.Resolve(t.TempDir())
	lake, later := system+"/lake", system+"/later.key"
	if err := os.Mkdir(lake, 0o700); err != nil {
		t.Fatal(err)
	}
	v := &View{View: plan.View{Root: []plan.Entry{{Path: system, Source: system}}}}
	for range 2 { // as in a fork of a fork
		if err := v.KeepOut(&Hosted{Hide: []string{lake, later, elsewhere + "/key"}}, "/nowhere"); err != nil {
			t.Fatal(err)
		}
	}
	want := []access.FileRule{
		{ID: HiddenRule, Pattern: access.Literal(lake), Effect: access.Denied},
		{ID: HiddenRule, Pattern: access.Literal(later), Effect: access.Denied},
	}
	if !slices.Equal(v.Hidden, []string{lake}) || !slices.Equal(v.Files.Rules, want) {
		t.Errorf("hidden: %q; rules: %v", v.Hidden, v.Files.Rules)
	}
}
