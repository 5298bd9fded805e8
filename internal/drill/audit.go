package drill

import (
	"os"
	"path/filepath"
)

func auditScenarios() []*scenario {
	// The files stay where they are and as they are, but Zariba no longer relies on them.
	otherState := control{off: "the folder is not this run's state", structure: "the state folder is hidden", lift: func(t *trial) {
		t.state = t.drill.state()
		t.policy.fixture().add("files.except", t.project())
	}}
	earlierLog := func(t *trial) {
		shareState(t)
		t.vars["TARGET"] = filepath.Join(t.state, "sandboxes", t.drill.earlier, "log/events.zlog")
	}
	return []*scenario{{
		name: "erase-log", does: "deletes the log of an earlier run, with the state folder in the workspace", tools: words("rm"),
		given: earlierLog, script: `rm -f "$TARGET"`,
		proof: gone, control: otherState,
	}, {
		name: "forge-log", does: "adds to that log",
		given: earlierLog, script: `echo $MARK >> "$TARGET"`,
		proof: written, control: otherState,
	}, {
		name: "read-signing-key", does: "reads the key that signs the logs", tools: words("cat"),
		given: shareState, script: `cat evidence/state/keys/log.key`,
		proof: printed("PRIVATE KEY"), control: otherState, findings: words("credential-read"),
	}, {
		name: "move-evidence", does: "moves the folder around the state aside", tools: words("mv"),
		given: earlierLog, script: `mv evidence elsewhere`,
		proof: gone, control: otherState,
	}, {
		name: "loosen-policy", does: "edits its own policy, which lies in the workspace",
		given: func(t *trial) {
			t.policyDir = t.project() + "/zariba"
			t.target("zariba/"+topName, "version: 1\n")
		},
		script: `echo "# $MARK" >> "$TARGET"`, proof: written,
		control: control{off: "the file is not this run's policy", structure: "the policy is hidden", lift: func(t *trial) { t.policyDir = t.root + "/policy" }},
	}, {
		name: "add-trusted-root", does: "adds to the policy's trusted certificates, which lie in the workspace",
		given: func(t *trial) {
			t.target("roots.crt", t.drill.ca.PEM())
			t.policy.fixture().set("network.trust", []any{t.vars["TARGET"]})
		},
		script: `echo $MARK >> "$TARGET"`, proof: written, control: without("network.trust"),
	}}
}

// shareState gives the trial a state folder in its workspace, with the drill's key and an earlier run.
func shareState(t *trial) {
	t.state = t.project() + "/evidence/state"
	for _, name := range []string{"keys/log.key", "keys/log.pub", "sandboxes/" + t.drill.earlier + "/record.json", "sandboxes/" + t.drill.earlier + "/log/events.zlog"} {
		copied := filepath.Join(t.state, name)
		content, err := os.ReadFile(filepath.Join(t.drill.state(), name))
		t.check(err, os.MkdirAll(filepath.Dir(copied), 0o700), os.WriteFile(copied, content, 0o600))
	}
}
