// Package event defines the one schema that every source of events shares.
// The JSON names are public: filters and exports see them, so they never change.
package event

import "time"

// Kind says what happened. Its first word names the object that holds the details.
type Kind string

// The kinds of event.
const (
	SandboxStart     Kind = "sandbox.start"
	SandboxLimit     Kind = "sandbox.limit"
	SandboxEnd       Kind = "sandbox.end"
	ProcessExec      Kind = "process.exec"
	ProcessExit      Kind = "process.exit"
	ProcessPrivilege Kind = "process.privilege"
	ProcessSyscall   Kind = "process.syscall"
	FileOpen         Kind = "file.open"
	FileCreate       Kind = "file.create"
	FileWrite        Kind = "file.write"
	FileRename       Kind = "file.rename"
	FileDelete       Kind = "file.delete"
	DNSQuery         Kind = "dns.query"
	NetConnect       Kind = "net.connect"
	NetListen        Kind = "net.listen"
	NetAccept        Kind = "net.accept"
	NetClose         Kind = "net.close"
	HTTPRequest      Kind = "http.request"
	SecretUse        Kind = "secret.use"
	SecretRefresh    Kind = "secret.refresh"
	PolicyChange     Kind = "policy.change"
	Gap              Kind = "gap"
)

// Verdict is the outcome of a decision. Events that record no decision have none.
type Verdict string

// The verdicts.
const (
	Allow Verdict = "allow"
	Deny  Verdict = "deny"
)

// Event is one record of a sandbox's log. Every string in it may come from the workload.
type Event struct {
	Seq     uint64    `json:"seq"` // from 1, assigned by the log
	Time    time.Time `json:"time"`
	Sandbox string    `json:"sandbox"` // the sandbox's id, assigned by the log
	Kind    Kind      `json:"kind"`
	Verdict Verdict   `json:"verdict,omitempty"`
	Rule    string    `json:"rule,omitempty"`
	Reason  string    `json:"reason,omitempty"`
	Process *Process  `json:"process,omitempty"`
	Task    string    `json:"task,omitempty"`

	// Run details sandbox.* events; the name "sandbox" is taken by the id.
	Run    *Run     `json:"run,omitempty"`
	File   *File    `json:"file,omitempty"`
	DNS    *DNS     `json:"dns,omitempty"`
	Net    *Net     `json:"net,omitempty"`
	HTTP   *HTTP    `json:"http,omitempty"`
	Secret *Secret  `json:"secret,omitempty"`
	Policy *Policy  `json:"policy,omitempty"`
	Gap    *GapInfo `json:"gap,omitempty"`
}

// Process is one program running under one pid: each fork and each exec gets a new ID.
// A Process never changes once an event points to it, so writers may cache by pointer;
// process.* events that add details point to a copy.
type Process struct {
	ID     uint64   `json:"id"`
	PID    int32    `json:"pid"`
	UID    uint32   `json:"uid"`
	Exe    string   `json:"exe"`            // the resolved file; for a script, the script
	Name   string   `json:"name,omitempty"` // last element of the path it was started by
	Argv   []string `json:"argv"`
	Cwd    string   `json:"cwd,omitempty"`
	Parent uint64   `json:"parent"` // ID of what forked or execed it; 0 for the command itself
	// Ancestors holds the Exe of the nearest ancestors, parent first.
	Ancestors []string `json:"ancestors,omitempty"`

	Status  *int   `json:"status,omitempty"`  // process.exit: exit status, 128+N for signal N
	Syscall string `json:"syscall,omitempty"` // process.syscall and process.privilege
	Detail  string `json:"detail,omitempty"`  // the call's arguments or its effect
}

