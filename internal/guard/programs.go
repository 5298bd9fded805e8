package guard

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io"
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/context"
	"gvisor.dev/gvisor/pkg/sentry/vfs"

	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
	"github.com/zariba-sandbox/zariba/internal/policy/access"
	"github.com/zariba-sandbox/zariba/internal/ring"
)

// Limits on hashing. A larger file has no hash, and that denies it where a rule needs one.
const (
	maxHashed = 4 << 30
	maxHashes = 1 << 14
)

// programs applies the process rules.
//
// A name stands for the files that it finds on the search path when the sandbox starts,
// since /usr/bin/nc is often a link to a file that is called otherwise. A denial extends
// to copies of those files. An allowance holds for those very files, while unchanged.
type programs struct {
	restricted  bool
	learn       bool // what is merely not allowed runs, and is recorded
	allow, deny programSet

	mu     sync.Mutex
	hashes map[version]string
}

type programSet struct {
	names    map[string]string // each of these maps to the rule's id
	paths    *access.Matcher
	hashes   map[string]string
	anySize  bool            // some hash is of a file whose size is not known
	sizes    map[uint64]bool // the sizes that the others belong to
	versions map[version]bool
	files    map[string]version // where each of the versions was found
}

// version identifies a file's contents for as long as nobody writes to it.
type version struct {
	fileID
	aliasKey
}

func versionOf(st *linux.Statx) version { return version{idOf(st), keyOf(st)} }

// program is a file that is about to run, open for reading.
type program struct {
	*vfs.FileDescription
	place
	stat linux.Statx
	name string // last element of the path that it was reached by
}

func newPrograms(ctx context.Context, tr *tree, rules *plan.Guard) (*programs, error) {
	p := &programs{restricted: rules.Programs.Restricted, learn: rules.Programs.Learn}
	var err1, err2 error
	p.allow, err1 = p.compile(ctx, tr, rules.Programs.Allow, rules, false)
	p.deny, err2 = p.compile(ctx, tr, rules.Programs.Deny, rules, true)
	return p, errors.Join(err1, err2)
}

func (p *programs) compile(ctx context.Context, tr *tree, rules []access.ProcessRule, g *plan.Guard, deny bool) (programSet, error) {
	set := programSet{names: map[string]string{}, hashes: map[string]string{}, sizes: map[uint64]bool{}, versions: map[version]bool{}, files: map[string]version{}}
	var patterns access.FileRules
	for _, rule := range rules {
		var candidates []string
		switch {
		case rule.SHA256 != "":
			set.hashes[rule.SHA256], set.anySize = rule.ID, true
		case rule.Path != "":
			patterns.Rules = append(patterns.Rules, access.FileRule{ID: rule.ID, Pattern: rule.Path, Effect: access.Denied})
			if file, rest := access.SplitPattern(rule.Path); rest == "" {
				candidates = []string{file}
			}
		default:
			set.names[rule.Name] = rule.ID
			for _, dir := range g.SearchPath {
				candidates = append(candidates, path.Join(dir, rule.Name))
			}
		}
		for _, candidate := range candidates {
			if !deny && leadsThrough(ctx, tr, candidate, g.Changed) {
				continue
			}
			if err := p.addFile(ctx, tr, &set, rule.ID, candidate, deny); err != nil {
				return set, errors.New(candidate + ": " + err.Error())
			}
		}
	}
	var err error
	set.paths, err = access.Compile(patterns)
	return set, err
}

// leadsThrough reports whether following a path touches any of the folders, or may.
func leadsThrough(ctx context.Context, tr *tree, name string, folders []string) bool {
	for at, links := "/", 0; name != "" && len(folders) > 0; {
		var part string
		part, name, _ = strings.Cut(name, "/")
		next := path.Join(at, part)
		if links > linux.MaxSymlinkTraversals || slices.ContainsFunc(folders, func(dir string) bool { return strings.HasPrefix(next+"/", dir+"/") }) {
			return true
		}
		target, err := tr.ReadlinkAt(ctx, tr.creds, tr.below(tr.root, next))
		if err != nil { // it is no link
			at = next
			continue
		}
		if links, name = links+1, target+"/"+name; path.IsAbs(target) {
			at = "/"
		}
	}
	return false
}

