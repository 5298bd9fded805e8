package event

// Origin describes the sandbox that events are from, where those of many are mixed.
type Origin struct {
	ID     string
	Name   string
	Tenant string // empty without a hub
	Labels map[string]string
}
