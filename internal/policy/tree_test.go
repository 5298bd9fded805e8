package policy

import (
	"encoding/json"
	"testing"
)

func TestATreeKeepsThePolicysMeaning(t *testing.T) {
	dir := tree(t, map[string]string{"corpus/a": "", "out/a": ""})
	for _, text := range []string{
		sampleNetwork, sampleSettings, "processes: {allow: , deny: [true, 'false']}", "limits: {cpu: 0.50}\nenv: ['A=<\"é\\>']",
		"network: {allow: [&a {host: a.test, port: [80, 90-99], headers: {X-V: '1.0', X-W: {present: False}}}], deny: [*a]}",
	} {
		data, opts := []byte("\ufeffversion: 1\r\n"+text), Options{Workspace: dir, Home: dir}
		want, err := Parse(data, opts)
		check(t, err)
		values, err := Tree("policy", data)
		check(t, err)
		data, err = json.Marshal(values)
		check(t, err)
		if got, err := Parse(data, opts); err != nil || got.Digest != want.Digest {
			t.Errorf("%s\nbecame %s (%v)", text, data, err)
		}
	}
}
