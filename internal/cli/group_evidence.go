package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/zariba-sandbox/zariba/internal/bundle"
	"github.com/zariba-sandbox/zariba/internal/evidence"
	"github.com/zariba-sandbox/zariba/internal/group"
	"github.com/zariba-sandbox/zariba/internal/peer"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/state"
)

func groupEvidenceCommand() *cobra.Command {
	cmd := namingGroup(evidenceCommand())
	cmd.Use, cmd.Short = "evidence GROUP -o FILE", "Halt a group, and write the evidence of all its sandboxes as one signed file"
	cmd.Long = "Write a signed tar with the bundle of each member and each child, which 'zariba verify' checks.\n" +
		"A running group is left paused and isolated. Of one that is down, it has the last start."
	cmd.Example = "  zariba group evidence range -o case.tar\n  zariba verify case.tar"
	_ = cmd.Flags().MarkHidden("selector") // fails only if there is no such flag
	return cmd
}

// lastStart returns the id of a group's present or last start, its name, the services that it has run if those are known, and where to find them.
func lastStart(ctx context.Context, store *state.Store, name string) (id, called string, services []string, _ site, _ error) {
	start, unknown := group.OpenStore(store).Current(name)
	if unknown == nil {
		return start.ID, name, slices.DeleteFunc(serviceNames(start.Plan), func(s string) bool { return slices.Contains(start.Ended, s) }), localSite{store}, nil
	}
	if hub, err := hubClient(); err != nil {
		return "", "", nil, nil, err
	} else if hub != nil { // several can have the name, and it must mean the one that it does to freeze
		g, err := getHubGroup(ctx, hub, name)
		return g.GetId(), g.GetName(), nil, newHubSite(hub), err
	}
	s := localSite{store}
	targets, err := s.list(ctx, map[string]string{peer.GroupLabel: name})
	for _, t := range targets {
		if id := t.row().Labels[group.StartLabel]; state.IsID(id) {
			return id, name, nil, s, nil
		}
	}
	if err == nil {
		err = unknown
	}
	return "", "", nil, nil, err
}

func (f *evidenceFlags) writeGroup(ctx context.Context, cmd *cobra.Command, name string) (err error) {
	store, err := openStore()
	if err != nil {
		return err
	}
	id, name, services, where, err := lastStart(ctx, store, name)
	if err != nil {
		return err
	}
	list := func() ([]target, error) {
		return where.list(context.WithoutCancel(ctx), map[string]string{peer.GroupLabel: name, group.StartLabel: id})
	}
	targets, err := list()
	if err == nil && len(targets) == 0 {
		err = fmt.Errorf("every sandbox of group %s has been removed", name)
	}
	if err != nil {
		return err
	}
	// The file and the key come first, so that a fault in them halts nothing.
	keys := store.Log("").Keys
	if _, err := evidence.OwnKey(keys); err != nil {
		return err
	}
	key, err := evidence.PrivateKey(keys)
	if err != nil {
		return err
	}
	file, err := createBundleFile(f.output, cmd.OutOrStdout(), targets[0])
	if err != nil {
		return err
	}
	defer func() { _ = file.drop() }() // a bundle has been synced by then

	resume, faults := pauseGroup(ctx, list)
	if f.resume {
		defer func() { err = errors.Join(err, resume()) }()
	}
	w := bundle.NewWriter(file.File, id)
	w.Manifest.Name, w.Manifest.Reason, w.Manifest.Group = name, "asked for by "+caller(), true
	w.Manifest.Host, _ = os.Hostname() // it is only a courtesy
	taken := map[string]bool{}
	// A child that was starting as its parent was paused turns up late.
	for round := 0; round < maxGroupRounds && ctx.Err() == nil; round++ {
		all, err := list()
		if err != nil {
			return err
		}
		targets = slices.Clone(all)
		if all = slices.DeleteFunc(all, func(t target) bool { return taken[t.row().ID] }); len(all) == 0 {
			break
		}
		for _, t := range slices.Backward(all) {
			taken[t.row().ID], faults = true, errors.Join(faults, naming(t, f.addSandbox(ctx, w, t, file.name)))
		}
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	faults = errors.Join(faults, noteAbsent(w, services, targets))
	digest, err := w.Sign(key)
	if err == nil {
		err = file.Sync()
	}
	if err == nil {
		err = file.deliver()
	}
	if err != nil {
		return fmt.Errorf("writing the bundle: %w", err)
	}
	notes := cmd.ErrOrStderr()
	fmt.Fprintf(notes, "zariba: wrote %s\n  digest  %s\n  holds   %d sandboxes\n%s", plain.Word(f.output), digest, len(w.Manifest.Members), missingLines(w.Manifest.Missing))
	if left := !f.resume && len(stillRunning(targets)) > 0; left && faults != nil {
		fmt.Fprintf(notes, "zariba: some of group %s may still be running; zariba group ls %[1]s shows which\n", name)
	} else if left {
		fmt.Fprintf(notes, "zariba: group %s is paused and isolated; zariba group resume, release or down takes it from there\n", name)
	}
	return faults
}

// addSandbox adds the bundle of one sandbox, or says in the manifest why it is missing.
func (f *evidenceFlags) addSandbox(ctx context.Context, w *bundle.Writer, t target, destination string) (fault error) {
	err := w.Add(t.row().ID+bundleEnding, func(to io.Writer) error {
		file, err := createBundleFile("-", to, t)
		if err != nil {
			return err
		}
		defer func() { _ = file.drop() }() // it has no name
		file.name = destination
		summary, err := t.evidence(ctx, file, f.resume)
		if summary == nil {
			return err
		}
		fault = err
		return nil
	})
	if err != nil {
		w.Manifest.Missing = append(w.Manifest.Missing, bundle.Missing{Part: "sandbox " + t.row().ID + " " + t.row().Name, Why: err.Error()})
	}
	return errors.Join(err, fault)
}

// noteAbsent says in the manifest which members have been removed.
func noteAbsent(w *bundle.Writer, services []string, targets []target) error {
	const why = "its sandbox has been removed"
	size, found := 0, 0
	for _, t := range targets {
		if labels := t.row().Labels; labels[peer.ServiceLabel] != "" {
			size, _ = strconv.Atoi(labels[group.SizeLabel]) // without one, verify objects
			found++
		}
	}
	for _, service := range services {
		if memberOf(targets, service) == nil {
			w.Manifest.Missing = append(w.Manifest.Missing, bundle.Missing{Part: "service " + service, Why: why})
		}
	}
	if size = max(size, len(services)); found >= size {
		return nil
	} else if services == nil {
		w.Manifest.Missing = append(w.Manifest.Missing, bundle.Missing{Part: fmt.Sprintf("%d of the services", size-found), Why: why})
	}
	return fmt.Errorf("the bundle lacks %d of the group's %d members, which have been removed", size-found, size)
}
