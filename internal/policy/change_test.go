package policy

import (
	"fmt"
	"os"
	"strings"
	"testing"
)

func TestWithAllow(t *testing.T) {
	p := parse(t, `network:
  deny: [{host: "*.bad.test"}, {host: half.test, port: 80}, {host: half.test, methods: [DELETE]}, {cidr: 10.0.0.0/8}, {protocol: udp}]
  hosts: {inner.test: 10.0.0.1}`, nowhere)
	next, err := p.WithAllow("A.test")
	check(t, err)
	wantVerdict(t, "after", next.Network.DecideRequest(requestWith("GET")), "allow "+AllowCommandRule)
	wantVerdict(t, "before", p.Network.DecideRequest(requestWith("GET")), "deny default")
	again, err := next.WithAllow("a.test.")
	check(t, err)
	if next.Digest == p.Digest || again.Digest != next.Digest || p.FixedChanges(next) != nil {
		t.Error("the digest does not follow the rules, or a fixed field changed")
	}
	for hostport, want := range map[string]string{
		"a.bad.test": "stays closed: network.deny[0]", "*.x.bad.test:8080": "network.deny[0]", "half.test:80": "network.deny[1]",
		"inner.test": "network.deny[3]", "0xa000001": "network.deny[3]", "a.test:53": "own resolver", "https://a.test": "a URL is not a host",
	} {
		_, err := p.WithAllow(hostport)
		wantFault(t, err, want)
	}
	for hostport, want := range map[string]int{"a.test": 0, "half.test": 2, "half.test:443": 1, "*.test": 3} {
		if _, err := p.WithAllow(hostport); err != nil || len(p.StillDenied(hostport)) != want {
			t.Errorf("%s: %v, still denied by %v", hostport, err, p.StillDenied(hostport))
		}
	}
}

func TestFixedChanges(t *testing.T) {
	const base = `limits: {cpu: 1}
env: [A, B=1]
files: {read: [docs], deny: [data, "*.db"], except: [.env.test]}
processes: {deny: [nc, ~/bin/x]}
secrets: {K: {from: "cmd:pass k", hosts: [a.test, b.test]}, F: {from: "file:~/key", hosts: [a.test]}}
`
	dir := tree(t, map[string]string{"work/docs/a": "", "key": "", "key2": "", "else/a": "", "p.yaml": "version: 1\n" + base})
	opts := Options{File: dir + "/p.yaml", Workspace: dir + "/work", Home: dir, Secrets: []string{"T@a.test"}}
	running, err := Load(opts)
	check(t, err)

	check(t, os.MkdirAll(dir+"/work/.git/hooks", 0o755))
	check(t, os.WriteFile(dir+"/work/.git/config", nil, 0o644))
	check(t, os.Symlink(dir+"/else", dir+"/work/data"))
	opts.File = dir + "/else/next.yaml"
	if got := running.FixedChanges(parse(t, base, opts)); got != nil {
		t.Errorf("changes in the workspace count as changes to %v", got)
	}
	check(t, os.RemoveAll(dir+"/work/docs"))
	opts.Running = running
	for _, tc := range [][3]string{
		{base, "extends: [../p.yaml]\nnetwork: {allow: [{host: c.test}], proxy: none}", ""},
		{"cpu: 1", "cpu: 1, egress: 1kB", ""},
		{"A, B=1", "B=1, A", ""},
		{`data, "*.db"`, `"*.db", ./data`, ""},
		{"a.test, b.test", "b.test, A.test", ""},
		{"cpu: 1", "time: 1h", "limits.cpu limits.time"},
		{"B=1", "B=2", "env"},
		{"read: [docs]", "write: [docs], workspace: read", "files.read files.workspace files.write"},
		{"data, ", "", "files.deny"},
		{".env.test", ".env", "files.except"},
		{"nc, ", "", "processes.deny"},
		{"processes: {", "processes: {allow: [], ", "processes.allow"},
		{"pass k", "pass l", "secrets.K"},
		{"b.test]", "b.test], refresh: 1m", "secrets.K"},
		{"~/key", "~/key2", "secrets.F"},
		{"K:", "L:", "secrets.K secrets.L"},
		{"env:", "capture: off\ndev: {caches: true}\nenv:", "capture dev.caches"},
	} {
		if got := strings.Join(running.FixedChanges(parse(t, strings.Replace(base, tc[0], tc[1], 1), opts)), " "); got != tc[2] {
			t.Errorf("%s: got %q, want %q", tc[1], got, tc[2])
		}
	}
}

