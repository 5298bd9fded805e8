package event

// Child details child.* events.
type Child struct {
	// Request is the Seq of the child.request that was allowed, in the events that follow from it.
	Request uint64   `json:"request,omitempty"`
	Sandbox string   `json:"sandbox,omitempty"` // its id, once it has one
	Name    string   `json:"name,omitempty"`
	Command []string `json:"command,omitempty"`
	Depth   uint64   `json:"depth,omitempty"` // 1 for a child of the first sandbox

	// What it is asked for with. Inherit stands for all that the parent has.
	Inherit bool     `json:"inherit,omitempty"`
	Hosts   []string `json:"hosts,omitempty"` // names, wildcards and ranges
	Secrets []string `json:"secrets,omitempty"`
	Read    []string `json:"read,omitempty"`
	Write   []string `json:"write,omitempty"`

	End    End  `json:"end,omitempty"`
	Status *int `json:"status,omitempty"`
}

// Delegator is the sandbox that has asked for this one, and the place in its log.
type Delegator struct {
	Sandbox string `json:"sandbox"`
	Seq     uint64 `json:"seq"`     // of its child.request
	Process uint64 `json:"process"` // the ID of the process that asked
	Depth   uint64 `json:"depth"`   // as in Child
}
