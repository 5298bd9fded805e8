package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/client"
	"github.com/zariba-sandbox/zariba/internal/link"
	"github.com/zariba-sandbox/zariba/internal/warden"
)

// hubFlags are those of run that concern a hub.
type hubFlags struct {
	session string
	// enrolmentFD is how a hub that starts the sandbox hands over a zariba.v1.EnrolResponse.
	enrolmentFD int
	hostedFD    int // likewise for a link.Hosted
}

func (f *hubFlags) register(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.session, "session", "", "under a hub, put the session `ID` in the sandbox's identity and on every event")
	cmd.Flags().IntVar(&f.enrolmentFD, "enrolment-fd", 0, "")
	cmd.Flags().IntVar(&f.hostedFD, "hosted-fd", 0, "")
	_ = cmd.Flags().MarkHidden("hosted-fd")    // as below
	_ = cmd.Flags().MarkHidden("enrolment-fd") // fails only if there is no such flag
}

func (f *hubFlags) apply(ctx context.Context, r *warden.Run) error {
	if r.Session = f.session; f.enrolmentFD != 0 {
		joined, err := readEnrolment(os.NewFile(uintptr(f.enrolmentFD), "the enrolment"))
		r.Hub, r.Join = joined, func(*zaribav1.EnrolRequest) (*link.Link, error) { return joined, nil }
		if err == nil && f.hostedFD != 0 {
			err = host(r, os.NewFile(uintptr(f.hostedFD), "the hub's wishes"))
		}
		return err
	}
	hub, err := hubClient()
	if hub != nil {
		r.Join = func(request *zaribav1.EnrolRequest) (*link.Link, error) {
			joined, err := link.Enrol(ctx, hub, request)
			return joined, explainHub(hub, err)
		}
	} else if err == nil && f.session != "" {
		err = errors.New("--session needs a hub: set ZARIBA_HUB and ZARIBA_TOKEN")
	}
	return err
}

func readEnrolment(from *os.File) (*link.Link, error) {
	defer from.Close()
	enrolment := new(zaribav1.EnrolResponse)
	data, err := io.ReadAll(from)
	if err == nil {
		err = proto.Unmarshal(data, enrolment)
	}
	if err != nil {
		return nil, fmt.Errorf("reading the enrolment: %w", err)
	}
	return link.New(client.Config{}, enrolment)
}

// leaveHub does not change the exit status: the log is whole on this machine whatever the hub has.
func leaveHub(r *warden.Run) {
	if r.Hub == nil {
		return
	}
	if err := r.Hub.Close(); errors.Is(err, link.ErrPending) {
		r.Warn("the hub lacks the end of the log, which is sent in the background; 'zariba sync' says how that stands")
		syncLater(r.Store)
	} else if err != nil {
		printError(os.Stderr, err)
	}
}
