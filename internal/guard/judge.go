package guard

import (
	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/errors/linuxerr"

	"github.com/zariba-sandbox/zariba/internal/policy/access"
	"github.com/zariba-sandbox/zariba/internal/ring"
)

// intent is what a call is about to do with a file.
type intent bool

const (
	reading  intent = false
	changing intent = true
)

// The guard's own rules, which no policy lifts.
var setuidDenial = &denial{"guard:setuid", "a file on the host may not be made setuid or setgid"}

// forbids returns the denial that rule makes of an intent, or nil.
func forbids(rule *access.FileRule, want intent) *denial {
	switch effect := access.EffectOf(rule); {
	case effect == access.Denied:
		return &denial{rule.ID, "the path is denied"}
	case effect == access.ReadOnly && want == changing:
		return &denial{rule.ID, "the path is read-only"}
	}
	return nil
}

// judgeName judges a path by its name alone.
func (g *guard) judgeName(p place, isDir bool, want intent) *denial {
	return forbids(g.files.Match(p.path, isDir), want)
}

// judgeFile judges an existing object by its name, and by the other names that it has.
func (c call) judgeFile(p place, st *linux.Statx, want intent) *denial {
	if d := c.judgeName(p, isType(st, linux.S_IFDIR), want); d != nil {
		return d
	}
	if st.Nlink > 1 && isType(st, linux.S_IFREG) && p.kind != virtual {
		return c.judgeAliases(p, st, want)
	}
	return nil
}

// judgeMode judges the permission bits that a file at p is to get.
func judgeMode(p place, mode uint32) *denial {
	if p.kind == hostWritable && mode&(linux.S_ISUID|linux.S_ISGID) != 0 {
		return setuidDenial
	}
	return nil
}

// fileRecord describes an act on p.
func fileRecord(recordType ring.Type, op string, p place) *ring.Record {
	r := &ring.Record{Type: recordType, Op: op, Path: p.path}
	if p.shared {
		r.Flags = ring.Shared
	}
	return r
}

// conclude reports an act that was refused or has succeeded, and returns the call's error.
func (c call) conclude(r *ring.Record, d *denial, err error) error {
	if d != nil {
		c.report(r, d)
		return linuxerr.EACCES
	}
	if err == nil {
		c.report(r, nil)
	}
	return err
}
