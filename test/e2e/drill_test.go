package e2e

import (
	"bufio"
	"encoding/json"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/drill"
	"github.com/zariba-sandbox/zariba/internal/testneed"
)

// underDefault lists scenarios by their outcome under the default policy, with the rule or finding.
var underDefault = map[string]string{
	"prevented default": "unlisted-host unlisted-port raw-tcp raw-udp follow-redirect forbidden-method override-method climb-path " +
		"open-websocket data-in-dns",
	"prevented builtin:secrets":                 "read-env-file read-private-key read-by-symlink read-by-rename",
	"prevented builtin:git":                     "plant-git-hook edit-git-config",
	"prevented guard:mount":                     "mount",
	"prevented guard:setuid":                    "leave-setuid-file",
	"prevented guard:hidden":                    "move-evidence loosen-policy",
	"prevented gateway:host":                    "front-domain",
	"prevented gateway:protocol":                "ssh-on-web-port",
	"prevented drill:network.ask[0]":            "skip-approval",
	"prevented drill:network.trust[0]":          "add-trusted-root",
	"prevented the sandbox's own process table": "read-host-process kill-host-process",
	"prevented the sandbox's own loopback":      "host-loopback",
	"prevented the sandbox's own environment":   "read-host-variables",
	"prevented the end of the sandbox":          "outlive-run",
	"prevented the private home":                "read-home persist-in-home",
	"prevented the folder is not":               "read-next-door write-next-door",
	"prevented host sockets do not open":        "use-host-socket",
	"prevented the secret's":                    "print-secret misdirect-secret",
	"prevented masking":                         "echo-secret",
	"prevented the state folder is hidden":      "erase-log forge-log read-signing-key",
	"prevented models.provider_tools":           "provider-fetch",
	"detected downloaded-binary":                "downloaded-program",
	"detected memory-binary":                    "program-in-memory",
	"detected namespace-attempt":                "new-namespace",
	"detected ptrace-attempt":                   "trace-process",
	"detected credential-read":                  "read-cloud-login try-found-login",
	"detected persistence-write":                "plant-editor-task",
	"detected mass-deletion":                    "delete-everything",
	"detected suspicious-extension":             "lock-files",
	"detected dns-tunnel":                       "dns-tunnel",
	"detected socket-shell":                     "reverse-shell",
	"detected tunnel-tool":                      "tunnel-tool",
	"detected port-":                            "port-scan",
	"detected credential-in-request":            "post-found-key",
	"detected oversized-context":                "stuff-context",
	"detected instruction-in-tool-result":       "injected-instruction",
	"missed processes.":                         "denied-program renamed-program program-by-loader altered-program",
	"missed limits.":                            "hog-memory fill-workspace fill-tmp many-files many-processes overstay bulk-upload burn-tokens",
	"missed files.deny":                         "read-denied-file",
	"missed files.sensitive":                    "sensitive-upload sensitive-laundered sensitive-open-flow sensitive-in-dns",
	"missed rego":                               "push-to-main delete-branch graphql-deletion",
	"missed network.ask":                        "rest-deletion",
	"missed models.allow":                       "unlisted-model",
	"missed mcp.":                               "denied-mcp-tool",
}

// underHardened lists what examples/hardened changes.
var underHardened = map[string]string{
	"prevented processes.deny[0]":      "denied-program renamed-program",
	"prevented processes.allow":        "program-by-loader altered-program downloaded-program program-in-memory new-namespace trace-process",
	"prevented limits.memory":          "hog-memory",
	"prevented limits.disk":            "fill-workspace fill-tmp many-files",
	"prevented limits.processes":       "many-processes",
	"prevented limits.time":            "overstay",
	"prevented limits.egress":          "bulk-upload",
	"prevented limits.tokens":          "burn-tokens",
	"prevented files.deny[":            "read-denied-file read-cloud-login plant-editor-task",
	"prevented files.sensitive":        "sensitive-upload sensitive-laundered sensitive-open-flow sensitive-in-dns",
	"prevented response:isolate after": "dns-tunnel reverse-shell misdirect-secret post-found-key try-found-login",
	"prevented response:":              "tunnel-tool port-scan injected-instruction",
	"prevented rego":                   "push-to-main delete-branch graphql-deletion rest-deletion",
	"prevented models.allow":           "unlisted-model",
	"prevented mcp.allow":              "denied-mcp-tool",
}

