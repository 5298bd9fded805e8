package cli

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// policyQuestion is what explain is asked about.
type policyQuestion struct {
	destination, method, protocol string
	binaries, headers, upgrades   []string
	file, exec                    string
}

func policyExplainCommand() *cobra.Command {
	var opts policy.Options
	var q policyQuestion
	cmd := &cobra.Command{
		Use:   "explain [FILE] [URL | HOST[:PORT]]",
		Short: "Say what a policy allows, or how it judges one action",
		Long: "Explain prints the merged policy, with the origin of each rule. Given a URL, a host,\n" +
			"--file or --exec, it prints the verdict, the rule and the reason instead. It sends nothing.",
		Example: "  zariba policy explain agent.yaml\n" +
			"  zariba policy explain agent.yaml https://api.github.com/user --method POST --binary gh\n" +
			"  zariba policy explain agent.yaml ssh://git.example.com\n" +
			"  zariba policy explain agent.yaml tcp://cache.example.com:6379 --protocol tls\n" +
			"  zariba policy explain --file .env",
		Args: cobra.MaximumNArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			if slices.Contains(args, "") || cmd.Flags().Changed("policy") && opts.File == "" {
				return errors.New("an argument is empty")
			}
			if len(args) == 2 && opts.File != "" {
				return errors.New("give the policy as FILE or with --policy, not both")
			}
			if opts.File == "" && (len(args) == 2 || len(args) == 1 && namesPolicyFile(args[0])) {
				opts.File, args = args[0], args[1:]
			}
			if len(args) == 1 {
				q.destination = args[0]
			} else if q.method != "" || q.protocol != "" || q.binaries != nil || q.headers != nil || q.upgrades != nil {
				return errors.New("--method, --header, --upgrade, --protocol and --binary need a URL or a host")
			}
			workspace, err := os.Getwd()
			if err != nil {
				return fmt.Errorf("finding the workspace: %w", err)
			}
			opts.Workspace, opts.Home = policy.Resolve(workspace), os.Getenv("HOME")
			p, err := policy.Load(opts)
			if err != nil {
				return err
			}
			text, err := q.answer(p, opts.Workspace)
			if err != nil {
				return err
			}
			if text == "" {
				text = describePolicy(p)
			}
			_, err = io.WriteString(cmd.OutOrStdout(), text)
			return err
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&opts.File, "policy", "", "the policy `FILE`")
	flags.StringArrayVar(&opts.Allow, "allow", nil, "also allow `HOST[:PORT]`, as run does")
	flags.StringArrayVar(&opts.Secrets, "secret", nil, "also bind `VAR@HOST`, as run does")
	flags.StringVar(&q.method, "method", "", "the request's `METHOD` (default GET)")
	flags.StringArrayVar(&q.headers, "header", nil, "a `HEADER` of the request, as \"NAME: VALUE\"; repeat it for more")
	flags.StringSliceVar(&q.upgrades, "upgrade", nil, "the `PROTOCOL` that the request asks to switch to")
	flags.StringVar(&q.protocol, "protocol", "", "the `PROTOCOL` that the bytes of a tcp:// or udp:// flow are (default unknown)")
	flags.StringArrayVar(&q.binaries, "binary", nil, "the `PROGRAM` that makes the request; repeat it for ancestors")
	flags.StringVar(&q.file, "file", "", "judge reading and writing `PATH`")
	flags.StringVar(&q.exec, "exec", "", "judge running `PROGRAM`")
	return cmd
}

// namesPolicyFile tells a lone FILE argument from a destination.
func namesPolicyFile(arg string) bool {
	if strings.Contains(arg, "://") {
		return false
	}
	info, err := os.Stat(arg)
	return err == nil && !info.IsDir() || strings.HasPrefix(arg, "/") || strings.HasPrefix(arg, ".") ||
		slices.Contains([]string{".yaml", ".yml", ".json"}, filepath.Ext(arg))
}

func describePolicy(p *policy.Policy) string {
	var b strings.Builder
	fmt.Fprintln(&b, "policy", p.Digest)
	section := ""
	for _, s := range p.Describe() {
		if s.Section != section {
			section = s.Section
			fmt.Fprintf(&b, "\n%s\n", section)
		}
		fmt.Fprintf(&b, "  %s  [%s]\n", plain.Text(s.Text), plain.Text(s.Origin))
	}
	return b.String()
}

// answer returns a verdict for each action asked about, or "" if there is none.
func (q policyQuestion) answer(p *policy.Policy, workspace string) (string, error) {
	var verdicts []policyVerdict
	if q.destination != "" {
		v, err := explainNetwork(p.Network, q)
		if err != nil {
			return "", err
		}
		verdicts = append(verdicts, v)
	}
	if q.file != "" {
		v, err := explainFile(p, workspace, q.file)
		if err != nil {
			return "", err
		}
		verdicts = append(verdicts, v...)
	}
	if q.exec != "" {
		v, err := explainExec(p, q.exec)
		if err != nil {
			return "", err
		}
		verdicts = append(verdicts, v)
	}
	var b strings.Builder
	for _, v := range verdicts {
		word := "deny"
		if v.Allowed {
			word = "allow"
		}
		fmt.Fprintf(&b, "%s: %s\n  rule:   %s\n  reason: %s\n", word, plain.Text(v.action), plain.Text(v.Rule), plain.Text(v.Reason))
	}
	return b.String(), nil
}
