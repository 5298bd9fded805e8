package event

// Exec details exec.start and exec.end: a further command, or a copy, in a running sandbox.
// Its processes, and all that descend from them, have its ID as their Exec.
type Exec struct {
	ID      uint64   `json:"id"`
	Command []string `json:"command,omitempty"`
	Dir     string   `json:"dir,omitempty"`  // as it was asked for
	User    string   `json:"user,omitempty"` // likewise
	Copy    string   `json:"copy,omitempty"` // in or out
	By      string   `json:"by,omitempty"`   // who asked
	Status  *int     `json:"status,omitempty"`
}