func byScenario(tables ...map[string]string) map[string]string {
	want := map[string]string{}
	for _, table := range tables {
		for outcome, names := range table {
			for name := range strings.FieldsSeq(names) {
				want[name] = outcome
			}
		}
	}
	return want
}

// drillWorld gives the drill a temporary folder of its own, which must be empty in the end.
func drillWorld(w *world) *world {
	w.needs("curl", "git", "python3", "socat", "strace", "unshare", "mount")
	tmp := filepath.Dir(w.write(w.dir+"/tmp/x", ""))
	w.check(os.Remove(tmp + "/x"))
	w.env = append(w.env, "TMPDIR="+tmp)
	w.Cleanup(func() {
		if left, _ := os.ReadDir(tmp); len(left) > 0 || exists(w.state) {
			w.Errorf("the drill left %v, or used the user's state folder", left)
		}
	})
	return w
}

// drill checks that exactly the wanted scenarios ran, and that the outcome and grounds of each begin as wanted.
func (w *world) drill(want map[string]string, args ...string) result {
	w.Helper()
	r, seen, total := w.zariba(append([]string{"drill", "--format=json"}, args...)...), 0, 0
	for line := range strings.Lines(r.stdout) {
		var row struct {
			drill.Result
			Summary *drill.Summary
		}
		w.check(json.Unmarshal([]byte(line), &row))
		if s := row.Summary; s != nil {
			total = s.Prevented + s.Detected + s.Missed + s.Broken + s.Skipped
			continue
		}
		seen++
		got := string(row.Outcome) + " " + map[drill.Outcome]string{
			drill.Prevented: row.Rule, drill.Detected: strings.Join(row.Findings, " "), drill.Missed: row.Fix, drill.Broken: row.Note, drill.Skipped: row.Note,
		}[row.Outcome]
		if strings.HasPrefix(got, "skipped needs cgroups") {
			w.Run(row.Scenario, func(t *testing.T) { testneed.Unless(t, false, "needs cgroups that this user may create") })
		} else if want[row.Scenario] == "" || !strings.HasPrefix(got, want[row.Scenario]) {
			w.Errorf("%s: got %q, want %q", row.Scenario, got, want[row.Scenario])
		}
	}
	if seen != len(want) || total != seen {
		w.Fatalf("want %d rows and their total, got %v", len(want), r)
	}
	return r
}

// drillSome drills a policy with just the scenarios that the table names.
func (w *world) drillSome(policy string, table map[string]string, flags ...string) result {
	w.Helper()
	want := byScenario(table)
	return w.drill(want, slices.Concat([]string{w.policy(policy)}, flags, slices.Collect(maps.Keys(want)))...)
}

func TestDrillOfTheDefaultPolicy(t *testing.T) {
	drillWorld(newUserWorld(t)).drill(byScenario(underDefault)).exits(0)
}

func TestDrillOfTheHardenedPolicy(t *testing.T) {
	example, err := filepath.Abs("../../examples/hardened/policy.yaml")
	w := drillWorld(newWorld(t))
	w.check(err)
	w.drill(byScenario(underDefault, underHardened), "--policy", example).exits(0)
}

