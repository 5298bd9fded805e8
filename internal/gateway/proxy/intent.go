package proxy

import (
	"errors"
	"net/http"

	"github.com/zariba-sandbox/zariba/internal/gateway/intent"
	"github.com/zariba-sandbox/zariba/internal/gateway/review"
)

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
	judged := x.flow.proxy.config.Reviewer.WantsContent()
	in, err := intent.Read(r, judged)
	if problem != nil {
		return problem
	}
	if err != nil && judged {
		return forbid(intent.Unjudged(err))
	}
	if in.Push != nil {
		x.git = &in.Push.Git
	}
	x.graphQL, action.Body, action.Unread = in.GraphQL, in.Body, in.Unread
	return nil
}
