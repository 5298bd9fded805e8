package proxy

import (
	"net"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

type packetSizes struct {
	net.Conn
	sizes []int
}

func (p *packetSizes) Write(b []byte) (int, error) {
	p.sizes = append(p.sizes, len(b))
	return len(b), nil
}

func TestCorkJoinsOnlyLargeWrites(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		packets := new(packetSizes)
		c := &cork{Conn: packets}
		for _, size := range []int{10, bulkSize, bulkSize, bulkSize, bulkSize, 10, bulkSize} {
			_, _ = c.Write(make([]byte, size))
		}
		time.Sleep(bulkDelay)
		synctest.Wait()
		if want := []int{10, 3 * bulkSize, bulkSize + 10, bulkSize}; !slices.Equal(packets.sizes, want) {
			t.Errorf("got %v, want %v", packets.sizes, want)
		}
	})
}
