package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/client"
	"github.com/zariba-sandbox/zariba/internal/plain"
)

func init() { commands = append(commands, identityCommand) }

func identityCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "identity", Short: "Print or replace the keys that sign sandboxes' identity tokens", Args: cobra.NoArgs}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
	rotate := &cobra.Command{Use: "rotate", Short: "Have the hub sign with a new key", Args: cobra.NoArgs}
	revoke := rotate.Flags().Bool("revoke", false, "stop listing the old keys at once")
	onHub(rotate, func(hub *client.Hub, _ []string) error {
		r, err := hub.Identity.RotateKey(rotate.Context(), &zaribav1.RotateKeyRequest{Revoke: *revoke})
		if err != nil {
			return explainHub(hub, err)
		}
		_, err = fmt.Fprintln(cmd.OutOrStdout(), plain.Text(r.GetKid()))
		return err
	})
	keys := &cobra.Command{Use: "keys", Short: "Print the public keys, as a JSON Web Key Set", Args: cobra.NoArgs}
	cmd.AddCommand(rotate, onHub(keys, func(hub *client.Hub, _ []string) error {
		set, err := askHub(keys.Context(), hub, hub.Identity.GetKeys, new(zaribav1.GetKeysRequest))
		if err != nil {
			return err
		}
		return writeProtoJSON(cmd.OutOrStdout(), set)
	}))
	return cmd
}
