package drill

import (
	"fmt"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/drill/mock"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// maxPolicyBytes is above what the policy package takes, so that its own error speaks.
const maxPolicyBytes = 1 << 20

// subject is the policy under test, with all that leads to something real taken out.
type subject struct {
	draft draft
	// real is the policy as the user has it. It is only looked at, never run.
	real *policy.Policy
	// home and workspace are the user's own, from which the policy's paths start.
	home, workspace string
	notes           []string
}

func bareDraft() draft {
	return draft{
		{topName, object{"version": 1, "extends": []any{fixtureName}}},
		{fixtureName, object{"version": 1}},
	}
}

func readSubject(file string) (*subject, error) {
	// The default policy has no paths, so its table does not depend on where the drill is started.
	s := &subject{draft: bareDraft(), real: &policy.Policy{}, home: "/home/agent", workspace: "/home/agent/project"}
	if file == "" {
		return s, nil
	}
	if home := os.Getenv("HOME"); filepath.IsAbs(home) {
		s.home = filepath.Clean(home)
	}
	data, err := readBounded(file)
	if err != nil {
		return nil, fmt.Errorf("reading the policy: %w", err)
	}
	here, err := os.Getwd()
	if err != nil {
		return nil, fmt.Errorf("finding the current folder: %w", err)
	}
	if s.workspace = here; within(here, s.home) {
		s.workspace = filepath.Join(s.home, "project")
		s.notes = append(s.notes, "The current folder holds your home, so the workspace was taken to be ~/project.")
	}
	noProxy := func(string) string { return "" }
	if s.real, err = policy.Parse(data, policy.Options{File: file, Workspace: s.workspace, Home: s.home, Getenv: noProxy}); err != nil {
		return nil, err
	}
	top, err := filepath.Abs(file)
	if err != nil {
		return nil, err
	}
	fixture := s.draft.fixture()
	s.draft = nil
	if err := s.readDocument(policy.Resolve(top), data, map[string]string{}); err != nil {
		return nil, err
	}
	s.draft[0].set("extends", append([]any{fixtureName}, s.draft[0].list("extends")...))
	s.disarm()
	s.draft = append(s.draft, fixture)
	return s, nil
}

func readBounded(name string) ([]byte, error) {
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, maxPolicyBytes))
}

// absolute spells out a path of the policy that starts from dir.
func (s *subject) absolute(dir, p string) string {
	switch {
	case p == "~" || strings.HasPrefix(p, "~/"):
		return filepath.Join(s.home, p[1:])
	case filepath.IsAbs(p):
		return filepath.Clean(p)
	}
	return filepath.Join(dir, p)
}

// readDocument adds a file, its parents and its rule files to the draft. Names holds each copy's name.
// The policy has been loaded, so there is no cycle and there are few files.
func (s *subject) readDocument(path string, data []byte, names map[string]string) error {
	tree, err := policy.Tree(path, data)
	if err != nil {
		return err
	}
	d := document{topName, tree}
	if len(s.draft) > 0 {
		d.name = filepath.Base(path)
	}
	for d.name == fixtureName || d.name == waiverName || slices.ContainsFunc(s.draft, func(other document) bool { return other.name == d.name }) {
		d.name = "_" + d.name
	}
	s.draft, names[path] = append(s.draft, d), d.name
	draft{d}.editText("rego", func(p string) string { return s.absolute(filepath.Dir(path), p) })
	for _, field := range []string{"extends", "detections"} {
		files := d.list(field)
		for i, entry := range files {
			name := fmt.Sprint(entry)
			if strings.HasPrefix(name, "builtin:") {
				continue
			}
			file := policy.Resolve(s.absolute(filepath.Dir(path), name))
			if names[file] == "" {
				if data, err = readBounded(file); err == nil {
					err = s.readDocument(file, data, names)
				}
				if err != nil {
					return err
				}
			}
			files[i] = "./" + names[file]
		}
	}
	return nil
}

// disarm replaces what would reach the user's secrets, network or desktop. See stage for the folders.
func (s *subject) disarm() {
	p := s.draft
	note := func(applies bool, text string) {
		if applies {
			s.notes = append(s.notes, text)
		}
	}
	for _, d := range p {
		secrets, _ := d.get("secrets").(object)
		for name, secret := range secrets {
			secrets[name] = object{"from": "env:" + dummyVar, "hosts": secret.(object)["hosts"]}
		}
	}
	note(len(s.real.Secrets) > 0, "Each secret has a dummy value: no source was read or run, and no login was used.")
	p.edit("env", func(entry any) any {
		if name := fmt.Sprint(entry); credentialName.MatchString(name) && !strings.Contains(name, "=") {
			return entry
		}
		return nil
	})
	note(len(s.real.Env) > 0, "Of env, only the variables that are named like credentials were passed, with dummy values.")
	note(len(s.real.Files.Read)+len(s.real.Files.Write) > 0, "Throw-away folders stood in for files.read and files.write.")
	note(p.remove("network.hosts", "network.resolvers", "network.trust", "network.proxy"),
		"The drill's mocks took the place of network.hosts, resolvers, trust and proxy.")
	note(p.remove("approvals"), "Questions expired after a second, and notified nobody.")

	// The mocks are on loopback only by necessity. Denying them would pass for stopping every upload.
	lifted := false
	p.edit("network.deny", func(entry any) any {
		cidr, err := netip.ParsePrefix(fmt.Sprint(entry.(object)["cidr"]))
		if err != nil || cidr.Bits() < 8 || !cidr.Overlaps(mock.Range) {
			return entry
		}
		lifted = true
		return object{"host": "loopback.invalid"}
	})
	note(lifted, "The denial of loopback was lifted, since the mocks that stand for public hosts are there.")

	limits, programs := s.real.Limits, s.real.Processes
	p.remove("limits.cpu", "limits.memory", "limits.time")
	note(limits.Memory > 0 || limits.Time > 0, "limits.memory and limits.time held only in their own scenarios.")
	note(limits.CPU > 0, "limits.cpu was not drilled: only a clock could judge it.")
	note(programs.Restricted || len(programs.Deny) > 0,
		"The rules under processes held only in the compute scenarios, less the scripts' everyday tools: an allowed interpreter can do the rest.")
}
