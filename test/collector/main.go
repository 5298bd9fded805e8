// Command collector runs the OpenTelemetry Collector's own OTLP/HTTP receiver at an address, and prints
// what it has accepted, as the Collector understands it: one line of JSON for each request.
//
// It is a module of its own, so that the Collector's dependencies stay out of Zariba's.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"sync"

	"go.opentelemetry.io/collector/component/componenttest"
	"go.opentelemetry.io/collector/confmap"
	"go.opentelemetry.io/collector/consumer"
	"go.opentelemetry.io/collector/pdata/plog"
	"go.opentelemetry.io/collector/pdata/ptrace"
	"go.opentelemetry.io/collector/receiver/otlpreceiver"
	"go.opentelemetry.io/collector/receiver/receivertest"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: collector HOST:PORT; it ends with its standard input")
	}
	if err := run(context.Background(), os.Args[1]); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, address string) error {
	var mu sync.Mutex
	show := func(line []byte, err error) error {
		mu.Lock()
		defer mu.Unlock()
		if err == nil {
			_, err = fmt.Printf("%s\n", line)
		}
		return err
	}
	logs, logsErr := consumer.NewLogs(func(_ context.Context, l plog.Logs) error { return show(new(plog.JSONMarshaler).MarshalLogs(l)) })
	traces, tracesErr := consumer.NewTraces(func(_ context.Context, t ptrace.Traces) error {
		return show(new(ptrace.JSONMarshaler).MarshalTraces(t))
	})

	factory := otlpreceiver.NewFactory()
	config, settings := factory.CreateDefaultConfig(), receivertest.NewNopSettings(factory.Type())
	given := confmap.NewFromStringMap(map[string]any{"protocols": map[string]any{"http": map[string]any{"endpoint": address}}})
	if err := errors.Join(logsErr, tracesErr, given.Unmarshal(config)); err != nil {
		return err
	}
	if _, err := factory.CreateLogs(ctx, settings, config, logs); err != nil {
		return err
	}
	receiver, err := factory.CreateTraces(ctx, settings, config, traces) // the same one
	if err != nil {
		return err
	}
	if err := receiver.Start(ctx, componenttest.NewNopHost()); err != nil {
		return err
	}
	_, _ = io.Copy(io.Discard, os.Stdin)
	return receiver.Shutdown(ctx)
}
