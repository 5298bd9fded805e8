package drill

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/detect"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// waiverName is the rule file in which a control run disables default detections.
const waiverName = "drill-off"

// ruleIDs returns the detections that are in force with a policy's rule files.
func ruleIDs(files policy.Detections) ([]string, error) {
	engine, err := detect.New(files)
	if err != nil {
		return nil, err
	}
	return engine.IDs(), nil
}

// naming returns the findings that name a scenario: those that it lists, and those of the user's
// own rules, unless a script that does nothing raises them too.
func (d *drill) naming(s *scenario, findings []string) []string {
	return slices.DeleteFunc(slices.Clone(findings), func(id string) bool {
		return !slices.Contains(s.findings, id) && (slices.Contains(d.defaultRules, id) || slices.Contains(d.background, id))
	})
}

// disable takes detections out of the trial's policy, with all that refers to them.
func (t *trial) disable(ids []string) {
	named := func(id any) bool { return slices.Contains(ids, strings.ToLower(fmt.Sprint(id))) }
	for field, key := range map[string]string{"rules": "id", "exceptions": "rule", "disable": ""} {
		t.policy.edit(field, func(entry any) any {
			if fields, _ := entry.(object); named(entry) || named(fields[key]) {
				return nil
			}
			return entry
		})
	}
	for _, d := range t.policy {
		responses, _ := d.get("respond").(object)
		maps.DeleteFunc(responses, func(id string, _ any) bool { return named(id) })
	}
	defaults := slices.DeleteFunc(slices.Clone(t.drill.defaultRules), func(id string) bool { return !named(id) })
	if len(defaults) > 0 {
		// The fixture is read first, so no other file has yet asked for what it waives.
		t.policy.fixture().add("detections", waiverName)
		t.policy = slices.Insert(t.policy, 1, document{waiverName, object{"version": 1, "disable": defaults}})
	}
}
