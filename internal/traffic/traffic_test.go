package traffic

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/query"
)

// logs holds each member's events.
type logs struct {
	events map[string][]*event.Event
	conn   uint64
}

func (l *logs) add(service string, kind event.Kind, verdict event.Verdict, n event.Net) *event.Event {
	e := &event.Event{Kind: kind, Verdict: verdict, Time: time.Unix(int64(l.conn), 0), Process: &event.Process{Exe: "/bin/" + service}, Net: &n, InScope: n.Host == "web"}
	if l.events == nil {
		l.events = map[string][]*event.Event{}
	}
	l.events[service] = append(l.events[service], e)
	return e
}

// talk logs a flow at both ends, and returns what logs its end.
func (l *logs) talk(from, to string, port uint16) (end func()) {
	l.conn++
	out := event.Net{Conn: l.conn, Protocol: "tcp", Host: to, Port: port, Member: &event.Member{Service: to}}
	in := event.Net{Conn: l.conn, Protocol: "tcp", Peer: "198.18.1.1:40000", Port: port, Member: &event.Member{Service: from, Exe: "/bin/" + from}}
	l.add(from, event.NetConnect, event.Allow, out)
	l.add(to, event.NetAccept, event.Allow, in)
	return func() {
		out.Member, out.Sent, out.Received, in.Sent, in.Received = &event.Member{Service: to, Exe: "/bin/" + to}, 10, 100, 100, 10
		l.add(from, event.NetClose, "", out)
		l.add(to, event.NetClose, "", in)
	}
}

// edges stores and loads each Tally after every few events, as a hub may.
func (l *logs) edges(t *testing.T, services ...string) (edges []*zaribav1.GroupEdge, leftOut uint64) {
	var members []Member
	for _, service := range services {
		tally := new(Tally)
		for i, e := range l.events[service] {
			if tally.Add(e); i%97 == 1 {
				stored, err := json.Marshal(tally)
				if tally = new(Tally); err != nil || json.Unmarshal(stored, tally) != nil {
					t.Fatal(err)
				}
			}
		}
		members = append(members, Member{service, service, func() (*Tally, error) { return tally, nil }})
	}
	edges, leftOut, err := Edges(members)
	if err != nil {
		t.Fatal(err)
	}
	return edges, leftOut
}

func want(t *testing.T, edges []*zaribav1.GroupEdge, lines ...string) {
	t.Helper()
	var got []string
	for _, e := range edges {
		got = append(got, fmt.Sprint(e.From, ">", e.To, " ", e.Protocol, e.Ports, e.OpenPorts, " ", e.Verdict, " ", e.InScope, e.Connections, e.Sent, e.Received, e.FromPrograms, e.ToPrograms))
	}
	if !slices.Equal(got, lines) {
		t.Errorf("got\n%s\nwant\n%s", strings.Join(got, "\n"), strings.Join(lines, "\n"))
	}
}

func TestAFlowCountsOnce(t *testing.T) {
	var l logs
	l.talk("agent", "web", 80)()
	l.talk("agent", "web", 81)()
	l.talk("web", "db", 5432) // and stays open
	toWeb, toDB := "agent>web tcp[80-81] [80-81] allow true 2 20 200 [/bin/agent] [/bin/web]", "web>db tcp[5432] [] allow false 1 0 0 [/bin/web] []"
	for _, order := range [][]string{{"agent", "web", "db"}, {"db", "web", "agent"}} {
		edges, _ := l.edges(t, order...)
		want(t, edges, toWeb, toDB)
	}
	edges, _ := l.edges(t, "web") // the agent's log has been removed
	want(t, edges, strings.Replace(toWeb, "true", "false", 1), toDB)
}

func TestManyFlowsAtOnceKeepTheirBytes(t *testing.T) {
	var l logs
	var ends []func()
	for range 1000 {
		ends = append(ends, l.talk("agent", "web", 80))
	}
	for _, end := range ends {
		end()
	}
	edges, _ := l.edges(t, "agent", "web")
	want(t, edges, "agent>web tcp[80] [80] allow true 1000 10000 100000 [/bin/agent] [/bin/web]")
}

