package cli

import (
	"context"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/client"
	"github.com/zariba-sandbox/zariba/internal/plain"
)

// statusPending is the exit status when a change stands, but has not reached every sandbox.
const statusPending = 1

// exactly refuses any other number of arguments, in words.
func exactly(n int, takes string) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) != n {
			return usageError(cmd, strings.TrimPrefix(cmd.CommandPath(), "zariba ")+" takes "+takes)
		}
		return nil
	}
}

func waitFlag(cmd *cobra.Command) *time.Duration {
	return cmd.Flags().Duration("wait", 10*time.Second, "wait for the sandboxes for up to `D`")
}

func allTenantsFlag(cmd *cobra.Command) *bool {
	return cmd.Flags().Bool("all-tenants", false, "with a root token, act on every tenant")
}

// orderFleet is askHub for a call that waits for sandboxes. It sets the request's wait.
func orderFleet[Request, Response any](cmd *cobra.Command, hub *client.Hub, call func(context.Context, *Request) (*Response, error),
	request *Request, field **durationpb.Duration, wait time.Duration,
) (*Response, error) {
	if wait < 0 || wait > 5*time.Minute {
		return nil, usageError(cmd, "--wait takes a time from 0 to 5m")
	}
	*field = durationpb.New(wait)
	ctx, cancel := context.WithTimeout(cmd.Context(), wait+2*wardenTimeout)
	defer cancel()
	response, err := call(ctx, request)
	return response, explainHub(hub, err)
}

func sandboxCount(n int) string {
	if n == 1 {
		return "1 sandbox"
	}
	return fmt.Sprint(n, " sandboxes")
}

// tellDelivery prints what has been done and how many sandboxes have followed, and names those that have not.
func tellDelivery(cmd *cobra.Command, done, followed string, d *zaribav1.Delivery) error {
	fmt.Fprintln(cmd.OutOrStdout(), plain.Text(fmt.Sprintf("%s; %s %s", done, sandboxCount(int(d.GetAcknowledged())), followed)))
	if len(d.GetPending()) == 0 {
		return nil
	}
	fmt.Fprintln(cmd.ErrOrStderr(), plain.Text(fmt.Sprintf("zariba: %s not %s: %s", sandboxCount(len(d.GetPending())), followed, strings.Join(d.GetPending(), " "))))
	fmt.Fprintln(cmd.ErrOrStderr(), "  hint: the hub goes on trying; a sandbox that it cannot reach isolates itself after its grace time")
	return exitStatus(statusPending)
}

// localTime returns unset for nil.
func localTime(t *timestamppb.Timestamp, unset string) string {
	if t == nil {
		return unset
	}
	return t.AsTime().Local().Format(time.DateTime)
}

// writeMessages writes a table under heading, or one JSON object a line.
func writeMessages[M proto.Message](w io.Writer, format outputFormat, messages []M, heading string, cells func(M) []string) error {
	if format == formatJSON {
		objects := make([]any, len(messages))
		for i, m := range messages {
			objects[i] = objectOf(m.ProtoReflect())
		}
		return writeJSONLines(w, objects)
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, heading)
	for _, m := range messages {
		writeCells(table, cells(m)...)
	}
	return table.Flush()
}

// objectOf differs from protobuf's JSON in that every number is one, and is there when it is zero. It takes no map.
func objectOf(m protoreflect.Message) any {
	if t, ok := m.Interface().(*timestamppb.Timestamp); ok {
		return t.AsTime()
	}
	value := func(v protoreflect.Value) any {
		if inner, ok := v.Interface().(protoreflect.Message); ok {
			return objectOf(inner)
		}
		return v.Interface()
	}
	object, fields := map[string]any{}, m.Descriptor().Fields()
	for i := range fields.Len() {
		switch f := fields.Get(i); {
		case !m.Has(f) && (f.IsList() || f.Kind() != protoreflect.Uint32Kind && f.Kind() != protoreflect.Uint64Kind):
		case f.IsList():
			items := make([]any, m.Get(f).List().Len())
			for i := range items {
				items[i] = value(m.Get(f).List().Get(i))
			}
			object[f.TextName()] = items
		default:
			object[f.TextName()] = value(m.Get(f))
		}
	}
	return object
}
