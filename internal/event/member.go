package event

// Member is the other end of a flow between two sandboxes of a group. Only Service is known before that end has answered.
type Member struct {
	Service string `json:"service"`
	Sandbox string `json:"sandbox,omitempty"`
	Conn    uint64 `json:"conn,omitempty"` // the flow's id in that sandbox's log
	// The rest is of its process there: the one that has dialled, or the one that serves the port.
	Process uint64   `json:"process,omitempty"`
	PID     int32    `json:"pid,omitempty"`
	Exe     string   `json:"exe,omitempty"`
	Argv    []string `json:"argv,omitempty"`
}
