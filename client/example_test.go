package client_test

import (
	"context"
	"fmt"
	"log"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/client"
)

func ExampleHub_Create() {
	ctx := context.Background()
	hub, err := client.FromEnv()
	if err != nil || hub == nil {
		log.Fatal("set ZARIBA_HUB and ZARIBA_TOKEN: ", err)
	}
	box, err := hub.Create(ctx, &zaribav1.CreateRequest{Labels: map[string]string{"team": "ci"}})
	if err != nil {
		log.Fatal(err)
	}
	defer box.Stop(ctx) //nolint:errcheck // or else it expires

	if err := box.WriteFile(ctx, "main.py", []byte("print(6 * 7)\n"), 0o644); err != nil {
		log.Print(err)
		return
	}
	result, err := box.Run(ctx, "python3", "main.py")
	if err != nil {
		log.Print(err)
		return
	}
	fmt.Printf("%d: %s", result.Status, result.Stdout)
}
