package view

import (
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/policy/access"
)

// fitRulesToImage extends each rule to where its path leads in the image. The guard knows a
// file by its real path, and the policy has followed only the host's links.
func (b *builder) fitRulesToImage() error {
	for _, rules := range []*[]access.FileRule{&b.Files.Rules, &b.Sensitive.Rules} {
		for _, rule := range slices.Clone(*rules) {
			for _, rule.Pattern = range b.formsInImage(rule.Pattern) {
				*rules = append(slices.Clip(*rules), rule)
			}
		}
	}
	for _, rules := range []*[]access.ProcessRule{&b.Processes.Allow, &b.Processes.Deny} {
		for _, rule := range slices.Clone(*rules) {
			for _, rule.Path = range b.formsInImage(rule.Path) {
				*rules = append(slices.Clip(*rules), rule)
			}
		}
	}
	for file := range b.Decoys.Files {
		if dir := b.resolveInImage(path.Dir(file)); dir != path.Dir(file) {
			return fmt.Errorf("the decoy %s lies behind a symbolic link of the image; write it as %s", file, path.Join(dir, path.Base(file)))
		}
	}
	return nil
}

// formsInImage returns the other patterns that a pattern stands for: with the image's links followed, and in its user's home.
func (b *builder) formsInImage(pattern string) (forms []string) {
	base, rest := access.SplitPattern(pattern)
	if pattern == "" || b.shareOf(base) != nil {
		return nil
	}
	bases := []string{base}
	if within(base, b.home) {
		bases = append(bases, path.Join("/", b.env["HOME"], base[len(b.home):]))
	}
	for _, other := range bases {
		if other = b.resolveInImage(other); other != base {
			forms = append(forms, path.Join(access.Literal(other), rest))
		}
	}
	return forms
}

// resolveInImage follows the links in as much of a path as the image has.
func (b *builder) resolveInImage(p string) string {
	if resolved, err := b.Image.Resolve(p); err == nil {
		return resolved
	} else if p == "/" {
		return p
	}
	return path.Join(b.resolveInImage(path.Dir(p)), path.Base(p))
}

// isInstalled reports whether programs at p come with the system or the image, and are not for the workload to make.
func (b *builder) isInstalled(p string) bool {
	if slices.ContainsFunc(systemFolders, func(dir string) bool { return within(p, dir) }) {
		return !strings.HasPrefix(p, "/etc")
	}
	if b.Image == nil || p == "/" || within(p, "/tmp") || within(p, "/var/tmp") {
		return false
	}
	_, err := b.Image.Resolve(p)
	return err == nil
}

// checkImageDir refuses a WORKDIR that the sandbox will lack, as something else covers it.
func (b *builder) checkImageDir() error {
	if info, err := os.Stat(b.Dir); b.shareOf(b.Dir) != nil && (err != nil || !info.IsDir()) || b.Dir != "/" && reserved(b.Dir) {
		return fmt.Errorf("the image's WORKDIR, %s, is covered by a shared or a system folder that does not have it", b.Dir)
	}
	return nil
}
