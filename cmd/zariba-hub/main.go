// Command zariba-hub gives a swarm of sandboxes one policy, one feedback loop and one console.
package main

import (
	"os"

	"github.com/zariba-sandbox/zariba/internal/hub/command"
)

func main() {
	os.Exit(command.Main(os.Args[1:]))
}
