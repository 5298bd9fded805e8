package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"connectrpc.com/connect"
	"github.com/spf13/cobra"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

func init() { commands = append(commands, allowCommand) }

const (
	// wardenTimeout bounds the wait for a warden, which may be suspended.
	wardenTimeout = 30 * time.Second
	// maxPolicyBytes is above the policy's own limit, so that its error is the one to show.
	maxPolicyBytes = 512 << 10
)

func allowCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "allow NAME HOST[:PORT]",
		Short:             "Let a running sandbox reach one more host",
		Args:              twoArgs("allow takes a sandbox and a destination"),
		ValidArgsFunction: completeName,
		RunE: func(cmd *cobra.Command, args []string) error {
			return changePolicy(cmd, args[0], "may now reach "+args[1]+" over HTTP and HTTPS", func(ctx context.Context, warden wardenClient) (*zaribav1.PolicyChange, error) {
				response, err := warden.Allow(ctx, &zaribav1.AllowRequest{Destination: args[1]})
				return response.GetChange(), err
			})
		},
	}
}

func policySetCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "set NAME FILE",
		Short: "Swap the policy of a running sandbox",
		Long: `Swap the policy of a running sandbox, and close what the new one does not allow.

Files, processes, secrets, decoys and the limits but egress and tokens cannot change.
Responses and the sensitive mark stay in force. The file also replaces what --allow and
'zariba allow' opened; what --secret opened stays, unless the file denies it.`,
		Args: twoArgs("policy set takes a sandbox and a policy file"),
		ValidArgsFunction: func(cmd *cobra.Command, args []string, prefix string) ([]string, cobra.ShellCompDirective) {
			if len(args) == 1 {
				return nil, cobra.ShellCompDirectiveDefault
			}
			return completeName(cmd, args, prefix)
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			request, err := readPolicyFile(args[1])
			if err != nil {
				return errors.Join(err, errOldPolicy)
			}
			return changePolicy(cmd, args[0], "has the new policy", func(ctx context.Context, warden wardenClient) (*zaribav1.PolicyChange, error) {
				response, err := warden.SetPolicy(ctx, request)
				return response.GetChange(), err
			})
		},
	}
}

func twoArgs(usage string) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) != 2 {
			return usageError(cmd, usage)
		}
		return nil
	}
}

func readPolicyFile(name string) (*zaribav1.SetPolicyRequest, error) {
	if hub, _ := hubClient(); hub != nil { // the warden may be on another machine, so the files that it names go along
		pkg, err := policy.Pack(name, os.Getenv("HOME"))
		if err != nil {
			return nil, err
		}
		path, err := filepath.Abs(name)
		return &zaribav1.SetPolicyRequest{Policy: pkg.Text, Files: pkg.Files, Path: plain.Valid(path)}, err
	}
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	// A pipe's name would mean something else in the warden.
	if info, err := file.Stat(); err == nil && !info.Mode().IsRegular() && !info.IsDir() {
		name = "(pipe)"
	}
	request := new(zaribav1.SetPolicyRequest)
	if request.Path, err = filepath.Abs(name); err == nil {
		request.Policy, err = io.ReadAll(io.LimitReader(file, maxPolicyBytes))
	}
	return request, err
}

func changePolicy(cmd *cobra.Command, name, done string, call func(context.Context, wardenClient) (*zaribav1.PolicyChange, error)) error {
	return steer(cmd, name, func(ctx context.Context, warden wardenClient) (string, error) {
		change, err := call(ctx, warden)
		if connect.CodeOf(err) == connect.CodeInvalidArgument {
			return "", errors.Join(append(faultsOf(err), errOldPolicy)...)
		}
		for _, warning := range change.GetWarnings() {
			warn(warning)
		}
		return done + closedWords(change), err
	})
}

func closedWords(change *zaribav1.PolicyChange) string {
	if change.GetClosed() == 0 {
		return ""
	}
	return fmt.Sprintf("; open connections and requests that it closed: %d", change.GetClosed())
}

func warn(warning string) { fmt.Fprintln(os.Stderr, "zariba: warning:", plain.Text(warning)) }

var (
	errNotRunning = errors.New("is not running")
	errOldPolicy  = errors.New("the old policy stays in force")
)

// callWarden makes a call to the sandbox id, and again after a pause for as long as its warden is unavailable
// and running says that it runs. That is given the error of the last try, which is nil at first.
func callWarden(ctx context.Context, id string, warden wardenClient, pause time.Duration, running func(error) (bool, error), call func(context.Context, wardenClient) error) (err error) {
	for {
		if running, err := running(err); err != nil {
			return err
		} else if !running {
			return fmt.Errorf("sandbox %s %w", id, errNotRunning)
		}
		err = call(ctx, warden)
		code := connect.CodeOf(err)
		if err != nil && errors.Is(context.Cause(ctx), context.DeadlineExceeded) && (code == connect.CodeCanceled || errors.Is(err, context.DeadlineExceeded)) {
			code = connect.CodeDeadlineExceeded
		}
		switch code {
		case connect.CodeUnavailable:
			time.Sleep(pause)
		case connect.CodeDeadlineExceeded:
			return fmt.Errorf("sandbox %s does not answer; if it is suspended, the call may still take effect when it continues", id)
		case connect.CodeInvalidArgument:
			return errors.Join(faultsOf(err)...)
		default:
			return err
		}
	}
}

// fault is an error that a warden has described.
type fault struct{ *zaribav1.Fault }

func (f fault) Error() string { return f.GetMessage() }
func (f fault) Hint() string  { return f.GetHint() }

func faultsOf(err error) (faults []error) {
	if refused, ok := errors.AsType[*connect.Error](err); ok {
		for _, detail := range refused.Details() {
			value, _ := detail.Value() // a later release's detail is passed over
			if described, ok := value.(*zaribav1.Fault); ok {
				faults = append(faults, fault{described})
			}
		}
	}
	if faults == nil {
		return []error{err}
	}
	return faults
}
