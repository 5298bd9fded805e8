package approval

import (
	"cmp"
	"net"
	"strconv"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// maxWhat bounds a question's words, in bytes.
const maxWhat = 4096

// topic is what an answer for the run covers. The reason is part of it, since Rego's rules share one name.
type topic struct {
	kind                  event.Kind
	rule, reason, subject string
}

func topicOf(e *event.Event, d policy.Decision) topic {
	t := topic{kind: e.Kind, rule: d.Rule, reason: d.Reason}
	switch {
	case e.HTTP != nil:
		t.subject = origin(e.HTTP)
	case e.Net != nil, e.Child != nil:
		t.subject = describe(e)
	case e.Tool != nil:
		t.subject = e.Tool.Source + " " + e.Tool.Host + " " + e.Tool.Name
	}
	return t
}

func origin(h *event.HTTP) string {
	address := hostPort(h.Host, h.Port)
	return h.Scheme + "://" + strings.TrimSuffix(address, map[string]string{"http": ":80", "https": ":443"}[h.Scheme])
}

func hostPort(host string, port uint16) string {
	if port == 0 {
		return host
	}
	return net.JoinHostPort(host, strconv.Itoa(int(port)))
}

// describe says what an action does. What the workload chose is quoted if it could pass for more.
func describe(e *event.Event) string {
	var words string
	list := func(label string, items []string) {
		if len(items) > 0 {
			words += ", " + label + " " + plain.Command(items)
		}
	}
	switch {
	case e.HTTP != nil:
		words = plain.Word(e.HTTP.Method) + " " + plain.Word(origin(e.HTTP)+e.HTTP.Path)
		if git := e.HTTP.Git; git != nil {
			list("deleting", git.Deletes)
			list("updating", git.Updates)
			list("creating", git.Creates)
		}
		if graphQL := e.HTTP.GraphQL; graphQL != nil {
			list("mutating", graphQL.Mutations)
			list("querying", graphQL.Queries)
		}
	case e.Net != nil:
		words = e.Net.Protocol + " to " + plain.Word(hostPort(cmp.Or(e.Net.Host, e.Net.Addr), e.Net.Port))
	case e.Child != nil: // the command comes last, so that it cannot push the rights out of sight
		if words = "a child sandbox"; e.Child.Inherit {
			words += ", with all that its parent has"
		}
		list("with the secrets", e.Child.Secrets)
		list("reaching", e.Child.Hosts)
		list("writing", e.Child.Write)
		list("reading", e.Child.Read)
		list("running", e.Child.Command)
	case e.Tool != nil:
		words = "the tool " + plain.Word(e.Tool.Name) + " (" + e.Tool.Source + ", " + e.Tool.Host + ")"
		if e.Tool.Command != "" {
			words += ", running " + plain.Word(e.Tool.Command)
		}
	}
	if len(words) > maxWhat {
		return strings.ToValidUTF8(words[:maxWhat], "") + "…"
	}
	return words
}
