package cli

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/group"
	"github.com/zariba-sandbox/zariba/internal/peer"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/traffic"
)

func groupTrafficCommand() *cobra.Command {
	cmd := namingGroup(&cobra.Command{
		Use: "traffic GROUP", Short: "Show who has talked to whom in a group",
		Long: "List the flows between a group's members and to outside hosts, summed up by their ends, protocol, verdict and scope,\n" +
			"with the look-ups that were denied. Of a group that is down, it shows the last start.",
	})
	format := formatFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		found := new(zaribav1.GetGroupTrafficResponse)
		hub, err := hubOfGroup(args[0])
		if hub != nil {
			found, err = askHub(cmd.Context(), hub, hub.Groups.GetGroupTraffic, &zaribav1.GetGroupTrafficRequest{Group: plain.Valid(args[0])})
		} else if err == nil {
			found.Edges, found.LeftOut, err = localTraffic(cmd, args[0])
		}
		if err != nil {
			return err
		}
		if found.GetLeftOut() > 0 {
			defer warn(fmt.Sprintf("%d connections are left out for lack of room; 'zariba events' has them", found.GetLeftOut()))
		}
		return ignoreClosedPipe(writeMessages(cmd.OutOrStdout(), *format, found.GetEdges(), "FROM\tTO\tPROTOCOL\tPORTS\tVERDICT\tCONNECTIONS\tSENT\tRECEIVED\tPROGRAMS", edgeCells))
	}
	return cmd
}

// localTraffic reads the logs of a group's present or last start on this machine.
func localTraffic(cmd *cobra.Command, name string) ([]*zaribav1.GroupEdge, uint64, error) {
	store, err := openStore()
	if err != nil {
		return nil, 0, err
	}
	targets, err := localSite{store}.list(cmd.Context(), map[string]string{peer.GroupLabel: name})
	targets = slices.DeleteFunc(targets, func(t target) bool { return t.row().Labels[group.StartLabel] == "" })
	if err == nil && len(targets) == 0 {
		_, err = group.OpenStore(store).Current(name)
	}
	if err != nil {
		return nil, 0, err
	}
	var members []traffic.Member
	for _, t := range slices.Backward(targets) {
		r := t.row()
		if r.Labels[group.StartLabel] != targets[0].row().Labels[group.StartLabel] {
			continue
		}
		service := cmp.Or(r.Labels[peer.ServiceLabel], strings.TrimPrefix(r.Name, name+"/"), r.ID)
		members = append(members, traffic.Member{Service: service, Sandbox: r.ID, Tally: func() (*traffic.Tally, error) {
			tally := new(traffic.Tally)
			return tally, readTargetLog(cmd, t, "", func(l *sandboxLog) error {
				_, err := l.each(func(e *event.Event) error {
					tally.Add(e)
					return nil
				})
				return err
			})
		}})
	}
	return traffic.Edges(members)
}

func edgeCells(e *zaribav1.GroupEdge) []string {
	const listedRunes = 40
	to, verdict, ports := e.GetTo(), e.GetVerdict(), cutRunes(strings.Join(e.GetPorts(), ","), listedRunes)
	if e.GetOutside() {
		to += " (outside)"
	}
	if e.GetInScope() {
		verdict += ", in scope"
	}
	if e.GetPortsRough() {
		ports = "among " + ports
	}
	if open := e.GetOpenPorts(); len(open) > 0 && !slices.Equal(open, e.GetPorts()) {
		ports += " (open: " + cutRunes(strings.Join(open, ","), listedRunes) + ")"
	}
	programs := programNames(e.GetFromPrograms())
	if len(e.GetToPrograms()) > 0 {
		programs += " → " + programNames(e.GetToPrograms())
	}
	return []string{e.GetFrom(), to, e.GetProtocol(), cmp.Or(ports, "-"), verdict, fmt.Sprint(e.GetConnections()), byteWords(e.GetSent()), byteWords(e.GetReceived()), programs}
}

func programNames(paths []string) string {
	names := make([]string, len(paths))
	for i, p := range paths {
		names[i] = path.Base(p)
	}
	return cmp.Or(strings.Join(names, ","), "-")
}
