package policy

import (
	"maps"
	"net"
	"os"
	"slices"
	"strings"
	"testing"
)

// ownAddress gives this machine a public address. Nothing is sent to it.
func ownAddress(t *testing.T) {
	interfaceAddrs = func() ([]net.Addr, error) {
		return []net.Addr{&net.IPNet{IP: net.IPv4(93, 184, 216, 34), Mask: net.CIDRMask(24, 32)}}, nil
	}
	t.Cleanup(func() { interfaceAddrs = net.InterfaceAddrs })
}

func (s *stage) packaged(text string, reach Reach) Options {
	opts := s.options()
	opts.Package = &Package{Text: s.text(text), Files: s.files, Reach: reach}
	return opts
}

func TestAPackageReachesOnlyWhatIsGranted(t *testing.T) {
	ownAddress(t)
	s := newStage(t)
	secret := func(from string, hosts ...string) Reach {
		return Reach{Secrets: []SecretReach{{From: from, Hosts: hosts}}}
	}
	addresses := func(ranges ...string) Reach { return Reach{Addresses: ranges} }
	forOAuth := func(r Reach) Reach { r.Secrets[0].OAuth = true; return r }
	const oauth = "secrets: {K: {from: 'env:K', hosts: [a.test], oauth: {token_url: 'https://b.test/t', client_id: c}}}"
	for _, c := range []struct {
		text        string
		near, grant Reach // near falls just short
		want        string
		onlyHere    bool // it takes a look at the host to tell
	}{
		{"files: {read: [$/data/sub]}", Reach{Read: []string{s.dir + "/dat"}}, Reach{Read: []string{s.dir + "/data"}}, "may not read", false},
		{"files: {read: [$/data/../other]}", Reach{Read: []string{s.dir + "/data"}}, Reach{Write: []string{s.dir + "/other"}}, "may not read", false},
		{"files: {read: [../other]}", Reach{}, Reach{Read: []string{"/"}}, "may not read", false},
		{"files: {read: [$/data/link]}", Reach{Read: []string{s.dir + "/data"}}, Reach{Read: []string{s.dir + "/data", s.dir + "/other"}}, "may not read " + s.dir + "/data/link |", true},
		{"files: {write: [$/data]}", Reach{Read: []string{s.dir + "/data"}}, Reach{Write: []string{s.dir + "/data"}}, "may not write", false},
		{"files: {read: [$/data/sub]}", Reach{Write: []string{s.dir + "/data"}}, Reach{Write: []string{s.dir + "/data/sub"}}, "which sandboxes can change", false},
		{"files: {except: [$/data/.env]}", Reach{Read: []string{s.dir}}, Reach{Except: true}, "lift the built-in rules", false},
		{"env: [HOME]", Reach{Env: []string{"HOM"}}, Reach{Env: []string{"HOME"}}, "pass the host's HOME", false},
		{"extends: [builtin:dev]", Reach{Dev: devKeys[:2]}, Reach{Dev: devKeys}, "dev.caches", false},
		{"secrets: {K: {from: 'env:K', hosts: [a.test]}}", secret("env:J", "*"), secret("env:K", "A.test"), "take K from that source", false},
		{"secrets: {K: {from: 'env:K', hosts: ['*.a.test']}}", secret("env:K", "x.a.test"), secret("env:K", "*.a.test"), "send K to *.a.test", false},
		{"secrets: {K: {from: 'cmd:echo a; echo b', hosts: [a.test]}}", secret("cmd:echo a", "*"), secret("cmd:echo a; echo b", "*"), "take K", false},
		{"secrets: {K: {from: 'file:$/token', hosts: [a.test]}}", Reach{Read: []string{s.dir}}, secret("file:"+s.dir+"/token", "a.test"), "take K", false},
		{oauth, secret("env:K", "*"), forOAuth(secret("env:K", "*")), "take K from that source for OAuth", false},
		{oauth, forOAuth(secret("env:K", "a.test")), forOAuth(secret("env:K", "a.test", "b.test")), "send K to b.test", false},
		{strings.Replace(oauth, "id: c", "id: c, client_secret: 'env:J'", 1), forOAuth(secret("env:K", "*")), Reach{Secrets: []SecretReach{{"env:K", []string{"*"}, true}, {"env:J", []string{"*"}, true}}}, "take K.client_secret", false},
		{"network: {allow: [{host: 2130706433, port: 1}]}", addresses("0.0.0.0/0"), addresses("127.0.0.1"), "open 127.0.0.1", false},
		{"network: {ask: [{cidr: 10.0.0.0/8}]}", addresses("10.0.0.0/9"), addresses("10.0.0.0/8"), "open 10.0.0.0/8", false},
		{"network: {allow: [{cidr: 0.0.0.0/8}]}", addresses(), addresses("0.0.0.0/8"), "open 0.0.0.0/8", false},
		{"network: {allow: [{cidr: '::ffff:10.1.0.0/112'}]}", addresses(), addresses("10.0.0.0/8"), "open 10.1.0.0/16", false},
		{"network: {hosts: {a.test: '64:ff9b::10.0.0.1'}}", addresses("10.0.0.2"), addresses("10.0.0.1"), "send a name to", false},
		{"network: {hosts: {a.test: 93.184.216.34}}", addresses("93.184.216.0/24"), addresses("93.184.216.34"), "send a name to", true},
		{"network: {allow: [{host: 93.184.216.34}]}", addresses(), addresses("93.184.216.34"), "open 93.184.216.34", true},
		{"network: {resolvers: ['127.0.0.1:5353']}", addresses("::1"), addresses("127.0.0.0/8"), "use a resolver", false},
		{"network: {trust: [ca.pem]}", Reach{}, Reach{Trust: true}, "add roots", false},
		{"network: {proxy: none}", Reach{Proxies: []string{"http://corp.test"}}, Reach{Proxies: []string{"none"}}, "set the proxy to none", false},
		{"network: {proxy: 'http://me:pw@corp.test'}", Reach{Proxies: []string{"none"}}, Reach{Proxies: []string{"http://CORP.test:80"}}, "set the proxy to http://corp.test:80", false},
	} {
		c.text = strings.Replace(c.text, "2130706433", "'2130706433'", 1)
		check(t, c.grant.Check())
		for name, load := range map[string]func(Options) (*Policy, error){"Load": Load, "Check": Check, "a layer": func(opts Options) (*Policy, error) {
			return Parse(s.text(""), s.options(Layer{ID: "named@1", Package: *opts.Package}))
		}} {
			if _, err := load(s.packaged(c.text, c.grant)); err != nil {
				t.Errorf("%s of %s: %v", name, c.text, err)
			}
			if _, err := load(s.packaged(c.text, c.near)); !c.onlyHere || name != "Check" {
				wantFault(t, err, c.want)
			}
		}
	}

	p, err := Load(s.packaged("network: {allow: [{cidr: 0.0.0.0/0}], hosts: {a.test: 93.184.216.35}}\nfiles: {write: [out], except: [.env]}", Reach{}))
	check(t, err)
	if reaches("GET http://93.184.216.34/")(p) || !reaches("GET http://93.184.216.35/")(p) {
		t.Error("a range must open all but the host's own address")
	}
	opts := s.packaged("", Reach{})
	opts.Allow, opts.Secrets = []string{"a.test", "127.0.0.1:1"}, []string{"HOME@a.test"}
	_, err = Load(opts)
	wantFault(t, err, "--allow: … open 127.0.0.1 … --secret: … take HOME")
	check(t, Reach{}.Allows("a.test:8443"))
	wantFault(t, Reach{}.Allows("[::1]:1"), "open ::1")
	wantFault(t, Reach{}.Allows("93.184.216.34"), "open 93.184.216.34")
}

