package view

import (
	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// Hosted describes a sandbox that runs for somebody who is not the host's user. It gets nothing of the host
// on account of its command, and its workspace is an empty folder in the overlay.
type Hosted struct {
	// Hide lists what the host keeps out of the view, should it lie among the system's folders.
	Hide []string
}

func (b *builder) addOwnWorkspace() {
	if b.Policy.Files.Workspace != policy.WorkspaceNone {
		b.Generated = append(b.Generated, plan.File{Path: b.Workspace, Folder: true})
	}
}

// hasWorkspace reports whether the sandbox has a folder at Workspace, once the shares are known.
func (b *builder) hasWorkspace() bool {
	return b.shareOf(b.Workspace) != nil || b.Hosted != nil && b.Policy.Files.Workspace != policy.WorkspaceNone
}
