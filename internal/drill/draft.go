package drill

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

type object = map[string]any

// document is one file of a policy. Its fields are named by dotted paths, as in network.allow.
type document struct {
	name string
	tree object
}

// The names of the top file and of the fixture. Rule IDs begin with the second.
const (
	topName     = "policy.yaml"
	fixtureName = "drill"
)

// parent returns the mapping that holds a field, and the field's key.
func (d document) parent(field string, create bool) (object, string) {
	section, key, nested := strings.Cut(field, ".")
	if !nested {
		return d.tree, field
	}
	holder, _ := d.tree[section].(object)
	if holder == nil && create {
		holder = object{}
		d.tree[section] = holder
	}
	return holder, key
}

func (d document) get(field string) any {
	holder, key := d.parent(field, false)
	return holder[key]
}

func (d document) list(field string) []any {
	list, _ := d.get(field).([]any)
	return list
}

func (d document) set(field string, value any) {
	holder, key := d.parent(field, true)
	holder[key] = value
}

func (d document) add(field string, entries ...any) {
	d.set(field, slices.Concat(d.list(field), entries))
}

func (d document) remove(field string) bool {
	holder, key := d.parent(field, false)
	_, had := holder[key]
	delete(holder, key)
	return had
}

// draft is a policy that is being edited: the files under test, the top one first, and last the
// fixture. It keeps files and entries in their places, so that rules keep the IDs that the user knows.
type draft []document

func (p draft) fixture() document { return p[len(p)-1] }

func (p draft) clone() draft {
	next := slices.Clone(p)
	for i := range next {
		next[i].tree = cloneValue(next[i].tree).(object)
	}
	return next
}

func cloneValue(v any) any {
	switch v := v.(type) {
	case object:
		next := make(object, len(v))
		for key, item := range v {
			next[key] = cloneValue(item)
		}
		return next
	case []any:
		next := make([]any, len(v))
		for i, item := range v {
			next[i] = cloneValue(item)
		}
		return next
	}
	return v
}

// remove takes fields out of every file, and says whether any had one.
func (p draft) remove(fields ...string) (had bool) {
	for _, d := range p {
		for _, field := range fields {
			had = d.remove(field) || had
		}
	}
	return had
}

// edit replaces each entry of a list in every file. Nil drops it.
func (p draft) edit(field string, change func(any) any) {
	for _, d := range p {
		if list := d.list(field); len(list) > 0 {
			next := []any{}
			for _, entry := range list {
				if entry = change(entry); entry != nil {
					next = append(next, entry)
				}
			}
			d.set(field, next)
		}
	}
}

// editText is edit for the entries that are text.
func (p draft) editText(field string, change func(string) string) {
	p.edit(field, func(entry any) any {
		if s, ok := entry.(string); ok {
			return change(s)
		}
		return entry
	})
}

// write saves the files in dir, as JSON, and returns the top one.
func (p draft) write(dir string) (string, error) {
	for _, d := range p {
		var text bytes.Buffer
		encoder := json.NewEncoder(&text)
		encoder.SetEscapeHTML(false)
		if err := encoder.Encode(d.tree); err != nil {
			return "", err
		}
		if err := writeFile(filepath.Join(dir, d.name), text.String(), 0o644); err != nil {
			return "", err
		}
	}
	return filepath.Join(dir, topName), nil
}

func writeFile(path, content string, mode os.FileMode) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return os.WriteFile(path, []byte(content), mode)
}
