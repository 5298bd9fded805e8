package bundles

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/open-policy-agent/opa/v1/ast"
	"github.com/open-policy-agent/opa/v1/bundle"
	"github.com/open-policy-agent/opa/v1/keys"

	"github.com/zariba-sandbox/zariba/internal/authorize"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

const (
	maxUnpacked = 32 << 20
	// maxUsed bounds the part of a bundle that goes to each sandbox.
	maxUsed    = 128 << 10
	maxModules = 64

	defaultAlgorithm = "RS256"
	keyID            = "default"
)

// unpack verifies a bundle, and returns the Rego that package zariba needs, once that has compiled as it will in a warden.
func (s *server) unpack(archive []byte) (revision string, modules map[string][]byte, err error) {
	defer func() {
		if p := recover(); p != nil { // the library must not take the hub down
			err = fmt.Errorf("the bundle cannot be read: %v", p)
		}
	}()
	b, err := s.read(archive)
	if err != nil {
		return "", nil, err
	}
	if modules, err = needed(&b); err != nil {
		return "", nil, err
	}
	hash, size := sha256.New(), 0
	for _, name := range slices.Sorted(maps.Keys(modules)) {
		fmt.Fprintf(hash, "%q %q\n", name, modules[name])
		size += len(name) + len(modules[name])
	}
	if size > maxUsed || len(modules) > maxModules {
		return "", nil, fmt.Errorf("package zariba and what it uses take more than %d files or %d KiB", maxModules, maxUsed>>10)
	}
	p, err := policy.Check(policy.Options{Central: policy.Central{Layers: []policy.Layer{{ID: "the", Bundles: []policy.Bundle{{Name: "bundle", Modules: modules}}}}}})
	if err == nil {
		_, err = authorize.New(p.Rego)
	}
	if err != nil {
		return "", nil, errors.New(strings.ReplaceAll(err.Error(), "the+bundle/", ""))
	}
	// The hash tells two bundles apart even if their maker has not.
	revision = fmt.Sprintf("%.4x", hash.Sum(nil))
	if named := unusual.ReplaceAllString(b.Manifest.Revision, "_"); named != "" {
		revision = fmt.Sprintf("%.40s-%s", named, revision)
	}
	return revision, modules, nil
}

var unusual = regexp.MustCompile(`[^A-Za-z0-9._-]`)

func (s *server) read(archive []byte) (b bundle.Bundle, _ error) {
	plain, err := gzip.NewReader(bytes.NewReader(archive))
	var size int64
	if err == nil {
		size, err = io.Copy(io.Discard, io.LimitReader(plain, maxUnpacked+1))
	}
	if err != nil {
		return b, fmt.Errorf("the bundle is no whole gzip file: %w", err)
	} else if size > maxUnpacked {
		return b, fmt.Errorf("the bundle unpacks to more than %d MiB", maxUnpacked>>20)
	}
	read := func(version ast.RegoVersion) (bundle.Bundle, error) {
		r := bundle.NewCustomReader(bundle.NewTarballLoaderWithBaseURL(bytes.NewReader(archive), "").WithSizeLimitBytes(maxUnpacked)).WithRegoVersion(version)
		if s.key == "" {
			return r.WithSkipBundleVerification(true).Read()
		}
		key := &keys.Config{Key: s.key, Algorithm: cmp.Or(s.Algorithm, defaultAlgorithm), Scope: s.Scope}
		return r.WithBundleVerificationConfig(bundle.NewVerificationConfig(map[string]*keys.Config{keyID: key}, keyID, s.Scope, nil)).Read()
	}
	if b, err = read(ast.RegoV1); err != nil {
		if old, oldErr := read(ast.RegoV0); oldErr == nil {
			b, err = old, nil
		}
	}
	if err == nil && b.Type() != bundle.SnapshotBundleType {
		err = errors.New("it is a delta bundle, and the hub takes only whole ones")
	}
	return b, err
}

// needed leaves out tests, and the packages and data that are for other users of the bundle.
func needed(b *bundle.Bundle) (map[string][]byte, error) {
	modules, refs := map[string][]byte{}, []ast.Ref{ast.MustParseRef("data.zariba")}
	for i := 0; i < len(refs); i++ {
		for _, m := range b.Modules {
			name, pkg := strings.TrimPrefix(path.Clean("/"+m.Path), "/"), m.Parsed.Package.Path
			// The first stands for the one package, not for those below it.
			if used := refs[i].HasPrefix(pkg) || i > 0 && pkg.HasPrefix(refs[i]); !used || modules[name] != nil || strings.HasSuffix(name, "_test.rego") {
				continue
			}
			modules[name] = m.Raw
			refs = append(refs, dataRefs(m.Parsed)...)
		}
	}
	if len(modules) == 0 {
		return nil, errors.New("the bundle has no package zariba")
	}
	// A warden evaluates without a store, so data travels as rules.
	for top, value := range b.Data {
		object, _ := value.(map[string]any)
		var text []byte
		for _, key := range slices.Sorted(maps.Keys(object)) {
			at := ast.Ref{ast.DefaultRootDocument, ast.StringTerm(top), ast.StringTerm(key)}
			if !isName(top) || !isName(key) || !slices.ContainsFunc(refs[1:], func(ref ast.Ref) bool { return ref.HasPrefix(at) || at.HasPrefix(ref) }) {
				continue
			}
			literal, err := json.Marshal(object[key])
			if err != nil {
				return nil, err
			}
			text = fmt.Appendf(text, "%s := %s\n", key, literal)
		}
		if text != nil {
			modules[top+"/data.json"] = append([]byte("package "+top+"\n"), text...)
		}
		// What cannot travel must not quietly be missing from a rule that reads all of data.top.
		whole := ast.Ref{ast.DefaultRootDocument, ast.StringTerm(top)}
		odd := object == nil || !isName(top) || slices.ContainsFunc(slices.Collect(maps.Keys(object)), func(key string) bool { return !isName(key) })
		if odd && slices.ContainsFunc(refs[1:], whole.HasPrefix) {
			return nil, fmt.Errorf("data.%s is used as a whole, so it must be an object whose keys could be the names of rules", top)
		}
	}
	return modules, nil
}

func isName(s string) bool {
	return ast.IsVarCompatibleString(s) && !ast.IsKeyword(s) && s != "data" && s != "input"
}

// dataRefs returns the constant beginning of each reference to data in a module's rules, with its imports put in.
func dataRefs(m *ast.Module) (refs []ast.Ref) {
	imports := map[ast.Var]ast.Ref{ast.DefaultRootDocument.Value.(ast.Var): ast.DefaultRootRef}
	for _, i := range m.Imports {
		if ref, ok := i.Path.Value.(ast.Ref); ok && ref.HasPrefix(ast.DefaultRootRef) {
			imports[i.Name()] = ref
		}
	}
	for _, rule := range m.Rules {
		heads := map[*ast.Term]bool{}
		ast.WalkTerms(rule, func(t *ast.Term) bool {
			ref, _ := t.Value.(ast.Ref)
			if len(ref) > 0 {
				heads[ref[0]] = true
			} else if heads[t] {
				return false
			} else {
				ref = ast.Ref{t}
			}
			if name, ok := ref[0].Value.(ast.Var); ok && imports[name] != nil {
				refs = append(refs, imports[name].Concat(ref[1:]).ConstantPrefix())
			}
			return false
		})
	}
	return refs
}
