// Package client steers running Zariba sandboxes from Go.
package client

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"

	"github.com/zariba-sandbox/zariba/api/zariba/v1/zaribav1connect"
)

// Socket is the name of the warden's socket in a sandbox's folder.
const Socket = "warden.sock"

// Local returns a client for the sandbox whose folder is dir: sandboxes/ID in the
// state folder. Its calls fail as unavailable unless the sandbox is running.
func Local(dir string) zaribav1connect.WardenServiceClient {
	return zaribav1connect.NewWardenServiceClient(localHTTP(dir), localURL)
}

// LocalHolder is Local for the sandbox's budgets.
func LocalHolder(dir string) zaribav1connect.HolderServiceClient {
	return zaribav1connect.NewHolderServiceClient(localHTTP(dir), localURL)
}

const localURL = "http://warden"

func localHTTP(dir string) *http.Client {
	var protocols http.Protocols
	protocols.SetUnencryptedHTTP2(true)
	transport := &http.Transport{
		Protocols:         &protocols,
		DisableKeepAlives: true, // so that there is nothing to close
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			folder, err := os.Open(dir)
			if err != nil {
				return nil, err
			}
			defer folder.Close()
			return new(net.Dialer).DialContext(ctx, "unix", SocketIn(folder))
		},
	}
	return &http.Client{Transport: transport}
}

// SocketIn returns an address for the socket in a sandbox's open folder. Unlike the
// socket's real path, it always fits the 107 bytes that an address may have.
func SocketIn(folder *os.File) string { return AddressIn(folder, Socket) }

// AddressIn is SocketIn for a socket of any name.
func AddressIn(folder *os.File, name string) string {
	return fmt.Sprintf("/proc/self/fd/%d/%s", folder.Fd(), name)
}