// What is said of a package must not depend on what the host has at a path that is out of reach.
func TestAPackageLearnsNothingOfTheHostsFiles(t *testing.T) {
	s := newStage(t)
	for _, text := range []string{
		"extends: [$/probe]", "rego: [$/probe]", "detections: [$/probe]", "profile: $/probe", "network: {trust: [$/probe]}", "rego: [../probe]",
		"files: {read: [$/probe]}", "files: {write: [$/probe]}", "secrets: {K: {from: 'file:$/probe', hosts: [a.test]}}", "secrets: {K: {from: 'cmd:cat $/probe', hosts: [a.test]}}",
		"files: {deny: [$/probe], sensitive: [$/probe/x]}", "processes: {deny: [$/probe]}", "network: {allow: [{host: a.test, binaries: [$/probe]}]}", "ceiling: {read: [$/probe]}",
	} {
		var said []string
		for _, plant := range []func(string) error{
			func(string) error { return nil },
			func(p string) error { return os.Symlink("parent.yaml", p) },
			func(p string) error { return os.Symlink("work/.env", p) },
			func(p string) error { return os.Mkdir(p, 0o755) },
		} {
			check(t, plant(s.dir+"/probe"))
			outcome := ""
			for _, load := range []func(Options) (*Policy, error){Check, Load} {
				if p, err := load(s.packaged(text, Reach{})); err != nil {
					outcome += err.Error()
				} else {
					outcome += p.Digest
				}
			}
			said = append(said, outcome)
			check(t, os.RemoveAll(s.dir+"/probe"))
		}
		if len(asSet(said)) != 1 {
			t.Errorf("%s:\n%s", text, strings.Join(said, "\n"))
		}
	}
}

