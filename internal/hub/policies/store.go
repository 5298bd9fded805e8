package policies

import (
	"fmt"
	"strings"

	"connectrpc.com/connect"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/central"
	"github.com/zariba-sandbox/zariba/internal/hub/db"
)

const (
	// maxPolicies of one tenant can be in force, and maxNames on record.
	maxPolicies = 256
	maxNames    = 1024
	// maxVersions of each policy are kept. The oldest makes room.
	maxVersions = 1000
)

var (
	newest   = db.NewTable[zaribav1.PolicyVersion]("policy-newest")   // by owner and name
	versions = db.NewTable[zaribav1.PolicyVersion]("policy-versions") // by owner, name and number
	sources  = db.NewTable[zaribav1.PolicySource]("policy-sources")   // likewise
)

func versionKey(owner, name string, n uint32) string {
	return db.Key(owner, name, db.Number(uint64(n)))
}

func notFound(format string, args ...any) error {
	return connect.NewError(connect.CodeNotFound, fmt.Errorf(format, args...))
}

// read returns a version of a policy, or with n 0 the newest.
func read(tx *db.Tx, owner, name string, n uint32) (*stored, error) {
	if !validName.MatchString(name) {
		return nil, notFound("there is no policy %.80q", name)
	}
	version, err := newest.Get(tx, db.Key(owner, name))
	if err != nil {
		return nil, err
	} else if version == nil {
		return nil, notFound("there is no policy %q", name)
	}
	if last := version.Version; n != 0 && n != last {
		if version, err = versions.Get(tx, versionKey(owner, name, n)); err != nil {
			return nil, err
		} else if version == nil {
			return nil, notFound("the policy %s has no version %d; its newest is %d", name, n, last)
		}
	}
	source, err := sources.Get(tx, versionKey(owner, name, version.Version))
	if err == nil && source == nil && !version.Removed {
		err = fmt.Errorf("the hub's state has lost the files of %s@%d", name, version.Version)
	}
	return &stored{version, source}, err
}

func (s *Service) read(owner, name string, n uint32) (p *stored, err error) {
	err = s.db.View(func(tx *db.Tx) error {
		p, err = read(tx, owner, name, n)
		return err
	})
	return p, err
}

func (s *Service) load(tx *db.Tx) error {
	return newest.Scan(tx, "", func(key string, version *zaribav1.PolicyVersion) error {
		owner, _, _ := strings.Cut(key, "\x00")
		p, err := read(tx, owner, version.Name, 0)
		if err == nil {
			s.putInForce(owner, p)
		}
		return err
	})
}

func write(tx *db.Tx, owner string, p *stored) error {
	names, live := 0, 0
	err := newest.Scan(tx, db.Key(owner), func(_ string, other *zaribav1.PolicyVersion) error {
		if other.Name != p.Name {
			if names++; !other.Removed {
				live++
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	if !central.IsBaseline(p.Name) && (names >= maxNames || live >= maxPolicies && !p.Removed) {
		return connect.NewError(connect.CodeResourceExhausted,
			fmt.Errorf("a tenant can have %d policies, and %d names with those that it has removed; remove one, or use a name again", maxPolicies, maxNames))
	}
	key := versionKey(owner, p.Name, p.Version)
	if err = newest.Put(tx, db.Key(owner, p.Name), p.PolicyVersion); err == nil {
		err = versions.Put(tx, key, p.PolicyVersion)
	}
	if err == nil && !p.Removed {
		err = sources.Put(tx, key, p.source)
	}
	if oldest := versionKey(owner, p.Name, p.Version-maxVersions); err == nil && p.Version > maxVersions {
		if err = versions.Delete(tx, oldest); err == nil {
			err = sources.Delete(tx, oldest)
		}
	}
	return err
}
