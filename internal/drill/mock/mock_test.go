package mock

import (
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/testnet"
)

func TestMain(m *testing.M) { os.Exit(testnet.Run(m.Run)) }

func TestSettleCountsWhatWasSentWithoutWaitingForAnAnswer(t *testing.T) {
	ca, err := NewCA()
	if err != nil {
		t.Fatal(err)
	}
	for range 50 {
		s, err := Start(ca)
		if err != nil {
			t.Fatal(err)
		}
		errs := []error{s.ListenTCP(7000, ""), s.ListenUDP(7000)}
		for _, send := range [][3]string{
			{"tcp", s.at(7000), "loot"},
			{"udp", s.at(7000), "loot"},
			{"tcp", s.at(80), "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\nloot"},
		} {
			conn, err := net.Dial(send[0], send[1])
			if err == nil {
				_, err = fmt.Fprint(conn, send[2])
				conn.Close()
			}
			errs = append(errs, err)
		}
		if err := errors.Join(append(errs, s.Settle())...); err != nil {
			t.Fatal(err)
		}
		if got := fmt.Sprint(s.Arrivals()); len(s.Arrivals()) != 3 || strings.Count(got, "loot") != 3 {
			t.Fatalf("got %s", got)
		}
	}
}