func TestProxySettings(t *testing.T) {
	for _, tc := range [][3]string{
		{"", "", `<nil> <nil> "" <nil>`},
		{"", "HTTPS_PROXY=Proxy.test:3128 no_proxy=a.test", `<nil> http://proxy.test:3128 "a.test" <nil>`},
		{"", "https_proxy=https://u:hunter2@[::1]/ http_proxy=http://b.test", `http://b.test:80 https://u:hunter2@[::1]:443 "" <nil>`},
		{"", "HTTPS_PROXY=socks5://u:hunter2@a.test", `<nil> <nil> "" cannot use the host's HTTPS_PROXY: only http://`},
		{"proxy: none", "HTTPS_PROXY=socks5://a.test NO_PROXY=a", `<nil> <nil> "" <nil>`},
		{"proxy: 'http://p.test:1'", "HTTPS_PROXY=a.test NO_PROXY=a", `http://p.test:1 http://p.test:1 "a" <nil>`},
	} {
		opts := nowhere
		opts.Getenv = func(name string) string {
			_, rest, _ := strings.Cut(tc[1], name+"=")
			value, _, _ := strings.Cut(rest, " ")
			return value
		}
		p := parse(t, "network: {"+tc[0]+"}", opts)
		proxy := p.Network.Proxy
		if got := fmt.Sprintf("%v %v %q %v", proxy.HTTP, proxy.HTTPS, proxy.NoProxy, proxy.Err); !strings.HasPrefix(got, tc[2]) {
			t.Errorf("%v: got %s", tc, got)
		}
		if got := fmt.Sprint(p.Describe()); strings.Contains(got, "hunter2") {
			t.Errorf("the description holds the password: %s", got)
		}
	}
	opts := nowhere
	opts.Getenv = func(string) string { return "http://u:hunter2@a.test" }
	_, err := Parse([]byte("version: 1\nenv: [https_proxy]"), opts)
	wantFault(t, err, "would carry the proxy's credentials")
}

func TestASecretFlagDoesNotInspectPinnedTLS(t *testing.T) {
	opts := nowhere
	opts.Secrets = []string{"K@a.test"}
	_, err := Parse([]byte("version: 1\n"+inRule("protocol: tls")), opts)
	wantFault(t, err, "--secret: K cannot reach a.test")
	n := parse(t, "network: {allow: [{host: '*.test', protocol: tls}, {host: '*.test', protocol: https}]}", opts).Network
	wantEqual(t, n.Protocols(Target{Host: "a.test", Port: 443}), []string{"https"})
	wantEqual(t, n.Protocols(Target{Host: "b.test", Port: 443}), []string{"tls", "https"})
	wantVerdict(t, "beside ssh", parse(t, inRule("protocol: ssh"), opts).Network.DecideRequest(requestWith("GET")), "allow --secret")
}

func TestEachSettingChangesTheDigest(t *testing.T) {
	seen := map[string]string{}
	for _, text := range []string{
		"", "capture: full", "capture: off", "capture: {opaque: true}", "capture: {size: 2MiB}", "limits: {egress: 1B}", "limits: {egress: 2B}",
		"network: {proxy: none}", "network: {proxy: 'http://a.test'}", inRule("port: 1"), inRule("port: 1-2"), inRule("port: 1, protocol: tcp"),
		inRule("rate: 1/s"), inRule("rate: 1/m"), inRule("upgrade: [websocket]"), inRule("headers: {A: 'a*'}"), inRule("headers: {A: {exact: 'a*'}}"),
		inRule("headers: {A: {regex: 'a*'}}"), inRule("headers: {A: {present: true}}"), inRule("headers: {A: {present: false}}"),
		"secrets: {A: {from: 'cmd:a', hosts: [a.b]}}", "secrets: {A: {from: 'cmd:b', hosts: [a.b]}}", "secrets: {A: {from: 'cmd:a', hosts: [a.b], refresh: 1m}}",
		inOAuth("token_url: 'https://a.test', client_id: a"), inOAuth("token_url: 'https://a.test', client_id: a, scopes: [b]"),
	} {
		digest := parse(t, text, nowhere).Digest
		if other, again := seen[digest]; again {
			t.Errorf("%q and %q have one digest", text, other)
		}
		seen[digest] = text
	}
}
