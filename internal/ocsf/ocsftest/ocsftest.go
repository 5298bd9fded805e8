// Package ocsftest checks events with OCSF's own validator, for tests.
package ocsftest

import (
	"bytes"
	"os/exec"
	"strings"
	"testing"

	"github.com/ocsf/ocsf-toolkit/eventschema"
	"github.com/ocsf/ocsf-toolkit/jsonio"

	"github.com/zariba-sandbox/zariba/internal/ocsf"
)

// Validator returns a function that fails the test if the validator has an error or a warning for an event. It returns the event, decoded.
func Validator(t *testing.T) func(encoded []byte) map[string]any {
	t.Helper()
	// The module has the compiled schema, but does not embed it.
	dir, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "github.com/ocsf/ocsf-toolkit").Output()
	if err != nil {
		t.Fatal("finding the OCSF toolkit:", err)
	}
	schema, err := eventschema.New(strings.TrimSpace(string(dir)) + "/test/schema_v" + ocsf.Version + ".json")
	if err != nil {
		t.Fatal(err)
	}
	pipeline, err := schema.NewEventProcessorPipeline(eventschema.NewValidation())
	if err != nil {
		t.Fatal(err)
	}
	return func(encoded []byte) map[string]any {
		t.Helper()
		decoded, err := jsonio.DecodeObject(bytes.NewReader(encoded))
		if err != nil {
			t.Fatal(err)
		}
		result, err := pipeline.ProcessEvent(decoded)
		if err != nil {
			t.Fatal(err)
		}
		for _, issue := range append(result.Validation.Errors, result.Validation.Warnings...) {
			t.Errorf("%+v\nin %s", issue, encoded)
		}
		return decoded
	}
}
