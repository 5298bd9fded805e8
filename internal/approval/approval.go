// Package approval holds a sandbox's actions until a person answers for them.
package approval

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// Limits that keep a workload from burying its user in questions. Past them an action is denied at once.
const (
	MaxWaiting = 32
	// A sandbox may ask askBurst questions in a row, and from then on one every askInterval.
	askBurst    = 128
	askInterval = 2 * time.Second
	// maxStanding bounds the answers that hold for the run.
	maxStanding = 4096
)

// RuleLimit is the rule of a denial for too many questions.
const RuleLimit = "approvals:limit"

// Question is an action that waits. Its strings come from the workload.
type Question struct {
	ID             string
	What           string // the action, in words
	Detail         string // more of it, which the log does not keep
	Rule, Reason   string // of the ask
	Process        *event.Process
	Asked, Expires time.Time
}

// Answer is a person's.
type Answer struct {
	Approve bool
	ForRun  bool // it also holds for all that the same rule asks about the same destination or tool
	By      string
}

type waiting struct {
	Question
	topic   topic
	cause   uint64
	outcome chan policy.Decision // gets one, from whoever takes the question off the queue
	allowed policy.Decision
}

type standing struct {
	Answer
	id string
}

// Queue holds the questions of one sandbox. It is safe for concurrent use.
type Queue struct {
	sandbox string
	emit    func(*event.Event) error
	tell    func(Question)

	// mu comes before the log's lock.
	mu       sync.Mutex
	lastID   uint64
	waiting  []*waiting // oldest first
	standing map[topic]standing
	pace     *rate.Limiter
}

// New returns an empty Queue. Emit logs an event and sets its Seq. Tell hears of each new question, and must not wait.
func New(sandbox string, emit func(*event.Event) error, tell func(Question)) *Queue {
	return &Queue{sandbox: sandbox, emit: emit, tell: tell, standing: map[topic]standing{}, pace: rate.NewLimiter(rate.Every(askInterval), askBurst)}
}

// Ask waits for the answer to the action that e describes, for which d asks. It returns d without Ask, or a denial.
func (q *Queue) Ask(ctx context.Context, e *event.Event, d policy.Decision, detail string, timeout time.Duration) policy.Decision {
	w := q.enqueue(e, d, detail, timeout)
	expiry := time.NewTimer(timeout)
	defer expiry.Stop()
	select {
	case d := <-w.outcome:
		return d
	case <-expiry.C:
		q.drop(w, event.Expired, fmt.Sprintf("nobody answered within %v", timeout))
	case <-ctx.Done():
		q.drop(w, event.Withdrawn, "the action was given up before anybody answered")
	}
	return <-w.outcome
}

func (q *Queue) enqueue(e *event.Event, d policy.Decision, detail string, timeout time.Duration) *waiting {
	now := time.Now()
	w := &waiting{outcome: make(chan policy.Decision, 1), allowed: d, topic: topicOf(e, d), Question: Question{
		What: describe(e), Detail: detail, Rule: d.Rule, Reason: d.Reason, Process: e.Process, Asked: now, Expires: now.Add(timeout),
	}}
	w.allowed.Ask = false
	q.mu.Lock()
	defer q.mu.Unlock()
	earlier, answered := q.standing[w.topic]
	switch {
	case answered:
	case len(q.waiting) >= MaxWaiting:
		w.outcome <- policy.Decision{Rule: RuleLimit, Reason: fmt.Sprintf("%d questions are waiting for an answer already", MaxWaiting)}
		return w
	case !q.pace.Allow():
		w.outcome <- policy.Decision{Rule: RuleLimit, Reason: "the sandbox asks faster than a person can answer"}
		return w
	}
	asked := *e
	asked.Time, asked.Verdict, asked.Rule, asked.Reason = now, event.Ask, d.Rule, d.Reason
	err := q.emit(&asked)
	if w.cause = asked.Seq; answered && err == nil {
		w.ID = earlier.id
		q.answer(w, earlier.Answer)
		return w
	}
	q.lastID++
	w.ID = fmt.Sprintf("%s-%d", q.sandbox, q.lastID)
	if err != nil || q.log(w, event.Asked, Answer{}) != nil {
		w.outcome <- cannotLog(w)
		return w
	}
	q.waiting = append(q.waiting, w)
	q.tell(w.Question)
	return w
}

func cannotLog(w *waiting) policy.Decision {
	return policy.Decision{Rule: w.Rule, Reason: "the event log cannot be written"}
}

func (q *Queue) log(w *waiting, state event.ApprovalState, a Answer) error {
	return q.emit(&event.Event{Time: time.Now(), Kind: event.ApprovalStep, Rule: w.Rule, Process: w.Process, Approval: &event.Approval{
		ID: w.ID, State: state, What: w.What, Cause: w.cause, By: a.By, ForRun: a.ForRun,
	}})
}

// drop ends a question that has had no answer, unless it has just had one.
func (q *Queue) drop(w *waiting, state event.ApprovalState, why string) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if i := slices.Index(q.waiting, w); i >= 0 {
		q.waiting = slices.Delete(q.waiting, i, i+1)
		_ = q.log(w, state, Answer{}) // it is denied either way
		w.outcome <- policy.Decision{Rule: w.Rule, Reason: w.Reason + "; " + why}
	}
}

func (q *Queue) answer(w *waiting, a Answer) {
	switch {
	case !a.Approve:
		_ = q.log(w, event.Rejected, a) // it is denied either way
		w.outcome <- policy.Decision{Rule: w.Rule, Reason: w.Reason + "; a person rejected it"}
	case q.log(w, event.Approved, a) != nil:
		w.outcome <- cannotLog(w)
	default:
		w.outcome <- w.allowed
	}
}

// List returns the questions that wait, oldest first.
func (q *Queue) List() []Question {
	q.mu.Lock()
	defer q.mu.Unlock()
	questions := make([]Question, len(q.waiting))
	for i, w := range q.waiting {
		questions[i] = w.Question
	}
	return questions
}

// ErrNotWaiting means that no question with that id waits.
var ErrNotWaiting = errors.New("no such question is waiting")

// Answer answers the question id, and returns it and how many questions that has settled.
func (q *Queue) Answer(id string, a Answer) (_ Question, settled int, _ error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	i := slices.IndexFunc(q.waiting, func(w *waiting) bool { return w.ID == id })
	if i < 0 {
		return Question{}, 0, ErrNotWaiting
	}
	named := q.waiting[i]
	if a.ForRun {
		if len(q.standing) >= maxStanding {
			return Question{}, 0, fmt.Errorf("%d answers hold for this run already; change its policy instead", maxStanding)
		}
		q.standing[named.topic] = standing{a, id}
	}
	q.waiting = slices.DeleteFunc(q.waiting, func(w *waiting) bool {
		covered := w == named || a.ForRun && w.topic == named.topic
		if covered {
			q.answer(w, a)
			settled++
		}
		return covered
	})
	return named.Question, settled, nil
}

// IsOf reports whether id can be that of a question of the sandbox.
func IsOf(id, sandbox string) bool {
	number, ok := strings.CutPrefix(id, sandbox+"-")
	_, err := strconv.ParseUint(number, 10, 64)
	return ok && err == nil && len(number) <= 20
}