func (p *programs) addFile(ctx context.Context, tr *tree, set *programSet, id, name string, deny bool) error {
	pop := tr.below(tr.root, name)
	pop.FollowFinalSymlink = true
	f, err := tr.OpenAt(ctx, tr.creds, pop, &vfs.OpenOptions{FileExec: true})
	if err != nil {
		return nil //nolint:nilerr // there is no such program here
	}
	defer f.DecRef(ctx)
	file := &program{FileDescription: f}
	if file.stat, err = statOpen(ctx, f); err != nil {
		return err
	}
	if !deny {
		set.versions[versionOf(&file.stat)], set.files[name] = true, versionOf(&file.stat)
		return nil
	}
	hash, err := p.hash(ctx, file)
	set.hashes[hash], set.sizes[file.stat.Size] = id, true
	return err
}

func (p *programs) judge(ctx context.Context, file *program) *denial {
	if d := p.judgeDenials(ctx, file); d != nil || !p.restricted {
		return d
	}
	if p.allow.versions[versionOf(&file.stat)] || p.allow.paths.Match(file.path, false) != nil {
		return nil
	}
	if p.allow.anySize {
		if hash, err := p.hash(ctx, file); err == nil && p.allow.hashes[hash] != "" {
			return nil
		}
	}
	if p.learn {
		return &denial{access.LearnRule, file.path + access.NotListed}
	}
	return &denial{"processes.allow", file.path + access.NotListed}
}

// learnt reports whether d only stands for a denial, and then notes it in the record of the exec.
// A script and its interpreters share one record.
func learnt(d *denial, r *ring.Record) bool {
	if d.rule != access.LearnRule {
		return false
	}
	if r.Rule == "" {
		r.Rule, r.Reason = d.rule, access.NotEnforced+d.reason
	} else {
		r.Reason += "; " + d.reason
	}
	return true
}

func (p *programs) judgeDenials(ctx context.Context, file *program) *denial {
	denied := func(id string) *denial { return &denial{id, file.path + " is a denied program"} }
	names := []string{file.name, path.Base(file.path)}
	if i := slices.IndexFunc(names, func(name string) bool { return p.deny.names[name] != "" }); i >= 0 {
		return denied(p.deny.names[names[i]])
	}
	if rule := p.deny.paths.Match(file.path, false); rule != nil {
		return denied(rule.ID)
	}
	if !p.deny.anySize && !p.deny.sizes[file.stat.Size] {
		return nil
	}
	hash, err := p.hash(ctx, file)
	if err != nil {
		return &denial{"guard:hash", "cannot hash " + file.path + ": " + err.Error()}
	}
	if id := p.deny.hashes[hash]; id != "" {
		return &denial{id, file.path + " has the contents of a denied program"}
	}
	return nil
}

func (p *programs) hash(ctx context.Context, file *program) (string, error) {
	key := versionOf(&file.stat)
	p.mu.Lock()
	hash, ok := p.hashes[key]
	p.mu.Unlock()
	if ok {
		return hash, nil
	}
	if file.stat.Size > maxHashed {
		return "", errors.New("it is larger than 4 GiB")
	}
	// A write in the same tick as the last one would leave the version as it is.
	settled := time.Since(file.stat.Ctime.ToTime()) > clockSlack
	h := sha256.New()
	if _, err := io.Copy(h, io.NewSectionReader(fileReader{ctx, file.FileDescription}, 0, maxHashed)); err != nil {
		return "", err
	}
	hash = hex.EncodeToString(h.Sum(nil))
	if settled {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.hashes == nil || len(p.hashes) >= maxHashes {
			p.hashes = map[version]string{}
		}
		p.hashes[key] = hash
	}
	return hash, nil
}
