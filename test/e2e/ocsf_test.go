package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/ocsf/ocsftest"
)

func TestARunIsExportedAsValidOCSF(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.needs("curl")
	n := w.internet()
	n.serve("api.example.test", nil)
	w.write(".env", classified)
	w.env = append(w.env, "KEY="+dummyKey)
	w.box(n.policy("respond: {high: isolate}"), "--secret=KEY@api.example.test", "--trace-id=trace1")
	w.exec(`mkdir d; name=$(printf 'd/\033[31m\377'); echo x > "$name"; chmod 600 "$name"; mv "$name" e; rm e
		curl -s -H "Authorization: $KEY" https://api.example.test/a; curl -s -X PROPFIND http://api.example.test/; curl -s http://other.example.test/; cat .env ~/.ssh/id_rsa`)
	w.zariba("finding", "box", "--rule=judge", "--severity=high", "--message=odd", "--attack=AML.T0051").exits(0)
	w.zariba("stop", "box").exits(0)

	exported := w.zariba("events", "box", "--format=ocsf").exits(0).neverSays(dummyKey).neverSays("\x1b").stdout
	validate, classes := ocsftest.Validator(t), map[string]bool{}
	for line := range strings.Lines(exported) {
		classes[fmt.Sprint(validate([]byte(line))["class_uid"])] = true
	}
	if got, want := strings.Count(exported, "\n"), len(w.events("true")); got != want {
		t.Errorf("%d of %d events are exported", got, want)
	}
	for class := range strings.FieldsSeq("1001 1005 1007 2004 3004 4001 4002 4003 6002 6003 7001") {
		if !classes[class] {
			t.Errorf("no event has the class %s", class)
		}
	}
	w.zariba("events", "box", "--format=ocsf", "--where", `verdict == "deny" && file.path.endsWith(".env")`).says(`"disposition":"Blocked"`).neverSays("HTTP Activity")
	w.zariba("ls", "--format=ocsf").exits(125).says("use text or json")
}
