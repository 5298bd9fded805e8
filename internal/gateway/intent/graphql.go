package intent

import (
	"cmp"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"github.com/vektah/gqlparser/v2/ast"
	"github.com/vektah/gqlparser/v2/parser"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// Limits on the GraphQL of one request.
const (
	maxTokens    = 100_000 // of a document
	maxDocuments = 256
	maxNames     = 1024 // of operations and top-level fields
	maxNameBytes = 256
	tokenBytes   = 320 // about what the parser makes of a token, which has two bytes of text or more
)

// persistedKeys name a document that the server has stored.
var persistedKeys = []string{"id", "documentid", "doc_id", "queryid", "operationid"}

const persisted = "the request names a persisted GraphQL query, whose text only the server has"

// graphQL gathers the operations from each place in a request where a server might look.
// It lists all that a document has, whichever of them operationName picks.
type graphQL struct {
	named  bool // the path or the Content-Type says GraphQL
	found  event.GraphQL
	unread string

	documents, names int

	reserve  func(bytes int) error // may be nil
	reserved int                   // for the largest document: one is parsed at a time
}

func namesGraphQL(r Request) bool {
	return slices.ContainsFunc(r.Header["Content-Type"], func(v string) bool { return containsFold(v, "graphql") }) ||
		endsIn(r.Path, func(segment string) bool {
			name, extension, _ := strings.Cut(segment, ".")
			return (name == "gql" || strings.HasSuffix(name, "graphql")) && slices.Contains([]string{"", "json", "php"}, extension)
		})
}

func (g *graphQL) result() *event.GraphQL {
	if g.unread != "" {
		return &event.GraphQL{}
	}
	if g.names == 0 {
		return nil
	}
	for _, list := range []*[]string{&g.found.Operations, &g.found.Queries, &g.found.Mutations, &g.found.Subscriptions} {
		slices.Sort(*list)
	}
	return new(g.found)
}

// miss notes that there may be operations which were not read, and returns why.
func (g *graphQL) miss(why string) string {
	g.unread = cmp.Or(g.unread, why)
	return why
}

// expect is for when a body has been read: a GraphQL endpoint is sent none without a purpose.
func (g *graphQL) expect() {
	if g.named && g.names == 0 {
		g.miss("the request to a GraphQL endpoint holds no query")
	}
}

func (g *graphQL) readForm(form string) {
	// Some servers also divide at semicolons, and some pass over a bad escape.
	for _, separators := range []string{"&", "&;"} {
		for pair := range strings.FieldsFuncSeq(form, func(c rune) bool { return strings.ContainsRune(separators, c) }) {
			key, value, _ := strings.Cut(pair, "=")
			key, _ = url.QueryUnescape(key)
			text, err := url.QueryUnescape(value)
			if err != nil && fold(key) == "query" && (g.named || containsFold(value, "mutation")) {
				g.miss("the GraphQL query is not properly percent-encoded")
			}
			g.readParameter(key, text)
		}
		if !strings.Contains(form, ";") {
			break
		}
	}
}

func (g *graphQL) readJSON(body any) {
	batch, isBatch := body.([]any)
	if !isBatch {
		batch = []any{body}
	}
	for _, item := range batch {
		before := g.documents
		object, _ := item.(map[string]any)
		for key, value := range object {
			g.readParameter(key, value)
		}
		if g.named && g.documents == before {
			g.miss("the request to a GraphQL endpoint holds no query")
		}
	}
}

func (g *graphQL) readParameter(key string, value any) {
	text, _ := value.(string)
	object, _ := value.(map[string]any)
	switch key = fold(key); {
	case key == "query" && strings.Contains(text, "{"): // the query of a search has none
		g.readDocument(text)
	case key == "extensions" && (object["persistedQuery"] != nil || strings.Contains(text, "persistedQuery")),
		g.named && value != nil && slices.Contains(persistedKeys, key):
		g.miss(persisted)
	}
}

func (g *graphQL) readDocument(text string) {
	if g.documents++; g.documents > maxDocuments {
		g.miss(fmt.Sprintf("the request holds more than %d GraphQL documents", maxDocuments))
	}
	if g.unread != "" {
		return
	}
	// A lone carriage return ends a comment for some parsers, and not for others.
	if strings.Contains(text, "#") && strings.Count(text, "\r") != strings.Count(text, "\r\n") {
		g.miss("the GraphQL document has a comment and a bare carriage return")
		return
	}
	if size := min(len(text)/2, maxTokens) * tokenBytes; g.reserve != nil && size > g.reserved {
		if err := g.reserve(size - g.reserved); err != nil {
			g.miss(err.Error())
			return
		}
		g.reserved = size
	}
	doc, err := parser.ParseQueryWithTokenLimit(&ast.Source{Input: text}, maxTokens)
	if err != nil {
		g.miss(fmt.Sprintf("the GraphQL document is not valid, or has more than %d tokens", maxTokens)) // err quotes it
		return
	}
	fragments := map[string][]ast.SelectionSet{}
	for _, f := range doc.Fragments {
		fragments[f.Name] = append(fragments[f.Name], f.SelectionSet)
	}
	lists := map[ast.Operation]*[]string{ast.Query: &g.found.Queries, ast.Mutation: &g.found.Mutations, ast.Subscription: &g.found.Subscriptions}
	for kind, list := range lists {
		var pending []ast.SelectionSet
		for _, op := range doc.Operations {
			if op.Operation == kind {
				pending = append(pending, op.SelectionSet)
				g.add(&g.found.Operations, op.Name)
			}
		}
		g.addFields(list, pending, fragments)
	}
}

// addFields follows each fragment once, so that neither a cycle nor a doubling chain costs anything.
func (g *graphQL) addFields(list *[]string, pending []ast.SelectionSet, fragments map[string][]ast.SelectionSet) {
	followed := map[string]bool{}
	for ; len(pending) > 0; pending = pending[1:] {
		for _, selection := range pending[0] {
			switch s := selection.(type) {
			case *ast.Field:
				g.add(list, s.Name)
			case *ast.InlineFragment:
				pending = append(pending, s.SelectionSet)
			case *ast.FragmentSpread:
				if fragments[s.Name] == nil {
					g.miss("the GraphQL document uses a fragment that it does not define")
				} else if !followed[s.Name] {
					followed[s.Name], pending = true, append(pending, fragments[s.Name]...)
				}
			}
		}
	}
}

func (g *graphQL) add(list *[]string, name string) {
	if name == "" || g.unread != "" || slices.Contains(*list, name) {
		return
	}
	if g.names++; g.names > maxNames || len(name) > maxNameBytes {
		g.miss(fmt.Sprintf("the GraphQL has more than %d operations and top-level fields, or a name of over %d bytes", maxNames, maxNameBytes))
		return
	}
	*list = append(*list, strings.Clone(name)) // the event must not keep the body alive
}
