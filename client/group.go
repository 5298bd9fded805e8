package client

import (
	"context"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
)

// Group is a handle on one group of a hub. It goes by the group's name, and so outlasts a reset.
type Group struct {
	Name string
	// Created is the hub's answer, if the handle comes from CreateGroup.
	Created *zaribav1.CreateGroupResponse

	hub *Hub
}

// Group returns a handle on a group that is there already.
func (h *Hub) Group(name string) *Group { return &Group{Name: name, hub: h} }

// CreateGroup has the hub start a group, and returns when its health checks pass. If ctx ends first, the start is undone.
func (h *Hub) CreateGroup(ctx context.Context, request *zaribav1.CreateGroupRequest) (*Group, error) {
	response, err := h.Groups.CreateGroup(ctx, request)
	if err != nil {
		return nil, err
	}
	return &Group{Name: response.GetGroup().GetName(), Created: response, hub: h}, nil
}

// Member returns a handle on whichever sandbox is the service's at each call.
func (g *Group) Member(service string) *Sandbox { return g.hub.Sandbox(g.Name + "/" + service) }

// Describe returns the group with its members.
func (g *Group) Describe(ctx context.Context) (*zaribav1.Group, error) {
	r, err := g.hub.Groups.GetGroup(ctx, &zaribav1.GetGroupRequest{Group: g.Name})
	return r.GetGroup(), err
}

// Traffic returns who has talked to whom since the group's last start.
func (g *Group) Traffic(ctx context.Context) (*zaribav1.GetGroupTrafficResponse, error) {
	return g.hub.Groups.GetGroupTraffic(ctx, &zaribav1.GetGroupTrafficRequest{Group: g.Name})
}

// Reset kills the members, and starts them as they first were.
func (g *Group) Reset(ctx context.Context) error {
	_, err := g.hub.Groups.ResetGroup(ctx, &zaribav1.ResetGroupRequest{Group: g.Name})
	return err
}

// Freeze isolates and halts every member.
func (g *Group) Freeze(ctx context.Context) error {
	_, err := g.hub.Groups.FreezeGroup(ctx, &zaribav1.FreezeGroupRequest{Group: g.Name})
	return err
}

// Thaw releases every member, and lets it run on.
func (g *Group) Thaw(ctx context.Context) error {
	_, err := g.hub.Groups.ThawGroup(ctx, &zaribav1.ThawGroupRequest{Group: g.Name})
	return err
}

// Snapshot saves the members' memory and files under a name that no snapshot of the tenant's has.
func (g *Group) Snapshot(ctx context.Context, name string) (*zaribav1.SnapshotInfo, error) {
	r, err := g.hub.Groups.SnapshotGroup(ctx, &zaribav1.SnapshotGroupRequest{Group: g.Name, Name: name})
	return r.GetSnapshot(), err
}

// Remove ends the members, and frees the group's name.
func (g *Group) Remove(ctx context.Context) error {
	_, err := g.hub.Groups.RemoveGroup(ctx, &zaribav1.RemoveGroupRequest{Group: g.Name})
	return err
}
