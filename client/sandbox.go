package client

import (
	"context"
	"errors"
	"io/fs"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
)

const (
	// writeChunk is how much of a file goes into one call.
	writeChunk = 2 << 20
	maxFile    = 1 << 30
)

var errTooLarge = errors.New("it is too large")

// Sandbox is a handle on one sandbox of a hub. It holds no connection, and is safe for concurrent use.
// Errors from the hub are *connect.Error, whose code says what kind they are.
type Sandbox struct {
	// ID is its id, or the name that Hub.Sandbox was given.
	ID string
	// Created is the hub's answer, if the handle comes from Create or Fork.
	Created *zaribav1.CreateResponse

	hub *Hub
}

// Sandbox returns a handle on a sandbox that is there already, by its id or its name.
func (h *Hub) Sandbox(name string) *Sandbox { return &Sandbox{ID: name, hub: h} }

// Create has the hub start a sandbox, or take one from a pool. It runs until Stop or its expiry, whatever becomes of ctx.
func (h *Hub) Create(ctx context.Context, request *zaribav1.CreateRequest) (*Sandbox, error) {
	return h.created(h.Sandboxes.Create(ctx, request))
}

func (h *Hub) created(response *zaribav1.CreateResponse, err error) (*Sandbox, error) {
	if err != nil {
		return nil, err
	}
	return &Sandbox{ID: response.GetSandbox().GetId(), Created: response, hub: h}, nil
}

// Result is how a command has ended, with the first 16 MiB of each of its streams.
type Result struct {
	// Status is the command's own, 128+N for signal N, or 124 to 127 as for `zariba run`.
	Status         int
	Stdout, Stderr []byte
	// Error says why it did not start, or that it timed out.
	Error     string
	Truncated bool
}

// Run runs a command to its end. A status other than 0 is no error. If ctx ends first, the command is killed with all that it has started.
func (s *Sandbox) Run(ctx context.Context, command ...string) (*Result, error) {
	r, err := s.hub.Sandboxes.Run(ctx, &zaribav1.RunRequest{Sandbox: s.ID, Command: command, Binary: true, MaxOutput: 16 << 20})
	if err != nil {
		return nil, err
	}
	return &Result{Status: int(r.GetStatus()), Stdout: r.GetStdoutBytes(), Stderr: r.GetStderrBytes(), Error: r.GetError(), Truncated: r.GetTruncated()}, nil
}

// Shell is Run with a script for /bin/sh.
func (s *Sandbox) Shell(ctx context.Context, script string) (*Result, error) {
	return s.Run(ctx, "/bin/sh", "-c", script)
}

// Exec runs a command with streams of any length, a terminal, or any other setting.
func (s *Sandbox) Exec(ctx context.Context, c *Command) (*zaribav1.ExecEnd, error) {
	return Exec(ctx, s.hub.Warden(s.ID), c)
}

// ReadFile returns the whole of a file. The workload chooses its size, so it fails beyond 1 GiB.
func (s *Sandbox) ReadFile(ctx context.Context, path string) (content []byte, _ error) {
	for {
		r, err := s.hub.Sandboxes.ReadFile(ctx, &zaribav1.ReadFileRequest{Sandbox: s.ID, Path: path, Offset: int64(len(content))})
		if err != nil {
			return nil, err
		}
		if content = append(content, r.GetContent()...); !r.GetMore() {
			return content, nil
		} else if len(content) >= maxFile {
			return nil, &fs.PathError{Op: "read", Path: path, Err: errTooLarge}
		}
	}
}

// WriteFile writes a file in place, and makes the folders that lead to it. With a mode of 0, a file keeps its own.
func (s *Sandbox) WriteFile(ctx context.Context, path string, content []byte, mode fs.FileMode) error {
	for request := (&zaribav1.WriteFileRequest{Sandbox: s.ID, Path: path}); ; request.Append = true {
		n := min(len(content), writeChunk)
		if request.Content, content = content[:n], content[n:]; len(content) == 0 {
			request.Mode = uint32(mode.Perm()) // last, as it may forbid writing
		}
		if _, err := s.hub.Sandboxes.WriteFile(ctx, request); err != nil || len(content) == 0 {
			return err
		}
	}
}

// ListFiles describes what is in a folder, by name. It fails if that is more than 50,000 entries.
func (s *Sandbox) ListFiles(ctx context.Context, path string) ([]*zaribav1.FileInfo, error) {
	r, err := s.hub.Sandboxes.ListFiles(ctx, &zaribav1.ListFilesRequest{Sandbox: s.ID, Path: path})
	if r.GetTruncated() {
		err = &fs.PathError{Op: "list", Path: path, Err: errTooLarge}
	}
	return r.GetFiles(), err
}

// Remove removes a file, or a folder with all that is in it.
func (s *Sandbox) Remove(ctx context.Context, path string) error {
	_, err := s.hub.Sandboxes.RemoveFile(ctx, &zaribav1.RemoveFileRequest{Sandbox: s.ID, Path: path, Recursive: true})
	return err
}

// Snapshot saves the sandbox's memory and files under a name that no snapshot of the tenant's has.
func (s *Sandbox) Snapshot(ctx context.Context, name string) (*zaribav1.SnapshotInfo, error) {
	r, err := s.hub.Sandboxes.TakeSnapshot(ctx, &zaribav1.TakeSnapshotRequest{Sandbox: s.ID, Name: name})
	return r.GetSnapshot(), err
}

// Fork makes a copy of the sandbox, whose processes run on from where they are. Its name may be empty.
func (s *Sandbox) Fork(ctx context.Context, name string) (*Sandbox, error) {
	r, err := s.hub.Sandboxes.Fork(ctx, &zaribav1.ForkRequest{Sandbox: s.ID, Name: name})
	return s.hub.created(r.GetCreated(), err)
}

// Extend has the sandbox expire after d from now.
func (s *Sandbox) Extend(ctx context.Context, d time.Duration) error {
	_, err := s.hub.Sandboxes.Extend(ctx, &zaribav1.ExtendRequest{Sandbox: s.ID, ExpiresIn: durationpb.New(d)})
	return err
}

// Stop returns when the sandbox has ended. It may be called again.
func (s *Sandbox) Stop(ctx context.Context) error {
	_, err := s.hub.Sandboxes.StopSandbox(ctx, &zaribav1.StopSandboxRequest{Sandbox: s.ID})
	return err
}
