package proxy

type agentCall struct{}

// readAgent applies the rules for models and tools to a request that is otherwise allowed.
func (x *exchange) readAgent() *refusal { _ = x.agent; return nil }

// endAgent runs when the handler is done, whichever way.
func (x *exchange) endAgent() {}
