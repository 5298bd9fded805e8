package cli

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"text/tabwriter"

	"github.com/spf13/cobra"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/client"
	"github.com/zariba-sandbox/zariba/internal/image"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

func init() { commands = append(commands, quotaCommand) }

func quotaCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "quota", Short: "Show or set what a hub's tenant may have at one time", Args: cobra.NoArgs}
	format := formatFlag(cmd)
	reset := &cobra.Command{Use: "reset", Short: "Give the tenant the hub's default quota again", Args: cobra.NoArgs}
	cmd.AddCommand(quotaSetCommand(), onHub(reset, func(hub *client.Hub, _ []string) error { return setQuota(reset, hub, nil) }))
	return onHub(cmd, func(hub *client.Hub, _ []string) error {
		r, err := hub.Sandboxes.GetQuota(cmd.Context(), new(zaribav1.GetQuotaRequest))
		if err != nil {
			return explainHub(hub, err)
		} else if *format == formatJSON {
			return writeProtoJSON(cmd.OutOrStdout(), r)
		}
		used, bounds := quotaCells(r.GetUsed()), quotaCells(r.GetQuota())
		table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0)
		fmt.Fprintln(table, "OF\tUSED\tQUOTA")
		for i, what := range []string{"sandboxes", "cpu", "memory", "snapshots", "queue"} {
			fmt.Fprintf(table, "%s\t%s\t%s\n", what, used[i], bounds[i])
		}
		return table.Flush()
	})
}

func quotaCells(q *zaribav1.Quota) []string {
	if q == nil {
		q = new(zaribav1.Quota)
	}
	count := func(n uint32) string { return strconv.Itoa(int(n)) }
	cores := func(n float64) string { return fmt.Sprint(n) }
	return []string{orNone(q.Sandboxes, count), orNone(q.Cpu, cores), orNone(q.Memory, image.Size), orNone(q.Snapshots, count), orNone(q.Queue, count)}
}

func orNone[T any](value *T, show func(T) string) string {
	if value == nil {
		return "none"
	}
	return show(*value)
}

func quotaSetCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "set [flags]", Short: "Change the bounds that are named, and keep the others", Args: cobra.NoArgs,
		Long:    "Change the bounds that are named, and keep the others. Each takes 'none' for no bound. It needs a root token.",
		Example: "  zariba quota set --tenant acme --sandboxes 50 --cpu 16 --memory 32GiB",
	}
	flags := cmd.Flags()
	flags.String("sandboxes", "", "let `N` sandboxes run")
	flags.String("cpu", "", "let its hosted sandboxes have `CORES` together")
	flags.String("memory", "", "likewise for `SIZE`, as in 32GiB")
	flags.String("snapshots", "", "let it keep `N` snapshots")
	flags.String("queue", "", "let `N` calls wait for room")
	return onHub(cmd, func(hub *client.Hub, _ []string) error {
		if n := flags.NFlag(); n == 0 || n == 1 && flags.Changed("tenant") {
			return usageError(cmd, "quota set needs a bound")
		}
		now, err := hub.Sandboxes.GetQuota(cmd.Context(), new(zaribav1.GetQuotaRequest))
		if err != nil {
			return explainHub(hub, err)
		}
		q := cmp.Or(now.GetQuota(), new(zaribav1.Quota))
		count := func(text string) (uint32, error) {
			n, err := strconv.ParseUint(text, 10, 32)
			return uint32(n), err
		}
		cores := func(text string) (float64, error) { return strconv.ParseFloat(text, 64) }
		if err := errors.Join(
			readBound(cmd, "sandboxes", &q.Sandboxes, count), readBound(cmd, "cpu", &q.Cpu, cores), readBound(cmd, "memory", &q.Memory, policy.ParseSize),
			readBound(cmd, "snapshots", &q.Snapshots, count), readBound(cmd, "queue", &q.Queue, count),
		); err != nil {
			return err
		}
		return setQuota(cmd, hub, q)
	})
}

func readBound[T any](cmd *cobra.Command, name string, bound **T, parse func(string) (T, error)) error {
	switch flag := cmd.Flags().Lookup(name); {
	case !flag.Changed:
	case flag.Value.String() == "none":
		*bound = nil
	default:
		value, err := parse(flag.Value.String())
		if *bound = &value; err != nil {
			return usageError(cmd, fmt.Sprintf("--%s cannot be %q", name, flag.Value))
		}
	}
	return nil
}

func setQuota(cmd *cobra.Command, hub *client.Hub, quota *zaribav1.Quota) error {
	_, err := hub.Sandboxes.SetQuota(cmd.Context(), &zaribav1.SetQuotaRequest{Quota: quota})
	return explainHub(hub, err)
}
