package traffic

import (
	"cmp"
	"fmt"
	"slices"

	"google.golang.org/protobuf/types/known/timestamppb"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/event"
)

// MaxEdges are told of one group.
const MaxEdges = 4096

// Member is one sandbox of a group.
type Member struct {
	Service, Sandbox string
	// Tally returns nil if its log is not at hand. Edges asks once, and keeps no more than it needs of the answer.
	Tally func() (*Tally, error)
}

// Edges says who has talked to whom, and how many connections that leaves out. The end that has dialled speaks
// for a flow. The other end does so only for a member whose own log is missing.
func Edges(members []Member) (edges []*zaribav1.GroupEdge, leftOut uint64, _ error) {
	logged := map[string]bool{}
	var told, heard []*zaribav1.GroupEdge
	for _, m := range members {
		t, err := m.Tally()
		if err != nil {
			return nil, 0, err
		} else if t == nil {
			continue
		}
		t, logged[m.Service] = t.Settled(), true
		leftOut += t.LeftOut
		for _, e := range t.Edges {
			if !e.Inbound {
				told = append(told, describe(m, e))
			} else if !logged[e.Other] {
				heard = append(heard, describe(m, e))
			}
		}
		heard = slices.DeleteFunc(heard, func(e *zaribav1.GroupEdge) bool { return e.From == m.Service })
		told, heard = trim(told, &leftOut), trim(heard, new(uint64))
	}
	edges = trim(append(told, heard...), &leftOut)
	slices.SortStableFunc(edges, func(a, b *zaribav1.GroupEdge) int { return cmp.Or(falseFirst(a.Outside, b.Outside), byTime(a, b)) })
	return edges, leftOut, nil
}

// trim keeps the edges between members before the others, and of each sort the denied.
func trim(edges []*zaribav1.GroupEdge, leftOut *uint64) []*zaribav1.GroupEdge {
	if len(edges) <= MaxEdges {
		return edges
	}
	slices.SortFunc(edges, func(a, b *zaribav1.GroupEdge) int {
		return cmp.Or(falseFirst(a.Outside, b.Outside), cmp.Compare(b.Verdict, a.Verdict), byTime(a, b))
	})
	for _, e := range edges[MaxEdges:] {
		*leftOut += e.Connections
	}
	return slices.Delete(edges, MaxEdges, len(edges))
}

func falseFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case b:
		return -1
	}
	return 1
}

func byTime(a, b *zaribav1.GroupEdge) int {
	return cmp.Or(cmp.Compare(a.First.Seconds, b.First.Seconds), cmp.Compare(a.First.Nanos, b.First.Nanos))
}

func describe(m Member, e *edge) *zaribav1.GroupEdge {
	d := &zaribav1.GroupEdge{
		From: m.Service, To: e.Other, Outside: e.Outside, Protocol: e.Protocol, Verdict: string(event.Allow), InScope: e.InScope,
		Ports: e.Ports.words(), PortsRough: e.Ports.Rough, OpenPorts: e.Answered.words(), Connections: e.Connections, Sent: e.Sent, Received: e.Received,
		FromPrograms: e.Here, ToPrograms: e.There, Rules: e.Rules, First: timestamppb.New(e.First), Last: timestamppb.New(e.Last),
		Sandbox: m.Sandbox, Where: e.where(),
	}
	if e.Denied {
		d.Verdict = string(event.Deny)
	}
	if e.Inbound {
		d.From, d.To, d.Sent, d.Received, d.FromPrograms, d.ToPrograms = d.To, d.From, d.Received, d.Sent, d.ToPrograms, d.FromPrograms
	}
	return d
}

// where is the CEL condition for an edge's events. Go's quoting of valid UTF-8 is CEL's too.
func (k key) where() string {
	var about string
	switch {
	case k.Protocol == lookUp && k.Outside:
		about = fmt.Sprintf(`dns.name == %q && dns.member == ""`, k.Other)
	case k.Protocol == lookUp:
		about = fmt.Sprintf(`dns.member == %q`, k.Other)
	case k.Protocol == request:
		about = fmt.Sprintf(`http.host == %q`, k.Other)
	case k.Outside:
		about = fmt.Sprintf(`net.host == %q && net.protocol == %q`, k.Other, k.Protocol)
	case k.Inbound:
		about = fmt.Sprintf(`net.member.service == %q && net.protocol == %q && net.peer != ""`, k.Other, k.Protocol)
	default:
		about = fmt.Sprintf(`net.member.service == %q && net.protocol == %q && net.peer == ""`, k.Other, k.Protocol)
	}
	verdict, scope := `verdict != "deny"`, "!in_scope"
	if k.Denied {
		verdict = `verdict == "deny"`
	}
	if k.InScope {
		scope = "in_scope"
	}
	return about + " && " + verdict + " && " + scope
}
