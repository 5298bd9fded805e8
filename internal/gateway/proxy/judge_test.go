package proxy

import (
	"net/http"
	"slices"
	"testing"
)

func TestOverridesAreFoundWithUnderscores(t *testing.T) {
	header := http.Header{}
	for _, name := range []string{"x_HTTP_Method_Override", "X-HTTP-Method", "X-Other"} {
		header.Set(name, "DELETE")
	}
	if got := overridesIn(header); !slices.Equal(got, []string{"X-Http-Method", "X_http_method_override"}) {
		t.Errorf("got %q", got)
	}
}
