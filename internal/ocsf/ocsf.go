// Package ocsf gives events the form of the Open Cybersecurity Schema Framework. docs/ocsf.md has the mapping.
package ocsf

import (
	"cmp"
	"fmt"
	"reflect"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// Version is that of the schema.
const Version = "1.8.0"

// Object is an OCSF event, or an object in one, for encoding/json.
type Object = map[string]any

// class is an OCSF event class. Its category is its uid's thousands.
type class struct {
	uid        int
	name       string
	activities map[int]string
}

const other = 99 // in each of OCSF's enumerations

var (
	fileActivity = &class{1001, "File System Activity", map[int]string{1: "Create", 3: "Update", 4: "Delete", 5: "Rename", 6: "Set Attributes", 7: "Set Security", 14: "Open"}}
	kernelCall   = &class{1003, "Kernel Activity", map[int]string{4: "Invoke"}}
	moduleLoad   = &class{1005, "Module Activity", map[int]string{1: "Load"}}
	processLife  = &class{1007, "Process Activity", map[int]string{1: "Launch", 2: "Terminate", 5: "Set User ID"}}
	detection    = &class{2004, "Detection Finding", map[int]string{1: "Create"}}
	management   = &class{3004, "Entity Management", map[int]string{3: "Update"}}
	network      = &class{4001, "Network Activity", map[int]string{1: "Open", 2: "Close", 5: "Refuse", 6: "Traffic", 7: "Listen"}}
	httpActivity = &class{4002, "HTTP Activity", map[int]string{1: "Connect", 2: "Delete", 3: "Get", 4: "Head", 5: "Options", 6: "Post", 7: "Put", 8: "Trace", 9: "Patch"}}
	dnsActivity  = &class{4003, "DNS Activity", map[int]string{1: "Query"}}
	lifecycle    = &class{6002, "Application Lifecycle", map[int]string{3: "Start", 4: "Stop", 6: "Enable", 7: "Disable"}}
	apiActivity  = &class{6003, "API Activity", map[int]string{1: "Create"}}
	failure      = &class{6008, "Application Error", map[int]string{1: "General Error"}}
	remediation  = &class{7001, "Remediation Activity", map[int]string{1: "Isolate", 2: "Evict", 3: "Restore", 4: "Harden", 5: "Detect"}}
)

var categories = map[int]string{1: "System Activity", 2: "Findings", 3: "Identity & Access Management", 4: "Network Activity", 6: "Application Activity", 7: "Remediation"}

// The severities. Those of findings are their rank plus one.
const (
	informational = 1
	low           = 2
	medium        = 3
)

var severities = [...]string{"Unknown", "Informational", "Low", "Medium", "High", "Critical"}

// record is an event on its way to OCSF.
type record struct {
	*event.Event
	out      Object
	class    *class
	activity int
	severity int
	profiles []string
}

func (r *record) is(c *class, activity int, attributes Object) {
	r.class, r.activity = c, activity
	r.set(attributes)
}

func (r *record) set(attributes Object) {
	for name, value := range with(attributes) {
		r.out[name] = value
	}
}

// with drops the attributes that are empty or nil. A number stays, even if it is 0.
func with(attributes Object) Object {
	for name, value := range attributes {
		switch v := reflect.ValueOf(value); v.Kind() {
		case reflect.Invalid:
			delete(attributes, name)
		case reflect.String, reflect.Map, reflect.Slice:
			if v.Len() == 0 {
				delete(attributes, name)
			}
		}
	}
	return attributes
}

// given returns nil for a zero value, which events use for one that is not known.
func given[T comparable](value T) any {
	if value == *new(T) {
		return nil
	}
	return value
}

// uidOf names an event of a sandbox's log among those of all sandboxes. It returns "" for seq 0.
func uidOf(sandbox string, seq uint64) string {
	if seq == 0 {
		return ""
	}
	return fmt.Sprintf("%s:%d", sandbox, seq)
}

// Convert returns e, which is from o, as an OCSF event that the given release of Zariba has exported. It points to e.
// A kind that this release does not know becomes an Application Lifecycle event with the activity Other.
func Convert(o *event.Origin, e *event.Event, release string) Object {
	r := &record{Event: e, severity: informational, profiles: []string{"host", "security_control"}, out: Object{}}
	r.set(Object{"actor": r.acting(r.process()), "device": device(o, e), "message": e.Reason})
	r.judge()
	r.classify()
	activity := cmp.Or(r.class.activities[r.activity], string(e.Kind))
	r.set(Object{
		"time":         e.Time.UnixMilli(),
		"category_uid": r.class.uid / 1000, "category_name": categories[r.class.uid/1000],
		"class_uid": r.class.uid, "class_name": r.class.name,
		"activity_id": r.activity, "activity_name": activity, "type_uid": r.class.uid*100 + r.activity,
		"severity_id": r.severity, "severity": severities[r.severity],
		"metadata": with(Object{
			"version": Version, "product": with(Object{"name": "Zariba", "vendor_name": "Zariba", "version": release}), "profiles": r.profiles,
			"uid": uidOf(e.Sandbox, e.Seq), "sequence": e.Seq, "event_code": string(e.Kind), "correlation_uid": cmp.Or(e.TraceID, e.Task),
			"tenant_uid": o.Tenant, "tags": tags(o.Labels),
		}),
		"unmapped": Object{"zariba": e},
	})
	return r.out
}

// AboutMany changes a converted finding that is in no log: it gets the given uid, and lists the sandboxes that it is about.
func AboutMany(finding Object, uid string, sandboxes []string) {
	metadata := finding["metadata"].(Object)
	delete(metadata, "sequence")
	metadata["uid"], finding["finding_info"].(Object)["uid"] = uid, uid
	resources := make([]Object, len(sandboxes))
	for i, id := range sandboxes {
		resources[i] = Object{"type": "sandbox", "uid": id}
	}
	finding["resources"] = resources
}

// judge adds the attributes of the profile security_control.
func (r *record) judge() {
	switch r.Verdict {
	case event.Allow:
		r.set(Object{"action_id": 1, "action": "Allowed", "disposition_id": 1, "disposition": "Allowed"})
	case event.Deny:
		r.severity = low
		r.set(Object{"action_id": 2, "action": "Denied", "disposition_id": 2, "disposition": "Blocked", "status_id": 2, "status": "Failure"})
	case event.Ask:
		r.set(Object{"action_id": other, "action": "Held for approval", "disposition_id": 14, "disposition": "Delayed"})
	default:
		r.set(Object{"action_id": 3, "action": "Observed"})
	}
	if r.Verdict != "" && r.Rule != "" {
		r.out["policy"] = Object{"name": r.Rule, "type": "rule"}
	}
}

// traced adds the profile trace, which only some classes have.
func (r *record) traced() {
	if r.TraceID != "" {
		r.out["trace"], r.profiles = Object{"uid": r.TraceID}, append(r.profiles, "trace")
	}
}
