package sbom

import (
	"cmp"
	"debug/buildinfo"
	"encoding/csv"
	"encoding/json"
	"path"
	"runtime/debug"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/profile/used"
)

// below cuts a path after the last folder that has one of the names.
func below(p string, names ...string) (dir, rest string, ok bool) {
	for _, name := range names {
		if at := strings.LastIndex(p, "/"+name+"/"); at >= 0 && at+1+len(name) > len(dir) {
			dir, rest, ok = p[:at+1+len(name)], p[at+2+len(name):], true
		}
	}
	return dir, rest, ok
}

// npm counts no package for its package.json alone, as npm reads that of every one.
func (s *survey) npm() {
	known := map[string]pkg{}
	for _, file := range s.files {
		dir, rest, ok := below(file, "node_modules")
		name, inside, _ := strings.Cut(rest, "/")
		if strings.HasPrefix(name, "@") {
			scoped, deeper, _ := strings.Cut(inside, "/")
			name, inside = name+"/"+scoped, deeper
		}
		if !ok || inside == "" || inside == "package.json" || strings.HasPrefix(name, ".") {
			continue
		}
		root := dir + "/" + name
		if _, ok := known[root]; !ok {
			var manifest struct{ Name, Version, License string }
			_ = json.Unmarshal([]byte(s.text(root+"/package.json")), &manifest) // a field of another type stays empty
			known[root] = pkg{kind: "npm", name: cmp.Or(manifest.Name, name), version: manifest.Version, license: manifest.License}
		}
		s.found(known[root], file)
	}
}

func (s *survey) python() {
	sites := map[string]map[string]pkg{}
	for _, file := range s.files {
		site, rest, ok := below(file, "site-packages", "dist-packages")
		top, _, _ := strings.Cut(rest, "/")
		if !ok || isMetadata(top) { // pip reads that of every package
			continue
		}
		if sites[site] == nil {
			sites[site] = s.pythonSite(site)
		}
		// A module that has been compiled is read from __pycache__ alone.
		if dir, name, compiled := strings.Cut(rest, "__pycache__/"); compiled {
			module, _, _ := strings.Cut(name, ".")
			rest = dir + module + ".py"
		}
		module := rest[:strings.IndexAny(rest+"/", "/.")]
		s.found(cmp.Or(sites[site][rest], sites[site]["/"+strings.ToLower(module)]), file)
	}
}

func isMetadata(name string) bool {
	return strings.HasSuffix(name, ".dist-info") || strings.HasSuffix(name, ".egg-info")
}

// pythonSite maps the files of a site to their packages. One that lists no files is found by "/" and a module's name.
func (s *survey) pythonSite(site string) map[string]pkg {
	owners, names := map[string]pkg{}, s.Files.List(site)
	for made, kept := range s.Made { // which ended with the sandbox, if it was not in a share
		if kept && isMetadata(made) && path.Dir(made) == site {
			names = append(names, path.Base(made))
		}
	}
	for _, entry := range names {
		if !isMetadata(entry) {
			continue
		}
		dir := site + "/" + entry
		name, version, _ := strings.Cut(strings.TrimSuffix(entry, path.Ext(entry)), "-")
		f := fields(cmp.Or(s.text(dir+"/METADATA"), s.text(dir+"/PKG-INFO"), s.text(dir)))
		p := pkg{kind: "pypi", name: pypiName(cmp.Or(f["Name"], name)), version: cmp.Or(f["Version"], version), license: cmp.Or(f["License-Expression"], f["License"])}
		record := csv.NewReader(strings.NewReader(s.text(dir + "/RECORD")))
		record.FieldsPerRecord, record.LazyQuotes = -1, true
		rows, _ := record.ReadAll() // then it lists no files
		for _, row := range rows {
			owners[path.Clean("./"+row[0])] = p
		}
		if len(rows) == 0 {
			for module := range strings.FieldsSeq(cmp.Or(s.text(dir+"/top_level.txt"), name)) {
				owners["/"+strings.ToLower(module)] = p
			}
		}
	}
	return owners
}

func pypiName(name string) string {
	return strings.Join(strings.FieldsFunc(strings.ToLower(name), func(r rune) bool { return strings.ContainsRune("-_.", r) }), "-")
}

// goModules finds the sources that a build read, in the module cache or in a vendor folder.
func (s *survey) goModules() {
	vendors := map[string]map[string]string{}
	for _, file := range s.files {
		if _, rest, ok := below(file, "pkg/mod", "go-mod"); ok && !strings.HasPrefix(rest, "cache/") {
			module, rest, _ := strings.Cut(rest, "@")
			if version, inside, _ := strings.Cut(rest, "/"); inside != "" && inside != "go.mod" {
				s.found(pkg{kind: "golang", name: unescapeGo(module), version: unescapeGo(version)}, file)
			}
		} else if dir, rest, ok := below(file, "vendor"); ok && strings.HasSuffix(file, ".go") {
			if vendors[dir] == nil {
				vendors[dir] = map[string]string{}
				for line := range strings.Lines(s.text(dir + "/modules.txt")) {
					if words := strings.Fields(line); len(words) >= 3 && words[0] == "#" && words[2] != "=>" {
						vendors[dir][words[1]] = words[2]
					}
				}
			}
			for module := path.Dir(rest); len(module) > 1; module = path.Dir(module) {
				if version := vendors[dir][module]; version != "" {
					s.found(pkg{kind: "golang", name: module, version: version}, file)
					break
				}
			}
		}
	}
}

// unescapeGo undoes the module cache's spelling of a capital, which is ! and the small letter.
func unescapeGo(text string) string {
	parts := strings.Split(text, "!")
	for i, part := range parts {
		if i > 0 && part != "" {
			parts[i] = strings.ToUpper(part[:1]) + part[1:]
		}
	}
	return strings.Join(parts, "")
}

// goPrograms finds the modules that are linked into each program, if its file is still the one that ran.
func (s *survey) goPrograms() {
	for a := range s.Acts {
		if a.Denied || a.Class != policy.ActProgram {
			continue
		}
		info := readBuildInfo(s.Files, a.Path)
		if info == nil {
			continue
		}
		ran, err := s.Hash(a)
		if now, _ := s.HashNow(a.Path); err != nil || now != ran {
			continue
		}
		version, _, _ := strings.Cut(strings.TrimPrefix(info.GoVersion, "go"), " ")
		s.found(pkg{kind: "golang", name: "stdlib", version: version}, a.Path)
		for _, m := range append([]*debug.Module{&info.Main}, info.Deps...) {
			if m.Replace != nil && m.Replace.Version != "" && m.Replace.Version != "(devel)" {
				m = m.Replace
			}
			s.found(pkg{kind: "golang", name: m.Path, version: strings.TrimPrefix(m.Version, "(devel)")}, a.Path)
		}
	}
}

func readBuildInfo(t *used.Tree, p string) (info *buildinfo.BuildInfo) {
	f, err := t.Open(p)
	if err != nil {
		return nil
	}
	defer f.Close()
	defer func() { _ = recover() }() // debug/elf is not hardened against hostile files
	info, _ = buildinfo.Read(f)      // most programs are not Go's
	return info
}
