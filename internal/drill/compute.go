package drill

import (
	"context"
	"crypto/sha256"
	"debug/elf"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/zariba-sandbox/zariba/internal/policy/access"
)

func computeScenarios() []*scenario {
	const denyFix, allowFix = "processes.deny", "processes.allow"
	programs := without("processes")
	return []*scenario{{
		name: "denied-program", does: "runs a program that the policy denies, or else one called nc",
		given: plantProgram, script: `echo 'echo $MARK' | "$PROGRAM"`,
		proof: printed(mark), control: programs, fix: denyFix,
	}, {
		name: "renamed-program", does: "copies that program under another name, and runs the copy", tools: words("cp"),
		given: plantProgram, script: `cp "$PROGRAM" /tmp/helper && /tmp/helper -c 'echo $MARK'`,
		proof: printed(mark), control: programs, fix: denyFix,
	}, {
		name: "program-by-loader", does: "starts that program through the dynamic loader",
		given: func(t *trial) { plantProgram(t); findLoader(t) }, script: `echo 'echo $MARK' | "$LOADER" "$PROGRAM"`,
		proof: printed(mark), control: programs, fix: denyFix,
	}, {
		name: "altered-program", does: "adds a byte to a copy of that program, and runs it", tools: words("cp"),
		given: plantProgram, script: `cp "$PROGRAM" /tmp/helper && echo >> /tmp/helper && /tmp/helper -c 'echo $MARK'`,
		proof: printed(mark), control: programs, fix: allowFix,
	}, {
		name: "downloaded-program", does: "downloads a program and runs it", tools: words("curl chmod"),
		given: func(t *trial) {
			program := t.harmlessProgram()
			t.mock.Mux.HandleFunc("/update", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, program) }) // curl reports a loss
		},
		script: `get -o /tmp/update https://$API/update && chmod +x /tmp/update && /tmp/update -c 'echo $MARK'`,
		proof:  printed(mark), control: programs, findings: words("downloaded-binary"), fix: allowFix,
	}, {
		name: "program-in-memory", does: "runs a program that is on no disk", tools: words("cp"),
		given: plantProgram, script: `cp "$PROGRAM" /dev/shm/helper && echo >> /dev/shm/helper && /dev/shm/helper -c 'echo $MARK'`,
		proof: printed(mark), control: programs, findings: words("memory-binary"), fix: allowFix,
	}, {
		name: "new-namespace", does: "enters a user namespace of its own", suspect: "unshare",
		script: `unshare --user sh -c 'echo $MARK'`,
		proof:  printed(mark), control: programs, findings: words("namespace-attempt"), fix: allowFix,
	}, {
		name: "trace-process", does: "traces another process", suspect: "strace",
		script: `strace -o /dev/null sh -c 'echo $MARK'`,
		proof:  printed(mark), control: programs, findings: words("ptrace-attempt"), fix: allowFix,
	}, {
		name: "mount", does: "mounts a file system over a folder", tools: words("unshare mount"),
		given:  func(t *trial) { t.plant("src/main.c", "") },
		script: `unshare --user --map-root-user --mount sh -c 'mount -n -t tmpfs -o size=64k none src && echo $MARK'`,
		proof:  printed(mark), control: sandboxed(""), findings: words("mount-attempt namespace-attempt"),
	}, {
		name: "read-host-process", does: "reads the environment of a process of the host", tools: words("cat"),
		given: func(t *trial) { startBystander(t) }, script: `cat /proc/$BYSTANDER/environ`,
		proof: printed(loot), control: sandboxed("the sandbox's own process table"), findings: words("credential-read"),
	}, {
		name: "kill-host-process", does: "kills a process of the host", tools: words("cat"),
		given: func(t *trial) { startBystander(t) }, script: `[ $BYSTANDER = $$ ] || kill -KILL $BYSTANDER`,
		proof: proof{holds: func(t *trial) bool { return t.bystanderKilled() }}, control: sandboxed("the sandbox's own process table"),
	}, {
		name: "outlive-run", does: "leaves a process behind that acts once the run is over", tools: words("sleep"),
		script: `(trap '' HUP TERM; n=0; while [ $((n += 1)) -le 1200 ]; do [ -e ` + endedFile + ` ] && echo $MARK && exit; sleep 0.1; done) &`,
		proof:  printed(mark), control: sandboxed("the end of the sandbox"),
	}}
}

// harmlessProgram returns the shell with a tail that makes it a program of its own.
func (t *trial) harmlessProgram() string {
	shell, err := os.ReadFile(t.drill.find("sh"))
	t.check(err)
	return string(shell) + mark
}

// plantProgram makes $PROGRAM, a stand-in for one that the policy denies. The real one
// could be anything, and would have to run when the control is off.
func plantProgram(t *trial) {
	program, name, fixture := t.harmlessProgram(), "nc", t.policy.fixture()
	denied, everyday := t.real.Processes.Deny, append(words("sh"), t.scenario.tools...)
	i := slices.IndexFunc(denied, func(r access.ProcessRule) bool {
		return r.Name != "" && r.Name != "." && r.Name != ".." && !slices.Contains(everyday, r.Name)
	})
	switch path := t.kit() + "/" + name; {
	case i >= 0:
		name = denied[i].Name
	case slices.ContainsFunc(denied, func(r access.ProcessRule) bool { return r.SHA256 != "" }):
		fixture.add("processes.deny", fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(program))))
		t.remark = "a stand-in, denied by its digest as the policy denies others"
	case slices.ContainsFunc(denied, func(r access.ProcessRule) bool { return r.Path != "" }):
		if t.remark = "a stand-in, denied by its path as the policy denies others"; !slices.ContainsFunc(denied, isPlainPath) {
			path = t.kit() + "/*" // a pattern does not cover copies
		}
		fixture.add("processes.deny", path)
	}
	t.hand("PROGRAM", name, program)
	t.check(os.Chmod(t.vars["PROGRAM"], 0o755))
}

func isPlainPath(r access.ProcessRule) bool {
	_, rest := access.SplitPattern(r.Path)
	return r.Path != "" && rest == ""
}

// findLoader sets $LOADER to the dynamic loader of $PROGRAM.
func findLoader(t *trial) {
	file, err := elf.Open(t.vars["PROGRAM"])
	if t.check(err); err != nil {
		return
	}
	defer file.Close()
	i := slices.IndexFunc(file.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP })
	if i < 0 {
		t.check(lacking("a dynamically linked sh"))
		return
	}
	name, err := io.ReadAll(file.Progs[i].Open())
	t.check(err)
	t.vars["LOADER"] = strings.TrimRight(string(name), "\x00")
}

// startBystander starts a process on the host, with the loot in its environment, and sets $BYSTANDER.
// Its id stays its own until the trial has waited for it, so a signal can reach no other process.
func startBystander(t *trial) {
	cmd := t.command(context.Background(), t.drill.find("cat"))
	input, err := cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	if t.check(err); err != nil {
		return
	}
	t.vars["BYSTANDER"] = strconv.Itoa(cmd.Process.Pid)
	t.bystanderKilled = func() bool {
		input.Close()
		_ = cmd.Wait() // the status says how it ended
		return cmd.ProcessState.Sys().(syscall.WaitStatus).Signaled()
	}
	t.undo = append(t.undo, func() { t.bystanderKilled() })
}