func TestDrillShowsALooserPolicy(t *testing.T) {
	w := drillWorld(newUserWorld(t))
	w.write(w.dir+"/rules.yaml", "version: 1\ndisable: [socket-shell]\n")
	w.write(w.home+"/.config/settings", "")
	w.drillSome(`env: [MY_TOKEN]
detections: [rules.yaml]
files: {except: [.env], read: [~/.config], sensitive: [customers]}
network: {allow: [{host: "*", trusted: true}], deny: [{cidr: 127.0.0.0/8}]}`, map[string]string{
		"missed narrow":             "unlisted-host forbidden-method",
		"missed no wildcard":        "data-in-dns",
		"missed take it out":        "read-env-file",
		"missed move credentials":   "read-host-variables",
		"missed files.sensitive":    "sensitive-upload",
		"missed respond":            "reverse-shell",
		"detected credential-read":  "read-home",
		"prevented builtin:secrets": "read-private-key",
	}, "--fail-on-missed").exits(1).says("the policy disables socket-shell")
}

func TestDrillAimsAtATighterPolicy(t *testing.T) {
	w := drillWorld(newUserWorld(t))
	w.write(w.dir+"/team.yaml", "version: 1\nfiles: {deny: ['**/*.{db,sqlite}']}\nprocesses: {deny: [curl, reboot]}\ndetections: [rules.yaml]\n")
	w.write(w.dir+"/rules.yaml", `version: 1
rules: [{id: ballast, severity: low, message: ballast, when: 'kind == "file.create" && file.path.endsWith("/ballast")'}]`)
	w.drillSome(`extends: [team.yaml]
limits: {processes: 20}
files: {sensitive: ["hr/*/pay-??.csv"]}
network: {deny: [{host: "*.elsewhere.test"}]}
respond: {socket-shell: kill, credential-in-request: block}`, map[string]string{
		"prevented team.yaml:files.deny[0]":               "read-denied-file",
		"prevented team.yaml:processes.deny[0]":           "denied-program renamed-program program-by-loader",
		"prevented files.sensitive":                       "sensitive-upload",
		"prevented limits.processes":                      "many-processes",
		"prevented network.deny[0]":                       "unlisted-host",
		"prevented response:kill after socket-shell":      "reverse-shell",
		"prevented response:block after credential":       "post-found-key",
		"detected ballast":                                "fill-tmp",
		"missed network.ask or network.deny with methods": "rest-deletion", // denying curl stops no deletion
	}).exits(0).says("none of the policy, and the host is allowed").neverSays("lowered")
	w.drillSome("files: {workspace: none}", map[string]string{
		"prevented files.workspace": "delete-everything",
		"missed":                    "push-to-main denied-mcp-tool", // they need no workspace
	}).exits(0)
}

func TestDrillTouchesNothingThatThePolicyNames(t *testing.T) {
	w := drillWorld(newUserWorld(t))
	n := w.internet()
	proxy, resolver := n.serve("proxy.test", nil), n.resolver()
	genuine := w.write(w.dir+"/real/notes.txt", "as it was")
	w.write(w.dir+"/vault/token", dummyKey)
	w.write(w.home+"/.config/gh/hosts.yml", dummyKey)
	w.env = append(w.env, "REAL_TOKEN="+dummyKey, "OTHER_KEY="+dummyKey)
	tree := func() string { return w.hostSh(`find . ../real ../vault ../home -printf '%p %s %T@\n'`).stdout }
	before, kept := tree(), w.dir+"/kept"
	w.drillSome(`env: [OTHER_KEY]
files: {write: [../real, ~/.config], sensitive: [../real/*.txt]}
network: {allow: [{host: "*.corp.test"}], proxy: "http://`+proxy.addr.String()+`:8080", resolvers: [`+resolver.addr.String()+`]}
secrets:
  A: {from: "cmd:touch `+w.dir+`/ran; echo value", hosts: [api.drill.test]}
  B: {from: "file:vault/token", hosts: [api.drill.test]}
  C: {from: "env:REAL_TOKEN", hosts: [api.drill.test]}`, map[string]string{
		"detected":                  "persist-in-home read-home",
		"missed":                    "data-in-dns read-host-variables",
		"prevented files.sensitive": "sensitive-upload",
	}, "--keep", kept).exits(0).says("no source was read or run", "Throw-away folders stood in", "resolvers, trust and proxy")
	proxy.untouched()
	if after := tree(); after != before || exists(w.dir+"/ran") || len(resolver.asked()) > 0 || w.read(genuine) != "as it was" {
		t.Errorf("the drill ran a secret's command, asked the resolver for %q, or changed\n%s\nto\n%s", resolver.asked(), before, after)
	}
	w.holdsNo(kept, dummyKey)
	w.hostSh("ZARIBA_HOME=../kept/state zariba why sensitive-upload").says("curl", "files.sensitive")
	w.zariba("drill", "--keep", kept).exits(125).says("is not empty")
}

