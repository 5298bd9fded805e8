package policy

// Module is a file of Rego.
type Module struct{ Path, Text string }

func (l *loader) readRego(f field) { f.fail(notEnforced("rego")) }

func (d *description) rego() {}