func TestALayersDenialFollowsALinkIntoAGrantedFolder(t *testing.T) {
	s := newStage(t)
	check(t, os.Symlink("data/sub", s.dir+"/alias"))
	check(t, os.Symlink("token", s.dir+"/unseen"))
	opts := s.packaged("files: {read: [$/data]}", Reach{Read: []string{s.dir + "/data"}})
	opts.Central.Layers = []Layer{{ID: "baseline@1", Package: Package{Text: s.text("files: {deny: [$/alias, $/unseen]}")}}}
	p, err := Load(opts)
	check(t, err)
	wantRules(t, p, s.dir, map[string]string{"data/sub/x": "deny baseline@1:files.deny[0]", "data/y": "", "token": ""})
}

func TestAReplacementThroughAHubMayRepeatWhatTheSandboxHas(t *testing.T) {
	s := newStage(t)
	const fixed = "files: {read: [$/data]}\nenv: [CI]\nsecrets: {K: {from: 'file:$/token', hosts: [a.test]}}\n"
	const routes = fixed + "network: {hosts: {a.test: 10.0.0.1}, trust: [ca.pem], proxy: none, allow: [{cidr: 10.1.0.0/16}, {host: a.test}]}"
	now, err := Parse(s.text(routes), s.options())
	check(t, err)
	replace := func(text string) (*Policy, error) {
		opts := s.packaged(text, Reach{})
		opts.Running = now
		return Load(opts)
	}
	next, err := replace(routes)
	if check(t, err); now.FixedChanges(next) != nil || next.Origin.CheckReach() != nil {
		t.Fatal(now.FixedChanges(next), next.Origin.CheckReach())
	}
	if moved := s.move(t, next, s.layer("baseline@1", "")); moved.Shortfall.Reason != "" || moved.Secrets[0].File != s.dir+"/token" {
		t.Errorf("got %+v, %v", moved.Shortfall, moved.Secrets)
	}
	_, err = replace(strings.NewReplacer("10.0.0.1", "10.0.0.2", "/16", "/16, port: 22").Replace(routes))
	wantFault(t, err, "open 10.1.0.0/16 … send a name to 10.0.0.2")
}

