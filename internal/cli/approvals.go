package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"connectrpc.com/connect"
	"github.com/spf13/cobra"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/approval"
	"github.com/zariba-sandbox/zariba/internal/plain"
)

func init() { commands = append(commands, approvalsCommand, approveCommand, rejectCommand) }

const (
	// listTimeout keeps one suspended warden from holding up the questions of all the others.
	listTimeout = 5 * time.Second
	shownRunes  = 300
)

// question is one row of approvals.
type question struct {
	ID      string    `json:"id"`
	Sandbox string    `json:"sandbox"`
	Name    string    `json:"name,omitempty"`
	What    string    `json:"what"`
	Detail  string    `json:"detail,omitempty"`
	Rule    string    `json:"rule"`
	Reason  string    `json:"reason"`
	Command []string  `json:"command,omitempty"`
	Asked   time.Time `json:"asked"`
	Expires time.Time `json:"expires"`
}

func approvalsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:               "approvals [NAME]",
		Short:             "List the questions that wait for an answer",
		Long:              "List the questions that wait in one sandbox or in all, oldest first. Each begins with its id.",
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: completeName,
	}
	format := formatFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		questions, err := listQuestions(cmd.Context(), args)
		if len(questions) == 0 && err == nil && *format == formatText {
			fmt.Fprintln(cmd.ErrOrStderr(), "zariba: no question is waiting")
		}
		for _, q := range questions {
			if *format == formatText {
				q.write(cmd.OutOrStdout())
			} else if err := writeJSON(cmd.OutOrStdout(), q); err != nil {
				return ignoreClosedPipe(err)
			}
		}
		return err
	}
	return cmd
}

func listQuestions(ctx context.Context, names []string) (questions []question, _ error) {
	s, err := openSite()
	if err != nil {
		return nil, err
	}
	var t target
	if len(names) == 0 {
		questions, err = s.questions(ctx)
	} else if t, err = s.find(ctx, names[0]); err == nil {
		questions, err = questionsOf(ctx, t)
	}
	slices.SortStableFunc(questions, func(a, b question) int { return a.Asked.Compare(b.Asked) })
	return questions, err
}

func questionsOf(ctx context.Context, t target) (questions []question, _ error) {
	r := t.row()
	if r.ended() {
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	err := t.call(ctx, func(ctx context.Context, warden wardenClient) error {
		response, err := warden.ListApprovals(ctx, new(zaribav1.ListApprovalsRequest))
		for _, a := range response.GetApprovals() {
			if approval.IsOf(a.GetId(), r.ID) { // an answer goes by the id
				questions = append(questions, newQuestion(r.ID, r.Name, a))
			}
		}
		return err
	})
	if errors.Is(err, errNotRunning) {
		return nil, nil
	}
	return questions, err
}

func newQuestion(sandbox, name string, a *zaribav1.Approval) question {
	return question{a.GetId(), sandbox, name, a.GetWhat(), a.GetDetail(), a.GetRule(), a.GetReason(), a.GetCommand(), a.GetAsked().AsTime(), a.GetExpires().AsTime()}
}

func (q question) write(w io.Writer) {
	line := func(label, text string) {
		if runes := []rune(text); len(runes) > shownRunes {
			text = fmt.Sprintf("%s… (%d more characters in --format json)", string(runes[:shownRunes]), len(runes)-shownRunes)
		}
		if text != "" {
			fmt.Fprintf(w, "    %-8s %s\n", label, plain.Text(text))
		}
	}
	fmt.Fprintln(w, plain.Text(q.ID+"  "+q.What))
	line("with", q.Detail)
	line("by", plain.Command(q.Command))
	line("in", q.Name)
	line("why", q.Reason+" ("+q.Rule+")")
	line("denied", "in "+max(0, time.Until(q.Expires)).Round(time.Second).String())
}

func approveCommand() *cobra.Command {
	return answerCommand(true, "approve", "approved", "Let a waiting action go ahead")
}

func rejectCommand() *cobra.Command {
	return answerCommand(false, "reject", "rejected", "Deny a waiting action")
}

func answerCommand(approve bool, verb, done, short string) *cobra.Command {
	cmd := &cobra.Command{
		Use:   verb + " ID",
		Short: short,
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) != 1 || !strings.Contains(args[0], "-") {
				return usageError(cmd, verb+" takes the id of one question, as 'zariba approvals' lists it")
			}
			return nil
		},
		ValidArgsFunction: func(cmd *cobra.Command, _ []string, _ string) (ids []string, _ cobra.ShellCompDirective) {
			questions, _ := listQuestions(cmd.Context(), nil) // offer those that there are
			for _, q := range questions {
				ids = append(ids, q.ID)
			}
			return ids, cobra.ShellCompDirectiveNoFileComp
		},
	}
	forRun := cmd.Flags().Bool("for-run", false, "answer the same whenever this rule asks about this destination or tool again")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		id := args[0]
		return steer(cmd, id[:strings.LastIndex(id, "-")], func(ctx context.Context, warden wardenClient) (string, error) {
			response, err := warden.AnswerApproval(ctx, &zaribav1.AnswerApprovalRequest{Id: id, Approve: approve, ForRun: *forRun})
			if connect.CodeOf(err) == connect.CodeNotFound {
				return "", fmt.Errorf("question %s is not waiting; it may have been answered, have timed out or been given up", plain.Text(id))
			}
			words := "was asking about " + response.GetApproval().GetWhat() + ": " + done
			if *forRun {
				words += fmt.Sprintf(" for the run (%d waiting)", response.GetSettled())
			}
			return words, err
		})
	}
	return cmd
}
