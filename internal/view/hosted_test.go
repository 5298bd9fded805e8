package view

import (
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
	"github.com/zariba-sandbox/zariba/internal/policy"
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
