package warden

import (
	"context"
	"slices"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/policy/access"
	"github.com/zariba-sandbox/zariba/internal/view"
)

func (a *api) Describe(context.Context, *zaribav1.DescribeRequest) (*zaribav1.DescribeResponse, error) {
	if _, err := a.order(func(*supervision) error { return nil }); err != nil { // which waits for the view
		return nil, err
	}
	protected := a.view.Files
	protected.Rules = slices.Clone(protected.Rules)
	for _, p := range a.view.Hidden {
		if p != a.Workspace {
			protected.Rules = append(protected.Rules, access.FileRule{ID: view.HiddenRule, Pattern: access.Literal(p), Effect: access.Denied})
		}
	}
	return &zaribav1.DescribeResponse{Writable: asBytes(a.writableFolders()), Protected: fileRules(protected), Sensitive: fileRules(a.Policy.Files.Sensitive)}, nil
}

func (w *warden) writableFolders() []string {
	if w.Policy.Files.Workspace == policy.WorkspaceWrite && w.Hosted == nil {
		return append(slices.Clone(w.Policy.Files.Write), w.Workspace)
	}
	return w.Policy.Files.Write
}

func fileRules(rules access.FileRules) *zaribav1.FileRules {
	message := &zaribav1.FileRules{Except: asBytes(rules.Except), Harmless: asBytes(rules.Harmless)}
	for _, r := range rules.Rules {
		message.Rules = append(message.Rules, &zaribav1.FileRule{
			Id: []byte(r.ID), Pattern: []byte(r.Pattern), ReadOnly: r.Effect == access.ReadOnly, Builtin: r.Builtin, FilesOnly: r.FilesOnly,
		})
	}
	return message
}

func asBytes(paths []string) (all [][]byte) {
	for _, p := range paths {
		all = append(all, []byte(p))
	}
	return all
}
