package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"connectrpc.com/connect"
	"github.com/spf13/cobra"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/client"
	"github.com/zariba-sandbox/zariba/internal/central"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/state"
)

func centralPolicyCommands() []*cobra.Command {
	return []*cobra.Command{
		policyPushCommand(), policyRollbackCommand(), policyRemoveCommand(),
		policyListCommand(), policyShowCommand(), policyHistoryCommand(), policyDiffCommand(), policyStatusCommand(),
	}
}

func argsBetween(least, most int, usage string) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) < least || len(args) > most || slices.Contains(args, "") {
			return usageError(cmd, usage)
		}
		return nil
	}
}

// packPolicy reads a policy file with all the files that it names.
func packPolicy(file string) (*zaribav1.PolicySource, error) {
	pkg, err := policy.Pack(file, os.Getenv("HOME"))
	if err != nil {
		return nil, err
	}
	return &zaribav1.PolicySource{Policy: pkg.Text, Files: pkg.Files}, nil
}

// hubLayers returns the hub's policies for a sandbox with these labels.
func hubLayers(ctx context.Context, pairs []string) (policy.Central, error) {
	labels, err := state.ParseLabels(pairs)
	if err != nil {
		return policy.Central{}, err
	}
	hub, err := hubClient()
	if err != nil {
		return policy.Central{}, err
	} else if hub == nil {
		return policy.Central{}, errors.New("--central needs a hub: set ZARIBA_HUB to its URL, and ZARIBA_TOKEN")
	}
	response, err := askHub(ctx, hub, hub.Policies.ChoosePolicies, &zaribav1.ChoosePoliciesRequest{Labels: labels})
	return central.Read(response.GetPolicy()), err
}

func policyPushCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "push POLICY FILE",
		Short: "Store a new version of a hub's policy, and put it in force",
		Long: `Send a policy to the hub with the files that it names, and put it in force in the sandboxes that it is for.

The policy "baseline" is for every sandbox of the tenant, and "organisation", which takes a root token,
for every sandbox of the hub. Any other is for those that its selector matches. If several match, the highest
priority holds, then the most labels, then the first name. A flag that is left out keeps its last value.`,
		Example: "  zariba policy push baseline baseline.yaml --note 'close the paste sites'\n  zariba policy push ci ci.yaml --selector role=ci",
		Args:    argsBetween(2, 2, "policy push takes a policy's name and a file"),
	}
	flags := cmd.Flags()
	selector := flags.StringArray("selector", nil, "make it for the sandboxes with the label `K=V` (repeat to require several)")
	all := flags.Bool("all", false, "make it for every sandbox that no other policy is for")
	priority := flags.Int32("priority", 0, "of several policies that match, the one with the highest `N` holds")
	stale := flags.String("when-stale", "", "if a running sandbox cannot be tightened as it asks, isolate it (the default) or keep it running: `isolate|keep`")
	bundles := flags.StringArray("bundle", nil, "add the Rego of the hub's OPA bundle `NAME`; --bundle= stands for none")
	note := flags.String("note", "", "say `WHY`, for the history")
	replaces := flags.Uint32("replaces", 0, "fail unless `VERSION` is the newest; 0 stands for none")
	dryRun := flags.Bool("dry-run", false, "have the hub check it, and store nothing")
	cmd.MarkFlagsMutuallyExclusive("selector", "all")
	onHub(cmd, func(hub *client.Hub, args []string) (err error) {
		request := &zaribav1.PutPolicyRequest{Name: plain.Valid(args[0]), Note: plain.Valid(*note), DryRun: *dryRun}
		if request.WhenStale = zaribav1.WhenStale(zaribav1.WhenStale_value["WHEN_STALE_"+strings.ToUpper(*stale)]); request.WhenStale == 0 && flags.Changed("when-stale") {
			return usageError(cmd, fmt.Sprintf("--when-stale takes isolate or keep, not %q", *stale))
		}
		if *all || *selector != nil {
			request.Selector = new(zaribav1.PolicySelector)
			if request.Selector.Labels, err = state.ParseLabels(*selector); err != nil {
				return err
			}
		}
		if flags.Changed("priority") {
			request.Priority = priority
		}
		if flags.Changed("replaces") {
			request.Replaces = replaces
		}
		if flags.Changed("bundle") {
			request.Bundles = &zaribav1.BundleNames{Names: slices.DeleteFunc(*bundles, func(name string) bool { return name == "" })}
		}
		if request.Source, err = packPolicy(args[1]); err != nil {
			return err
		}
		response, err := askHub(cmd.Context(), hub, hub.Policies.PutPolicy, request)
		if err != nil {
			return policyFaults(err)
		}
		v, done := response.GetVersion(), "is stored"
		if v.GetSelector() == nil && !central.IsBaseline(v.GetName()) {
			response.Warnings = append(response.Warnings, "it is for no sandbox until it is pushed with --selector or --all")
		}
		if response.GetUnchanged() {
			done = "says that already"
		} else if *dryRun {
			done = "would be stored"
		}
		return reportChange(cmd, v, done, response.GetRollout(), response.GetWarnings())
	})
	cmd.ValidArgsFunction = nil // the second is a file
	return cmd
}

