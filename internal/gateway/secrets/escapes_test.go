package secrets

import (
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/gateway/mask"
)

func maskerOfValue(t *testing.T, value string) (*mask.Masker, string) {
	placeholder, err := newPlaceholder(value)
	if err != nil {
		t.Fatal(err)
	}
	return new(mask.Masker).With((&secret{placeholder: placeholder}).forms(value)...), placeholder
}

func TestEscapedEchoesAreMasked(t *testing.T) {
	m, placeholder := maskerOfValue(t, "dummy+key/é=")
	for _, echo := range []string{
		`dummy+key/é\u003d`, `dummy\u002Bkey/\u00E9=`, `dummy+key/\u00e9=`, `dummy+key\/\u00e9=`,
		`dummy\u002bkey\u002f\u00e9\u003d`, `dummy&#43;key/é=`, `dummy+key/é&#x3D;`,
	} {
		if got := m.String(echo); got != placeholder {
			t.Errorf("%s became %s", echo, got)
		}
	}
}

func TestLongRunsAreMaskedAndKeepTheirLength(t *testing.T) {
	const run = "Dummy0123456789Run"
	m, _ := maskerOfValue(t, "sk-proj-"+run+"_tail-end")
	if got := m.String(`sk\x2dproj\x2d` + run + `\x5f`); strings.Contains(got, run) || !strings.HasPrefix(got, `sk\x2dproj\x2d`) {
		t.Errorf("got %s", got)
	}
	if m.Resizes() {
		t.Error("a usual key costs Content-Length")
	}
}
