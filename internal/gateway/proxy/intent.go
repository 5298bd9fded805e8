package proxy

import (
	"errors"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/intent"
	"github.com/zariba-sandbox/zariba/internal/gateway/review"
	"github.com/zariba-sandbox/zariba/internal/plain"
)

// maxDiscardedBytes bounds the pack of a denied push that is read only so that git will listen.
const maxDiscardedBytes = 1 << 30

// readIntent works out what an allowed request means, for its events and for the reviewer.
func (x *exchange) readIntent(action *review.Action) *refusal {
	if x.question.Method == http.MethodConnect {
		return nil
	}
	var problem *refusal
	r := intent.Request{Path: x.target.path, Query: x.target.query, Header: x.r.Header, Length: x.r.ContentLength, Upgrade: x.isTunnel()}
	r.Content = func(limit int) (content []byte, whole bool, _ error) {
		failure := problem
		if failure == nil {
			content, whole, failure = x.content(limit)
		}
		if failure == nil {
			return content, whole, nil
		}
		if failure.status != http.StatusUnsupportedMediaType { // after that one, the body can still be sent
			problem = failure
		}
		return nil, false, errors.New("the body's Content-Encoding cannot be undone")
	}
	r.Reserve = func(n int) error {
		if problem = x.reserve(n); problem != nil {
			return errors.New(problem.reason)
		}
		return nil
	}
	judged := x.flow.proxy.config.Reviewer.WantsContent()
	in, err := intent.Read(r, judged)
	if problem != nil {
		return problem
	}
	if err != nil && judged {
		return forbid(intent.Unjudged(err))
	}
	if x.push = in.Push; in.Push != nil {
		x.git = &in.Push.Git
	}
	x.graphQL, action.Body, action.Unread = in.GraphQL, in.Body, in.Unread
	return nil
}

// denyPush denies a push in git's own protocol, and reports whether it did. Of a 403, git
// shows only the number, and then says "Everything up-to-date".
func (x *exchange) denyPush(r *refusal) bool {
	if x.push == nil || r.status != http.StatusForbidden || !strings.HasPrefix(x.r.UserAgent(), "git/") {
		return false
	}
	rule, reason := plain.Text(r.rule), plain.Text(x.masker.String(r.reason))
	answer := x.push.Rejection("denied by Zariba, rule "+rule, "Zariba denied this push: "+reason)
	if answer == nil {
		return false
	}
	x.record(event.Deny, r.rule, r.reason, http.StatusOK)
	if !x.ahead.ended { // git reads nothing until it has sent its pack
		late := time.AfterFunc(contentTimeout, x.cancel)
		_, _ = io.CopyN(io.Discard, x.ahead.src, maxDiscardedBytes) // if more is left, git reports a broken connection
		late.Stop()
	}
	header := x.w.Header()
	header.Set(RuleHeader, rule)
	header.Set(ReasonHeader, reason)
	header.Set("Content-Type", "application/x-git-receive-pack-result")
	header.Set("Content-Length", strconv.Itoa(len(answer)))
	x.writeHeader(http.StatusOK)
	_, _ = x.w.Write(answer) // the client may have left
	return true
}
