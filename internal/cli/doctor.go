package cli

import (
	"github.com/spf13/cobra"

	"github.com/zariba-sandbox/zariba/internal/doctor"
	"github.com/zariba-sandbox/zariba/internal/state"
)

func init() { commands = append(commands, doctorCommand) }

func doctorCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "doctor",
		Short: "Check that this host can run a sandbox",
		Long: "Try each host feature that a sandbox needs, and print the fix for any that is missing.\n" +
			"The exit status is 0 if a sandbox can run, and 125 if not.",
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			checks := doctor.Checks(state.Home)
			// A check that starts a sandbox belongs here, with After: doctor.Required(checks).
			if !doctor.Run(cmd.Context(), cmd.OutOrStdout(), checks) {
				return exitStatus(statusFailed)
			}
			return nil
		},
	}
}
