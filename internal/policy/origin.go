package policy

import (
	"io/fs"
	"maps"
)

// Origin is all that a policy was made from, but for the presets.
// Snapshots store it, so its fields keep their names.
type Origin struct {
	// File is the policy file's absolute path. It is empty if Text came from a pipe, or there is none.
	File string
	Text []byte
	// Parts holds each other file that was read, by its absolute path: parents, Rego, detections and the like.
	Parts map[string][]byte
	// Allow and Secrets are the flags, and Granted what zariba allow has added since.
	Allow, Secrets, Granted []string
	// Package, unless it is nil, takes the place of File, Text and Parts. Repeats says that it has
	// replaced a policy from the host's files, and so may have more of the host than its Reach.
	Package *Package
	Repeats bool
	Service *Service // nil outside a group
	// Central holds the hub's layers. If they have Moved since the sandbox was built, Built holds those of that time.
	Central, Built Central
	Moved          bool
	// The rest is what its paths led to on the host, which a workload may have changed since.
	Files    Files
	Resolved []Secret
	Origins  map[string]string
}

// Load makes the policy again, whatever has become of its files and of the shared folders. Of opts it takes what describes the host.
func (o *Origin) Load(opts Options) (p *Policy, err error) {
	opts.File, opts.Allow, opts.Secrets, opts.parts = o.File, o.Allow, o.Secrets, map[string][]byte{}
	maps.Copy(opts.parts, o.Parts)
	opts.Package, opts.Running = o.Package, &Policy{Files: o.Files, Secrets: o.Resolved, origins: o.Origins, Origin: *o}
	if o.Package != nil {
		p, err = Load(opts)
	} else if len(o.Text) == 0 {
		p, err = load(opts, nil)
	} else {
		p, err = Parse(o.Text, opts)
	}
	if err != nil {
		return nil, err
	}
	for _, granted := range o.Granted {
		// One that a later version of a layer has closed opens again after a roll-back.
		if next, err := p.WithAllow(granted); err == nil {
			p = next
		}
	}
	p.Origin.Granted = o.Granted
	return p, nil
}

// readPart reads a file that the policy names, and keeps its text.
func (l *loader) readPart(p string, limit int64) (data []byte, err error) {
	if l.opts.parts == nil {
		data, err = readRegular(p, limit)
	} else if kept, ok := l.opts.parts[p]; ok {
		data = kept
	} else {
		err = fs.ErrNotExist
	}
	if err == nil {
		l.policy.Origin.Parts[p] = data
	}
	return data, err
}
