package gateway

import (
	"github.com/zariba-sandbox/zariba/internal/gateway/ca"
)

// Lineage is what a restored sandbox takes over: all that its processes and files may
// have kept of the gateway, and the budgets that they have used. It holds no secret's value.
// Snapshots store it, so its fields keep their names.
type Lineage struct {
	CA, CAKey    []byte
	Names        []string
	Placeholders map[string]string // for secrets.Set.Inherit
	Sent         int64
	Tokens       uint64
}

// Lineage returns the gateway's own.
func (g *Gateway) Lineage() (l Lineage, err error) {
	l = Lineage{Names: g.router.dns.Names.List(), Placeholders: g.secrets.Steady(), Sent: g.upstream.Sent(), Tokens: g.agent.Tokens()}
	l.CA, l.CAKey, err = g.authority.Export()
	return l, err
}

func (c *Config) authority() (*ca.Authority, error) {
	switch {
	case c.Parent != nil:
		return c.Parent.authority, nil
	case c.Lineage != nil:
		return ca.Import(c.Now, c.Lineage.CA, c.Lineage.CAKey)
	}
	return ca.New(c.Now)
}

func (g *Gateway) inherit(l *Lineage) {
	if l == nil {
		return
	}
	for _, name := range l.Names {
		g.router.dns.Names.Bind(name)
	}
	g.upstream.CountSent(l.Sent)
	g.agent.CountTokens(l.Tokens)
}
