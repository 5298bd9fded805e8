// Package sbom lists the packages whose files a run read or ran, as CycloneDX. What it
// parses may have been written by the workload.
package sbom

import (
	"crypto/rand"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	cdx "github.com/CycloneDX/cyclonedx-go"
	purl "github.com/package-url/packageurl-go"
	"golang.org/x/sys/unix"

	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/profile/used"
)

const (
	maxOccurrences = 10  // that are named for a package
	maxField       = 512 // bytes of a name, a version or a licence
)

// pkg is a package, as its manager describes it.
type pkg struct {
	kind, name, version string // kind is the type of its package URL
	license             string
	distro              distro
	arch                string
}

// survey is one run on its way into the list.
type survey struct {
	*used.Run
	files []string // that it read or ran, sorted
	has   map[string]bool
	found func(p pkg, file string)
}

// Write writes the SBOM of the runs. Version is Zariba's.
func Write(out io.Writer, runs []*used.Run, version string) error {
	components, places := map[string]*cdx.Component{}, map[string]map[string]bool{}
	var about []cdx.Property
	for _, r := range runs {
		owned := map[string]bool{}
		s := &survey{Run: r, has: map[string]bool{}, found: func(p pkg, file string) {
			if p.name == "" || max(len(p.name), len(p.version), len(p.arch)) > maxField {
				return
			}
			c := p.component()
			if components[c.BOMRef] == nil {
				components[c.BOMRef], places[c.BOMRef] = c, map[string]bool{}
			}
			places[c.BOMRef][file], owned[file] = true, true
		}}
		for a := range r.Acts {
			if !a.Denied && a.Class <= policy.ActRead && !s.has[a.Path] {
				if info, err := r.Files.Lstat(a.Path); err != nil || !info.Is(unix.S_IFDIR) {
					s.has[a.Path] = true
				}
			}
		}
		s.files = used.Sorted(s.has)
		for _, find := range []func(){s.dpkg, s.apk, s.npm, s.python, s.goModules, s.goPrograms} {
			find()
		}
		for a := range r.Acts {
			if !a.Denied && a.Class <= policy.ActLibrary && !owned[a.Path] {
				c := &cdx.Component{BOMRef: "file:" + plain.Text(a.Path), Type: cdx.ComponentTypeFile, Name: plain.Text(a.Path)}
				if hash, err := r.Hash(a); err == nil {
					c.BOMRef, c.Hashes = c.BOMRef+"@sha256:"+hash, &[]cdx.Hash{{Algorithm: cdx.HashAlgoSHA256, Value: hash}}
				}
				components[c.BOMRef] = c
			}
		}
		about = append(about, cdx.Property{Name: "zariba:sandbox", Value: r.ID})
		if img := r.Start.Image; img != nil {
			about = append(about, cdx.Property{Name: "zariba:image", Value: plain.Text(img.Reference + "@" + img.Digest)})
		}
	}

	list := []cdx.Component{}
	for _, ref := range used.Sorted(components) {
		c := components[ref]
		if files := used.Sorted(places[ref]); len(files) > 0 {
			var occurrences []cdx.EvidenceOccurrence
			for _, file := range files[:min(len(files), maxOccurrences)] {
				occurrences = append(occurrences, cdx.EvidenceOccurrence{Location: plain.Text(file)})
			}
			c.Evidence, c.Properties = &cdx.Evidence{Occurrences: &occurrences}, &[]cdx.Property{{Name: "zariba:files-used", Value: fmt.Sprint(len(files))}}
		}
		list = append(list, *c)
	}
	bom := cdx.NewBOM()
	bom.SerialNumber, bom.Components = serial(), &list
	bom.Metadata = &cdx.Metadata{
		Timestamp: time.Now().UTC().Format(time.RFC3339), Properties: &about,
		Tools:     &cdx.ToolsChoice{Components: &[]cdx.Component{{Type: cdx.ComponentTypeApplication, Name: "zariba", Version: version}}},
		Component: &cdx.Component{Type: cdx.ComponentTypeApplication, Name: fmt.Sprintf("%.200s", runs[0].Program())},
	}
	return cdx.NewBOMEncoder(out, cdx.BOMFileFormatJSON).SetPretty(true).SetEscapeHTML(false).EncodeVersion(bom, cdx.SpecVersion1_6)
}

func serial() string {
	var b [16]byte
	_, _ = rand.Read(b[:]) // never fails
	b[6], b[8] = b[6]&0x0f|0x40, b[8]&0x3f|0x80
	return fmt.Sprintf("urn:uuid:%x-%x-%x-%x-%x", b[:4], b[4:6], b[6:8], b[8:10], b[10:])
}

func (p pkg) component() *cdx.Component {
	u := purl.PackageURL{Type: p.kind, Namespace: p.distro.id, Name: p.name, Version: p.version}
	if at := strings.LastIndexByte(p.name, '/'); at > 0 {
		u.Namespace, u.Name = p.name[:at], p.name[at+1:]
	}
	u.Qualifiers = slices.DeleteFunc(purl.Qualifiers{{Key: "arch", Value: p.arch}, {Key: "distro", Value: p.distro.release}}, func(q purl.Qualifier) bool { return q.Value == "" })
	c := &cdx.Component{BOMRef: u.ToString(), PackageURL: u.ToString(), Type: cdx.ComponentTypeLibrary, Name: plain.Text(p.name), Version: plain.Text(p.version)}
	if p.license != "" && len(p.license) <= maxField { // by name, as nothing says that it is sound SPDX
		c.Licenses = &cdx.Licenses{{License: &cdx.License{Name: plain.Text(p.license)}}}
	}
	return c
}

// text returns a file's content, or "" if it cannot be had without following a link.
func (s *survey) text(p string) string {
	content, _ := s.Files.ReadFile(p) // a package without a description goes by its path
	return strings.ReplaceAll(strings.TrimPrefix(string(content), "\ufeff"), "\r\n", "\n")
}

// fields reads the first "Name: value" lines of a text, up to an empty one.
func fields(text string) map[string]string {
	all := map[string]string{}
	for line := range strings.Lines(text) {
		if line == "\n" {
			break
		}
		if name, value, ok := strings.Cut(line, ":"); ok && all[name] == "" {
			all[name] = strings.TrimSpace(value)
		}
	}
	return all
}
