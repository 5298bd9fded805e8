package cli

import (
	"cmp"
	"fmt"
	"text/tabwriter"

	"github.com/spf13/cobra"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/client"
	"github.com/zariba-sandbox/zariba/internal/plain"
)

func init() { commands = append(commands, poolCommand) }

func poolCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "pool", Short: "Declare, list and remove a hub's warm pools", Args: cobra.NoArgs}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
	rm := &cobra.Command{Use: "rm POOL", Short: "Remove a pool, and end the sandboxes that wait in it", Args: cobra.ExactArgs(1)}
	cmd.AddCommand(poolSetCommand(), poolLsCommand(), onHub(rm, func(hub *client.Hub, args []string) error {
		_, err := askHub(rm.Context(), hub, hub.Sandboxes.RemovePool, &zaribav1.RemovePoolRequest{Name: plain.Valid(args[0])})
		return err
	}))
	return cmd
}

func poolSetCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "set POOL --size N [flags] [-- COMMAND...]", Short: "Declare a pool, or replace all that it says",
		Example: `  zariba pool set python --size 8 --image python:3.13 --warm-up 'python3 -c pass'`,
		Args: func(cmd *cobra.Command, args []string) error {
			if dash := cmd.ArgsLenAtDash(); len(args) == 0 || dash != 1 && (dash >= 0 || len(args) > 1) || !cmd.Flags().Changed("size") {
				return usageError(cmd, "pool set takes one name, --size, and any command after --")
			}
			return nil
		},
	}
	var f templateFlags
	f.register(cmd)
	size := cmd.Flags().Uint32("size", 0, "keep `N` sandboxes waiting")
	warmUp := cmd.Flags().String("warm-up", "", "run the shell's `SCRIPT` in each before it counts as ready")
	return onHub(cmd, func(hub *client.Hub, args []string) (err error) {
		pool := &zaribav1.Pool{Name: args[0], Size: *size}
		if pool.Template, pool.Labels, err = f.template(cmd, args[1:]); err != nil {
			return err
		}
		if *warmUp != "" {
			pool.WarmUp = []string{"/bin/sh", "-c", *warmUp}
		}
		_, err = hub.Sandboxes.SetPool(cmd.Context(), &zaribav1.SetPoolRequest{Pool: pool})
		return policyFaults(explainHub(hub, err))
	})
}

func poolLsCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "ls", Short: "List the pools", Args: cobra.NoArgs}
	format := formatFlag(cmd)
	return onHub(cmd, func(hub *client.Hub, _ []string) error {
		listed, err := hub.Sandboxes.ListPools(cmd.Context(), new(zaribav1.ListPoolsRequest))
		if err != nil {
			return explainHub(hub, err)
		} else if *format == formatJSON {
			return writeProtoJSON(cmd.OutOrStdout(), listed.GetPools()...)
		}
		table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0)
		fmt.Fprintln(table, "NAME\tSIZE\tREADY\tSTARTING\tFROM\tERROR")
		for _, p := range listed.GetPools() {
			from := cmp.Or(p.GetTemplate().GetImage(), p.GetTemplate().GetSnapshot(), "-")
			fmt.Fprintf(table, "%s\t%d\t%d\t%d\t%s\t%s\n", plain.Text(p.GetName()), p.GetSize(), p.GetReady(), p.GetStarting(), plain.Text(from), plain.Text(cmp.Or(p.GetError(), "-")))
		}
		return table.Flush()
	})
}
