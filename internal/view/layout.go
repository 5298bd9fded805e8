package view

import (
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/image"
	"github.com/zariba-sandbox/zariba/internal/profile/trace"
)

// Layout describes the view for whoever reads its files after the run. Img is nil for the host's system.
func (v *View) Layout(account image.Account, img *image.Image) *trace.Layout {
	l := &trace.Layout{
		Root: v.Root, Shares: v.Shares, Hidden: v.Hidden, Files: v.Files, Sensitive: v.Sensitive,
		Home: v.userHome, Dir: v.Dir, UID: account.UID, GID: account.GID,
	}
	for _, file := range v.Generated {
		if file.Folder {
			continue
		} else if file.Path != "/etc/passwd" && file.Path != "/etc/nsswitch.conf" {
			file.Data = nil
		}
		l.Generated = append(l.Generated, file)
	}
	// The policy's other variables may hold anything.
	plain := slices.Concat([]string{"PATH", "HOME", "USER", "LOGNAME", "LANG", "LANGUAGE", "TZ"}, toolchainVars)
	for _, variable := range v.Env {
		if name, _, _ := strings.Cut(variable, "="); slices.Contains(plain, name) || strings.HasPrefix(name, "LC_") {
			l.Env = append(l.Env, variable)
		}
	}
	if img != nil {
		l.Image, l.Config = img.Path, img.Config
	}
	return l
}
