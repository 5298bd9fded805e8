package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/policytest"
)

// policyQuestion is what explain is asked about.
type policyQuestion struct {
	destination, method, protocol string
	binaries, headers, upgrades   []string
	file, exec                    string
	sensitive                     bool
}

func policyExplainCommand() *cobra.Command {
	var opts policy.Options
	var q policyQuestion
	var underHub bool
	var labels []string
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
			var err error
			if underHub || labels != nil {
				if opts.Central, err = hubLayers(cmd.Context(), labels); err != nil {
					return err
				}
			}
			p, err := loadCompiled(&opts)
			if err != nil {
				return err
			}
			for _, warning := range p.Overruled {
				warn(warning)
			}
			text, err := q.answer(cmd.Context(), p, opts.Workspace)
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
	flags.BoolVar(&underHub, "central", false, "lay the hub's policies over it, as run does")
	flags.StringArrayVar(&labels, "label", nil, "as --central, for a sandbox with the label `KEY=VALUE`")
	flags.StringVar(&q.method, "method", "", "the request's `METHOD` (default GET)")
	flags.StringArrayVar(&q.headers, "header", nil, "a `HEADER` of the request, as \"NAME: VALUE\"; repeat it for more")
	flags.StringSliceVar(&q.upgrades, "upgrade", nil, "the `PROTOCOL` that the request asks to switch to")
	flags.StringVar(&q.protocol, "protocol", "", "the `PROTOCOL` that the bytes of a tcp:// or udp:// flow are (default unknown)")
	flags.StringArrayVar(&q.binaries, "binary", nil, "the `PROGRAM` that makes the request; repeat it for ancestors")
	flags.StringVar(&q.file, "file", "", "judge reading and writing `PATH`")
	flags.StringVar(&q.exec, "exec", "", "judge running `PROGRAM`")
	flags.BoolVar(&q.sensitive, "sensitive", false, "judge as if a sensitive file had been opened")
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
func (q policyQuestion) answer(ctx context.Context, p *policy.Policy, workspace string) (string, error) {
	var b strings.Builder
	var faults []error
	var drift []string // of the last action
	// Each action has a run of its own, so that none has a bearing on the next.
	judge := func(sensitive bool, ask func(*policytest.Judge) (policytest.Verdict, error)) (v policytest.Verdict) {
		j, err := policytest.New(ctx, p, workspace, nil)
		if err == nil {
			if sensitive {
				j.MarkSensitive()
			}
			v, err = ask(j)
			drift = j.Drift()
		}
		faults = append(faults, err)
		return v
	}
	show := func(ask func(*policytest.Judge) (policytest.Verdict, error)) policytest.Verdict {
		v := judge(q.sensitive, ask)
		fmt.Fprintf(&b, "%s: %s\n  rule:   %s\n  reason: %s\n", v.Word(), plain.Text(v.Action), plain.Text(v.Rule), plain.Text(v.Reason))
		for _, words := range drift {
			fmt.Fprintf(&b, "  drift:  %s\n", plain.Text(words))
		}
		return v
	}
	if q.destination != "" && show(q.network).Allowed && !q.sensitive && len(p.Files.Sensitive.Rules) > 0 {
		after := judge(true, q.network)
		if after.Allowed {
			after.Rule += ", which is trusted"
		}
		fmt.Fprintf(&b, "  once a sensitive file has been opened: %s (%s)\n", after.Word(), plain.Text(after.Rule))
	}
	if q.file != "" {
		show(func(j *policytest.Judge) (policytest.Verdict, error) { return j.Read(q.file), nil })
		show(func(j *policytest.Judge) (policytest.Verdict, error) { return j.Write(q.file), nil })
	}
	if q.exec != "" {
		show(func(j *policytest.Judge) (policytest.Verdict, error) { return j.Exec(q.exec), nil })
	}
	return b.String(), cmp.Or(faults...)
}

func (q policyQuestion) network(j *policytest.Judge) (policytest.Verdict, error) {
	question := policytest.Question{
		Destination: q.destination, Protocol: q.protocol, Method: q.method, Upgrades: q.upgrades,
		Header: http.Header{}, Process: policytest.ProcessOf(q.binaries...), Ancestors: q.binaries[min(1, len(q.binaries)):],
	}
	for _, header := range q.headers {
		name, value, ok := strings.Cut(header, ":")
		if !ok || name == "" || strings.ContainsAny(name, " \t") { // it is not quoted: it might hold a credential
			return policytest.Verdict{}, errors.New(`--header takes "NAME: VALUE"`)
		}
		question.Header.Add(name, strings.TrimSpace(value))
	}
	return j.Network(question)
}