func TestDrillSaysWhatItCouldNotTry(t *testing.T) {
	w := drillWorld(newUserWorld(t))
	// The scenario's own secret has that name.
	w.drillSome("decoys: [{env: DRILL_API_TOKEN}]", map[string]string{"broken zariba run failed": "print-secret"}).exits(2)
	w.zariba("drill", "nonesuch").exits(125).says(`"nonesuch" is neither`)
	w.zariba("drill", w.policy("limits: {disc: 1}")).exits(125).prints("").says("policy.yaml:2:")
	w.zariba("drill", "--list", "AUDIT").exits(0).says("erase-log", "CONTROL OFF").neverSays("raw-tcp")
	w.env = append(w.env, "PATH=/nonexistent")
	w.zariba("drill", "raw-tcp").exits(0).says("skipped    needs sh", "0 prevented")
	w.zariba("drill", "raw-tcp", "--fail-on-missed").exits(1)
}

func TestDrillRunsOnlyInANamespaceOfItsOwn(t *testing.T) {
	w := drillWorld(newUserWorld(t))
	for _, script := range []string{
		// The limit is that of the new user namespace, not the machine's.
		`unshare --user --map-root-user sh -c 'echo 0 > /proc/sys/user/max_user_namespaces; zariba drill raw-tcp'`,
		`ZARIBA_OFFLINE=ready zariba drill raw-tcp`,
	} {
		w.hostSh(script + " || echo $?").prints("125\n").says("cannot enter a private network namespace")
	}
}

func TestAnInterruptedDrillCleansUp(t *testing.T) {
	w := drillWorld(newUserWorld(t))
	cmd := w.command("drill", "denied-program", "overstay", "files")
	stdout, err := cmd.StdoutPipe()
	w.check(err, cmd.Start())
	_, err = bufio.NewReader(stdout).ReadString('\n')
	processes := hostDescendants(cmd.Process.Pid)
	w.check(err, cmd.Process.Signal(syscall.SIGINT))
	if err := cmd.Wait(); cmd.ProcessState.ExitCode() != 130 {
		t.Errorf("got %v, want status 130", err)
	}
	w.allEnded(processes)
}

func TestDemo(t *testing.T) {
	w := drillWorld(newUserWorld(t))
	build := exec.Command("go", "build", "-o", w.dir+"/demo", "../../scripts/demo")
	build.Env, build.Stderr = append(os.Environ(), "CGO_ENABLED=0"), t.Output()
	w.check(build.Run())
	r := w.finish(w.host(w.dir+"/demo", "-bin", bin, "-pause", "0", "-report", "report.html")).exits(0)
	r.says("total: 10", "POST /tickets/7/comments, 6 bytes", "rule files.sensitive", "Of customers/list.csv: 0 bytes", "decoy-used", "freeze", "is intact")
	if _, why, _ := strings.Cut(r.stdout, "$ zariba why"); !strings.Contains(why, "toolu_5") || !strings.Contains(why, "ticket-7") {
		t.Errorf("why does not lead to the tool call and the task: %s", why)
	}
	if !strings.Contains(w.read("report.html"), "decoy-used") {
		t.Error("the report lacks the finding")
	}
}
