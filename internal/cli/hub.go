package cli

import (
	"sync"

	"github.com/zariba-sandbox/zariba/client"
)

// hubClient returns the client for ZARIBA_HUB, or nil if that is not set.
var hubClient = sync.OnceValues(client.FromEnv)
