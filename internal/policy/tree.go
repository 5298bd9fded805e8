package policy

import (
	"encoding/json"
	"strings"
)

// Tree returns what one policy file says, unchecked and without its parents, as values that
// encoding/json writes back as a policy with the same meaning.
func Tree(name string, data []byte) (map[string]any, error) {
	root, err := parseYAML(name, data)
	if err != nil {
		return nil, err
	}
	tree, _ := root.plain().(map[string]any) // Load refuses anything else
	return tree, nil
}

func (v *value) plain() any {
	switch v.kind {
	case kindNull:
		return nil
	case kindBoolean:
		return strings.EqualFold(v.text, "true")
	case kindList:
		list := make([]any, len(v.items))
		for i, item := range v.items {
			list[i] = item.plain()
		}
		return list
	case kindMap:
		object := make(map[string]any, len(v.keys))
		for i, key := range v.keys {
			object[key.text] = v.items[i].plain()
		}
		return object
	case kindNumber:
		if json.Valid([]byte(v.text)) {
			return json.Number(v.text)
		}
	}
	return v.text
}