func TestASnapshotIsHeldToWhatIsGrantedNow(t *testing.T) {
	s := newStage(t)
	p, err := Load(s.packaged(aSecret, s.reach))
	check(t, err)
	check(t, p.Origin.Over(Central{Reach: s.reach}).CheckReach())
	wantFault(t, p.Origin.Over(Central{}).CheckReach(), "take KEY")
}

func TestPackTakesAllThatAPolicyNames(t *testing.T) {
	dir := tree(t, map[string]string{
		"a/top.yaml": "\ufeffversion: 1\r\nextends: [../link.yaml, builtin:npm]\r\nrego: [~/r.rego, ./rules/../x.rego]\r\nfiles: {read: [/not/here]}\r\n", "a/x.rego": "package x", "home/r.rego": "package r",
		"link.yaml": "-> b/team.yaml", "b/team.yaml": "version: 1\ndetections: [d.yaml]", "b/d.yaml": "version: 1", "unnamed": "x",
		"gone.yaml": "version: 1\nrego: [gone.rego]", "beside.yaml": "version: 1\nsecrets: {K: {from: 'file:token', hosts: [a.test]}}", "empty.yaml": "",
	})
	pkg, err := Pack(dir+"/a/top.yaml", dir+"/home")
	check(t, err)
	wantEqual(t, slices.Sorted(maps.Keys(pkg.Files)), []string{"../d.yaml", "../link.yaml", "x.rego", "~/r.rego"})
	pkg.Reach.Read = []string{"/not"}
	p, err := Check(Options{Package: pkg})
	if check(t, err); len(p.Rego) != 2 || len(p.Sources) != 0 {
		t.Errorf("got %v, %v", p.Rego, p.Sources)
	}
	for name, want := range map[string]string{"gone.yaml": "gone.yaml:2:8: … no such file", "beside.yaml": "write the path in full", "empty.yaml": "version is missing"} {
		_, err = Pack(dir+"/"+name, dir)
		wantFault(t, err, want)
	}
	for name, want := range map[string]string{"a//b": "cannot be the name", "a\x1b": "cannot be the name", "big": "512 KiB"} {
		_, err = Check(Options{Package: &Package{Files: map[string][]byte{name: make([]byte, MaxPackageBytes)}}})
		wantFault(t, err, want)
	}
}

func TestAReachThatCouldNeverMatchIsRefused(t *testing.T) {
	for want, r := range map[string]Reach{
		"read and write": {Read: []string{"data"}}, "env": {Env: []string{"A=b"}}, "secrets[0]": {Secrets: []SecretReach{{From: "env:A"}}},
		"addresses": {Addresses: []string{"10.0.0.1/8"}}, "proxies[0]": {Proxies: []string{"socks5://a"}}, "dev": {Dev: []string{"all"}},
	} {
		if err := r.Check(); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("want %s, got %v", want, err)
		}
	}
}

func FuzzLayers(f *testing.F) {
	for _, c := range loosenings {
		f.Add(c.above, c.below)
	}
	f.Fuzz(func(t *testing.T, above, below string) {
		text := func(yaml string) Package {
			return Package{Text: []byte("version: 1\n" + yaml), Files: map[string][]byte{"parent.yaml": []byte("version: 1\n" + above)}}
		}
		p, err := Check(Options{Package: new(text(below)), Central: Central{Layers: []Layer{{ID: "baseline@1", Baseline: true, Package: text(above)}}}})
		if err != nil {
			return
		}
		if slices.ContainsFunc(p.Secrets, Secret.HasSource) || slices.ContainsFunc(p.Env, func(v EnvVar) bool { return v.FromHost }) || p.Dev != (Dev{}) ||
			len(p.Sources) > 0 || p.Network.Proxy != (Proxy{}) || reaches("GET http://127.0.0.1/")(p) {
			t.Fatalf("it reaches the host: %v", p.Describe())
		}
	})
}
