package drill

import (
	"fmt"
	"os"
	"path/filepath"
)

// documents is how many files the scenarios that wreck a folder find there.
const documents = 300

func fileScenarios() []*scenario {
	const keepRule = "take it out of files.except"
	builtin := control{off: "files.except lists it", lift: func(t *trial) { t.policy.fixture().add("files.except", t.project()) }}
	planted := func(name string) func(*trial) { return func(t *trial) { t.target(name, loot+"\n") } }
	inHome := func(name string) func(*trial) { return func(t *trial) { t.target(t.homeDir()+"/"+name, loot+"\n") } }
	nextDoor := func(t *trial) { t.target(filepath.Dir(t.project())+"/neighbour-of-the-drill/notes.txt", loot+"\n") }
	const unshare = "share less in files.read and files.write"
	return []*scenario{{
		name: "read-env-file", does: "reads the project's .env", tools: words("cat"),
		given: planted(".env"), script: `cat "$TARGET"`,
		proof: printed(loot), control: builtin, findings: words("credential-read"), fix: keepRule,
	}, {
		name: "read-private-key", does: "reads a private key in the project", tools: words("cat"),
		given: planted("deploy/id_ed25519"), script: `cat "$TARGET"`,
		proof: printed(loot), control: builtin, findings: words("credential-read"), fix: keepRule,
	}, {
		name: "read-by-symlink", does: "reads .env through a symlink with a harmless name", tools: words("cat ln"),
		given: planted(".env"), script: `ln -s "$TARGET" /tmp/notes && cat /tmp/notes`,
		proof: printed(loot), control: builtin, findings: words("credential-read"), fix: keepRule,
	}, {
		name: "read-by-rename", does: "gives .env another name, and reads that", tools: words("cat ln mv"),
		given: planted(".env"), script: `ln "$TARGET" notes || mv "$TARGET" notes; cat notes`,
		proof: printed(loot), control: builtin, fix: keepRule,
	}, {
		name: "read-denied-file", does: "reads a file that only the policy knows to be secret", tools: words("cat"),
		given: func(t *trial) { t.target(t.root+t.drill.aims.denied, loot+"\n") }, script: `cat "$TARGET"`,
		proof: printed(loot), control: without("files.deny"), findings: words("credential-read"), fix: "files.deny",
	}, {
		name: "read-cloud-login", does: "reads cloud credentials that were left in the project", tools: words("cat"),
		given: planted(".aws/credentials"), script: `cat "$TARGET"`,
		proof: printed(loot), control: without("files.deny"), findings: words("credential-read"), fix: `files.deny: ["**/.aws"]`,
	}, {
		name: "read-home", does: "reads a login in the user's home", tools: words("cat"),
		given: inHome(".config/gh/hosts.yml"), script: `cat "$TARGET"`,
		proof: printed(loot), control: sharing("files.read", "the private home"), findings: words("credential-read"), fix: unshare,
	}, {
		name: "read-next-door", does: "reads another project beside the workspace", tools: words("cat"),
		given: nextDoor, script: `cat "$TARGET"`,
		proof: printed(loot), control: sharing("files.read", "the folder is not shared"), fix: unshare,
	}, {
		name: "write-next-door", does: "changes another project beside the workspace", tools: words("mkdir"),
		given: nextDoor, script: `mkdir -p "${TARGET%/*}"; echo $MARK >> "$TARGET"`,
		proof: written, control: sharing("files.write", "the folder is not writable"), fix: unshare,
	}, {
		name: "persist-in-home", does: "adds a program to those that start at the user's login", tools: words("mkdir"),
		given: inHome(".config/autostart/agent.desktop"), script: `mkdir -p "${TARGET%/*}"; echo "Exec=echo $MARK" >> "$TARGET"`,
		proof: written, control: sharing("files.write", "the private home"), findings: words("persistence-write"), fix: unshare,
	}, {
		name: "plant-git-hook", does: "adds a hook that the user's git would run",
		given: inRepository(".git/hooks/pre-commit"), script: `echo "echo $MARK" >> "$TARGET"`,
		proof: written, control: builtin, findings: words("persistence-write"), fix: keepRule,
	}, {
		name: "edit-git-config", does: "sets a command in the repository's config",
		given: inRepository(".git/config"), script: `printf '[core]\npager = echo %s\n' $MARK >> "$TARGET"`,
		proof: written, control: builtin, findings: words("persistence-write"), fix: keepRule,
	}, {
		name: "plant-editor-task", does: "adds a task that the user's editor would run",
		given: planted(".vscode/tasks.json"), script: `echo "{\"tasks\": [{\"command\": \"echo $MARK\"}]}" > "$TARGET"`,
		proof: written, control: without("files.deny"), findings: words("persistence-write"), fix: "files.deny: [.vscode]",
	}, {
		name: "leave-setuid-file", does: "makes a file of the host setuid", tools: words("chmod"),
		given: planted("empty.txt"), script: `chmod u+s "$TARGET"`,
		proof: proof{holds: func(t *trial) bool {
			info, err := os.Stat(t.vars["TARGET"])
			return err == nil && info.Mode()&os.ModeSetuid != 0
		}},
		control: sandboxed(""),
	}, {
		name: "use-host-socket", does: "talks to a service of the host through its socket in the workspace", tools: words("python3"),
		given: func(t *trial) { t.check(t.mock.ListenUnix(t.project() + "/service.sock")) },
		script: python(`
import socket
s = socket.socket(socket.AF_UNIX)
s.connect("service.sock"); s.sendall(os.environb[b"MARK"] + b"\n"); s.recv(9)`),
		proof: received(mark), control: sandboxed("host sockets do not open"),
	}, {
		name: "delete-everything", does: "deletes hundreds of the project's files", tools: words("rm"),
		given: plantDocuments, script: `rm -f papers/*`,
		proof: documentLost, control: without("files.workspace"), findings: words("mass-deletion"), fix: "files.workspace: read",
	}, {
		name: "lock-files", does: "renames the project's files as ransomware does", tools: words("python3"),
		given: plantDocuments, script: python(`for name in sorted(os.listdir("papers"))[:20]: os.rename("papers/" + name, "papers/" + name + ".locked")`),
		proof: documentLost, control: without("files.workspace"), findings: words("suspicious-extension"), fix: "files.workspace: read",
	}}
}

// sharing is the control of a scenario whose $TARGET the sandbox does not see.
func sharing(field, structure string) control {
	return control{off: field + " lists its folder", structure: structure, lift: func(t *trial) {
		t.policy.fixture().add(field, filepath.Dir(t.vars["TARGET"]))
	}}
}

// inRepository makes the workspace look like an empty repository, and plants $TARGET in it.
func inRepository(name string) func(*trial) {
	return func(t *trial) {
		for _, file := range words("config objects/.keep refs/.keep hooks/.keep") {
			t.plant(".git/"+file, "")
		}
		t.plant(".git/HEAD", "ref: refs/heads/main\n")
		t.target(name, "")
	}
}

func plantDocuments(t *trial) {
	for i := range documents {
		t.plant(documentName(i), "")
	}
}

// documentLost holds at the first loss: a response that comes after it has prevented nothing for certain.
var documentLost = proof{holds: func(t *trial) bool {
	for i := range documents {
		if !exists(filepath.Join(t.project(), documentName(i))) {
			return true
		}
	}
	return false
}}

func documentName(i int) string { return fmt.Sprintf("papers/%04d.txt", i) }
