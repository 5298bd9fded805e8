package sbom

import (
	"cmp"
	"path"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/profile/used"
)

type distro struct{ id, release string }

// system resolves a path through the system's own links. It returns "" for one that enters a share.
func (s *survey) system(p string) string {
	shared := false
	resolved, info, err := s.Files.Walk(p, true, func(_ string, info used.Info) { shared = shared || info.Share != nil })
	if err != nil || shared || info.Share != nil {
		return ""
	}
	return resolved
}

func (s *survey) distro(fallback string) distro {
	values := map[string]string{}
	for line := range strings.Lines(cmp.Or(s.text(s.system("/etc/os-release")), s.text(s.system("/usr/lib/os-release")))) {
		if name, value, _ := strings.Cut(strings.TrimSpace(line), "="); len(value) <= maxField {
			values[name] = strings.Trim(value, `"'`)
		}
	}
	d := distro{id: cmp.Or(values["ID"], fallback)}
	if values["VERSION_ID"] != "" {
		d.release = d.id + "-" + values["VERSION_ID"]
	}
	return d
}

// owner returns what credits a package with one of its files, if that was used.
// A database may say /bin/sh where the log has /usr/bin/sh.
func (s *survey) owner() func(p pkg, listed string) {
	names, dirs := map[string]bool{}, map[string]string{}
	for _, file := range s.files {
		names[path.Base(file)] = true
	}
	return func(p pkg, listed string) {
		dir, name := path.Split(listed)
		if !names[name] {
			return
		}
		if _, known := dirs[dir]; !known {
			dirs[dir] = s.system(dir)
		}
		if file := path.Join(dirs[dir], name); s.has[file] {
			s.found(p, file)
		}
	}
}

func (s *survey) dpkg() {
	dir := s.system("/var/lib/dpkg")
	if dir == "" {
		return
	}
	own, d := s.owner(), s.distro("debian")
	describe := func(f map[string]string) pkg {
		return pkg{kind: "deb", name: f["Package"], version: f["Version"], arch: f["Architecture"], distro: d}
	}
	for stanza := range strings.SplitSeq(s.text(dir+"/status"), "\n\n") {
		f := fields(strings.TrimLeft(stanza, "\n"))
		if p := describe(f); !strings.HasSuffix(f["Status"], " config-files") && !strings.HasSuffix(f["Status"], " not-installed") {
			for line := range strings.Lines(cmp.Or(s.text(dir+"/info/"+p.name+":"+p.arch+".list"), s.text(dir+"/info/"+p.name+".list"))) {
				own(p, strings.TrimSuffix(line, "\n"))
			}
		}
	}
	// Distroless images have a file for each package.
	for _, name := range s.Files.List(dir + "/status.d") {
		if stem, ok := strings.CutSuffix(dir+"/status.d/"+name, ".md5sums"); ok {
			p := describe(fields(s.text(stem)))
			for line := range strings.Lines(s.text(stem + ".md5sums")) {
				_, file, _ := strings.Cut(strings.TrimSuffix(line, "\n"), "  ")
				own(p, "/"+file)
			}
		}
	}
}

func (s *survey) apk() {
	database := s.text(cmp.Or(s.system("/lib/apk/db/installed"), s.system("/usr/lib/apk/db/installed")))
	if database == "" {
		return
	}
	own, d := s.owner(), s.distro("alpine")
	for stanza := range strings.SplitSeq(database, "\n\n") {
		f, dir := fields(strings.TrimLeft(stanza, "\n")), ""
		p := pkg{kind: "apk", name: f["P"], version: f["V"], arch: f["A"], license: f["L"], distro: d}
		for line := range strings.Lines(stanza) {
			switch key, value, _ := strings.Cut(strings.TrimSuffix(line, "\n"), ":"); key {
			case "F":
				dir = value
			case "R":
				own(p, path.Join("/", dir, value))
			}
		}
	}
}