func TestDenialsAndTheWayToTheirEvents(t *testing.T) {
	var l logs
	const odd = "a\"\\\u202e\x1b.test"
	db, outside := event.Net{Conn: 1, Protocol: "tcp", Host: "db", Port: 22, Member: &event.Member{Service: "db"}}, event.Net{Conn: 2, Protocol: "tcp", Host: "api.test", Port: 443}
	l.add("agent", event.NetConnect, event.Allow, db)
	l.add("agent", event.NetConnect, event.Deny, db)
	l.add("agent", event.NetConnect, event.Ask, outside)
	l.add("agent", event.NetConnect, event.Allow, outside)
	l.add("agent", event.NetConnect, "", outside)
	l.add("agent", event.NetConnect, event.Allow, event.Net{Protocol: "tcp", Addr: "127.0.0.1", Port: 1})
	l.events["agent"] = append(l.events["agent"],
		&event.Event{Kind: event.HTTPRequest, Verdict: event.Deny, HTTP: &event.HTTP{Conn: 2, Host: "api.test", Port: 443}},
		&event.Event{Kind: event.DNSQuery, Verdict: event.Deny, DNS: &event.DNS{Name: "postgres", Member: "db"}},
		&event.Event{Kind: event.DNSQuery, Verdict: event.Allow, DNS: &event.DNS{Name: "web", Member: "web"}},
		&event.Event{Kind: event.DNSQuery, Verdict: event.Deny, DNS: &event.DNS{Name: odd}})
	edges, _ := l.edges(t, "agent")
	want(t, edges, "agent>db tcp[22] [] deny false 1 0 0 [/bin/agent] []", "agent>db dns[] [] deny false 1 0 0 [] []",
		"agent>api.test http[443] [] deny false 1 0 0 [] []", "agent>"+odd+" dns[] [] deny false 1 0 0 [] []", "agent>api.test tcp[443] [] allow false 1 0 0 [/bin/agent] []")
	for i, count := range []int{1, 1, 1, 1, 3} {
		filter, err := query.Compile(edges[i].Where)
		if err != nil {
			t.Fatal(err)
		}
		for _, e := range l.events["agent"] {
			if matches, _ := filter.Match(e); matches {
				count--
			}
		}
		if count != 0 {
			t.Errorf("%s finds %d events too few", edges[i].Where, count)
		}
	}
}

func TestAFloodOfHostsLeavesRoomForPeers(t *testing.T) {
	var l logs
	for i := range 1000 {
		l.add("agent", event.NetConnect, event.Deny, event.Net{Conn: uint64(5000 + i), Protocol: "tcp", Host: fmt.Sprint(i, strings.Repeat("\xffa", 500))}).Time = time.Unix(1<<50, 0)
	}
	l.talk("agent", "web", 80)()
	edges, leftOut := l.edges(t, "agent")
	if _, err := proto.Marshal(&zaribav1.GetGroupTrafficResponse{Edges: edges}); err != nil || len(edges) != maxOutsideEdges+1 || leftOut != 1000-maxOutsideEdges || edges[0].To != "web" {
		t.Errorf("%d edges, %d left out, first %v: %v", len(edges), leftOut, edges[0], err)
	}
}

func TestAFullMeshIsCutToTheLimit(t *testing.T) {
	var l logs
	var services []string
	for from := range 70 {
		services = append(services, fmt.Sprint("s", from))
		for to := range 70 {
			l.talk(fmt.Sprint("s", from), fmt.Sprint("s", to), 80)
		}
	}
	if edges, leftOut := l.edges(t, services...); len(edges) != MaxEdges || leftOut != 70*70-MaxEdges {
		t.Errorf("%d edges, and %d left out", len(edges), leftOut)
	}
}

func TestPortsCoverAllThatWereTried(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, n := range []int{1, 20, 33, 500, 65535} {
		var p ports
		tried, covered := random.Perm(65535)[:n], 0
		for _, port := range tried {
			p.add(uint16(port + 1))
		}
		for _, r := range p.Ranges {
			covered += int(r[1]-r[0]) + 1
		}
		lost := slices.ContainsFunc(tried, func(port int) bool {
			return !slices.ContainsFunc(p.Ranges, func(r [2]uint16) bool { return int(r[0]) <= port+1 && port < int(r[1]) })
		})
		if lost || len(p.Ranges) > maxRanges || !p.Rough && covered != n || p.Rough != (n > maxRanges) {
			t.Errorf("%d ports: %+v", n, p)
		}
	}
}
