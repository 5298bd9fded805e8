package event

// Kinds lists every kind of event.
var Kinds = []Kind{
	SandboxStart, SandboxLimit, SandboxPause, SandboxResume, SandboxSnapshot, SandboxEvidence, SandboxAssign, SandboxEnd,
	ExecStart, ExecEnd, ProcessFork, ProcessExec, ProcessExit, ProcessPrivilege, ProcessSyscall, ProcessCopy,
	FileOpen, FileLoad, FileMissing, FileCreate, FileWrite, FileRename, FileDelete,
	DNSQuery, NetConnect, NetListen, NetAccept, NetSend, NetClose, HTTPRequest,
	SecretUse, SecretRefresh, SecretSeen, ModelCall, ToolCall, ToolResult,
	FindingRaised, ResponseMade, ApprovalStep, PolicyChange, Gap,
	ChildRequest, ChildStart, ChildEnd,
}