// policyFaults returns each fault that the hub has described, with its hint.
func policyFaults(err error) error {
	if connect.IsWireError(err) {
		return errors.Join(faultsOf(err)...)
	}
	return err
}

func reportChange(cmd *cobra.Command, v *zaribav1.PolicyVersion, done string, rollout *zaribav1.PolicyRollout, warnings []string) error {
	for _, warning := range warnings {
		warn(warning)
	}
	if words := rolloutWords(rollout); words != "" {
		done += "; running sandboxes: " + words
	}
	_, err := fmt.Fprintf(cmd.OutOrStdout(), "%s %s\n", plain.Text(versionID(v)), done)
	if rollout.GetWaiting()+rollout.GetPartial()+rollout.GetIsolated() > 0 {
		warn("it is not wholly in force everywhere; 'zariba policy status' says why")
	}
	return err
}

func versionID(v *zaribav1.PolicyVersion) string {
	return fmt.Sprintf("%s@%d", v.GetName(), v.GetVersion())
}

func rolloutWords(r *zaribav1.PolicyRollout) string {
	var words []string
	for i, n := range []uint32{r.GetApplied(), r.GetWaiting(), r.GetPartial(), r.GetIsolated()} {
		if n > 0 {
			words = append(words, fmt.Sprint(n, " ", stateWord(zaribav1.PolicyState(i+1))))
		}
	}
	return strings.Join(words, ", ")
}

// versionArgs reads POLICY[@VERSION] [VERSION...]. A version that is left out is 0.
func versionArgs(cmd *cobra.Command, args []string, most int) (name string, versions []uint32, _ error) {
	name, first, ok := strings.Cut(args[0], "@")
	if args = args[1:]; ok {
		args = append([]string{first}, args...)
	}
	if versions = make([]uint32, most); len(args) > most {
		return "", nil, usageError(cmd, "there are too many versions")
	}
	for i, text := range args {
		n, err := strconv.ParseUint(text, 10, 32)
		if versions[i] = uint32(n); err != nil || n == 0 {
			return "", nil, usageError(cmd, fmt.Sprintf("%q is not a version; they count from 1", text))
		}
	}
	return plain.Valid(name), versions, nil
}

func policyRollbackCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "rollback POLICY [VERSION]",
		Short: "Put an earlier version of a hub's policy in force again",
		Long:  "Store a copy of an earlier version, with its selector and settings, as the newest. By default it is the one before the newest.",
		Args:  argsBetween(1, 2, "policy rollback takes a policy's name, and perhaps a version"),
	}
	note := cmd.Flags().String("note", "", "say `WHY`, for the history")
	return onHub(cmd, func(hub *client.Hub, args []string) error {
		name, versions, err := versionArgs(cmd, args, 1)
		if err != nil {
			return err
		}
		response, err := askHub(cmd.Context(), hub, hub.Policies.RollBackPolicy, &zaribav1.RollBackPolicyRequest{Name: name, Version: versions[0], Note: plain.Valid(*note)})
		if err != nil {
			return policyFaults(err)
		}
		v := response.GetVersion()
		return reportChange(cmd, v, fmt.Sprintf("is a copy of version %d", v.GetCopyOf()), response.GetRollout(), response.GetWarnings())
	})
}

func policyRemoveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "rm POLICY",
		Short: "Take a hub's policy out of force, and keep its history",
		Args:  argsBetween(1, 1, "policy rm takes a policy's name"),
	}
	note := cmd.Flags().String("note", "", "say `WHY`, for the history")
	return onHub(cmd, func(hub *client.Hub, args []string) error {
		response, err := askHub(cmd.Context(), hub, hub.Policies.RemovePolicy, &zaribav1.RemovePolicyRequest{Name: plain.Valid(args[0]), Note: plain.Valid(*note)})
		if err != nil {
			return err
		}
		return reportChange(cmd, response.GetVersion(), "removes it", response.GetRollout(), nil)
	})
}