// Run describes the sandbox as a whole.
type Run struct {
	Name      string            `json:"name,omitempty"`
	Command   []string          `json:"command,omitempty"`
	Workspace string            `json:"workspace,omitempty"`
	Labels    map[string]string `json:"labels,omitempty"`
	Policy    string            `json:"policy,omitempty"`  // digest of the policy in force
	Version   string            `json:"version,omitempty"` // of Zariba
	// Limit is cpu, memory, disk, processes, time or egress, in sandbox.limit and in a
	// sandbox.end that it caused.
	Limit  string `json:"limit,omitempty"`
	End    End    `json:"end,omitempty"`
	Status *int   `json:"status,omitempty"` // sandbox.end: Zariba's exit status
}

// End says why a sandbox ended.
type End string

// The ways in which a sandbox ends.
const (
	EndExited     End = "exited"      // the command ended, or could not start
	EndLimit      End = "limit"       // Run.Limit names which
	EndFailed     End = "failed"      // Zariba failed; the reason says how
	EndWardenLost End = "warden-lost" // recorded afterwards, by the command that cleaned up
)

// File details file.* events.
type File struct {
	Path string `json:"path"`         // resolved, as the sandbox sees it
	To   string `json:"to,omitempty"` // rename: the new path; link, symlink: what it points to
	// Op refines the kind. file.open: read, write, read-write. file.create: file, dir,
	// symlink, link, node. file.write: write, truncate, chmod, chown, times.
	// file.rename: rename, or replace if To existed. file.delete: file, dir.
	Op string `json:"op,omitempty"`
	// Shared is true when Path is in a folder of the host that the sandbox can change.
	Shared bool `json:"shared,omitempty"`
}

// DNS details dns.query.
type DNS struct {
	Name   string `json:"name"`
	Type   string `json:"type"`
	Answer string `json:"answer,omitempty"`
}

// Net details net.* events.
type Net struct {
	Conn     uint64 `json:"conn,omitempty"` // assigned by the gateway; absent inside the sandbox
	Protocol string `json:"protocol"`       // tcp, udp, icmp or unix
	Host     string `json:"host,omitempty"`
	Addr     string `json:"addr,omitempty"` // as the sandbox sees it; a path for unix
	Port     uint16 `json:"port,omitempty"`
	Sent     uint64 `json:"sent,omitempty"`     // net.close: bytes from the sandbox
	Received uint64 `json:"received,omitempty"` // net.close: bytes to the sandbox
	// Application is the protocol that the bytes showed, such as ssh, once that is known.
	Application string `json:"application,omitempty"`
	Peer        string `json:"peer,omitempty"`     // on a published port: who connected
	Upstream    string `json:"upstream,omitempty"` // the address that an uninspected flow was sent to
}

// HTTP details http.request.
type HTTP struct {
	Conn     uint64 `json:"conn"`
	Scheme   string `json:"scheme"`
	Method   string `json:"method"`
	Host     string `json:"host"`
	Port     uint16 `json:"port"`
	Path     string `json:"path"` // without the query
	Status   int    `json:"status,omitempty"`
	Upstream string `json:"upstream,omitempty"` // the address that was dialled
	Upgrade  string `json:"upgrade,omitempty"`  // the protocol that the client asked to switch to
	Replayed bool   `json:"replayed,omitempty"` // a recording stood in for the server
}

// Secret details secret.* events. It never holds a value.
type Secret struct {
	Conn  uint64 `json:"conn"`
	Name  string `json:"name"`
	Host  string `json:"host"`
	Where string `json:"where,omitempty"` // a header's name, "basic" or "query"
}

// Policy details policy.change. A denied change leaves Previous in force.
type Policy struct {
	Digest   string `json:"digest,omitempty"`
	Previous string `json:"previous"`
	// Allow or File says what was asked for: one more destination, or a whole policy.
	Allow string `json:"allow,omitempty"`
	File  string `json:"file,omitempty"`
	By    string `json:"by"` // who asked
}

// GapInfo details gap: events are missing here, and the event's reason says why.
type GapInfo struct {
	Source string `json:"source"`
	Lost   uint64 `json:"lost,omitempty"` // absent when unknown
}
