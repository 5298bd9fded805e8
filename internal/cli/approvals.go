package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"time"

	"connectrpc.com/connect"
	"github.com/spf13/cobra"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/state"
)

func init() { commands = append(commands, approvalsCommand, approveCommand, rejectCommand) }

const (
	// listTimeout keeps one suspended warden from holding up the questions of all the others.
	listTimeout = 5 * time.Second
	maxAsking   = 32 // wardens at once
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
	store, err := openStore()
	if err != nil {
		return nil, err
	}
	records := make([]*state.Record, 1)
	if len(names) == 0 {
		records, err = store.List()
	} else {
		records[0], err = store.Find(names[0])
	}
	if err != nil {
		return nil, err
	}
	records = slices.DeleteFunc(records, func(r *state.Record) bool { return r.Outcome != "" })
	found, errs := make([][]question, len(records)), make([]error, len(records))
	var asking sync.WaitGroup
	turns := make(chan struct{}, maxAsking)
	for i, r := range records {
		turns <- struct{}{}
		asking.Go(func() {
			defer func() { <-turns }()
			if found[i], errs[i] = questionsOf(ctx, store, r); errors.Is(errs[i], errNotRunning) {
				errs[i] = nil
			}
		})
	}
	asking.Wait()
	questions = slices.Concat(found...)
	slices.SortStableFunc(questions, func(a, b question) int { return a.Asked.Compare(b.Asked) })
	return questions, errors.Join(errs...)
}

func questionsOf(ctx context.Context, store *state.Store, r *state.Record) (questions []question, _ error) {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	err := callWarden(ctx, store, r, func(ctx context.Context, warden wardenClient) error {
		response, err := warden.ListApprovals(ctx, new(zaribav1.ListApprovalsRequest))
		for _, a := range response.GetApprovals() {
			questions = append(questions, question{
				a.GetId(), r.ID, r.Name, a.GetWhat(), a.GetDetail(), a.GetRule(), a.GetReason(), a.GetCommand(), a.GetAsked().AsTime(), a.GetExpires().AsTime(),
			})
		}
		return err
	})
	return questions, err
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
				return "", fmt.Errorf("question %s is not waiting; it may have been answered, have timed out or been given up", id)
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
