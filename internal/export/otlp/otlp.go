// Package otlp gives events the form of OpenTelemetry's logs and traces, in OTLP's JSON encoding.
// It links nothing of OpenTelemetry, whose packages would slow the start of every sandbox.
package otlp

import (
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
)

type attribute struct {
	Key   string `json:"key"`
	Value value  `json:"value"`
}

// value has one field set. OTLP spells a number of 64 bits as text.
type value struct {
	Text  *string          `json:"stringValue,omitempty"`
	Int   string           `json:"intValue,omitempty"`
	Bool  *bool            `json:"boolValue,omitempty"`
	List  *list[value]     `json:"arrayValue,omitempty"`
	Pairs *list[attribute] `json:"kvlistValue,omitempty"`
}

type list[T any] struct {
	Values []T `json:"values"`
}

func text(s string) value  { return value{Text: &s} }
func number(n int64) value { return value{Int: strconv.FormatInt(n, 10)} }

// bytes is about the length of v in JSON.
func (v value) bytes() int {
	n := 32
	switch {
	case v.Text != nil:
		n += len(*v.Text)
	case v.List != nil:
		for _, item := range v.List.Values {
			n += item.bytes()
		}
	case v.Pairs != nil:
		n += attributes(v.Pairs.Values).bytes()
	}
	return n
}

// attributes leaves out what is empty or zero.
type attributes []attribute

func (a *attributes) text(key, s string) {
	if s != "" {
		*a = append(*a, attribute{key, text(s)})
	}
}

func (a *attributes) number(key string, n int64) {
	if n != 0 {
		*a = append(*a, attribute{key, number(n)})
	}
}

func (a *attributes) labels(prefix string, labels map[string]string) {
	for _, key := range slices.Sorted(maps.Keys(labels)) {
		*a = append(*a, attribute{prefix + key, text(labels[key])})
	}
}

func (a attributes) bytes() (n int) {
	for _, item := range a {
		n += len(item.Key) + item.Value.bytes()
	}
	return n
}

// nanos is never negative, whatever a log says: a receiver would refuse the whole request.
func nanos(t time.Time) uint64 { return uint64(max(t.UnixNano(), 0)) }

type scope struct {
	Name    string `json:"name"`
	Version string `json:"version,omitempty"`
}

// scoped has the records of one signal.
type scoped struct {
	Scope scope    `json:"scope"`
	Logs  []record `json:"logRecords,omitempty"`
	Spans []Span   `json:"spans,omitempty"`
}

type resource struct {
	Resource struct {
		Attributes attributes `json:"attributes"`
	} `json:"resource"`
	Logs  []scoped `json:"scopeLogs,omitempty"`
	Spans []scoped `json:"scopeSpans,omitempty"`
}

// Request is, for encoding/json, a request to export logs or one to export traces. Each sandbox is a resource.
// One request takes either logs or spans.
type Request struct {
	Logs  []*resource `json:"resourceLogs,omitempty"`
	Spans []*resource `json:"resourceSpans,omitempty"`

	release        string
	byID           map[string]*resource
	records, bytes int
}

// NewRequest returns an empty request from the given release of Zariba.
func NewRequest(release string) *Request {
	return &Request{release: release, byID: map[string]*resource{}}
}

// Records returns how many log records or spans it has.
func (r *Request) Records() int { return r.records }

// Full reports whether it is as large as receivers and readers of lines like a request to be.
func (r *Request) Full() bool { return r.bytes >= 512<<10 }

func (r *Request) resource(in *[]*resource, o *event.Origin) *resource {
	if known := r.byID[o.ID]; known != nil {
		return known
	}
	made := new(resource)
	a := &made.Resource.Attributes
	a.text("service.name", "zariba")
	a.text("service.instance.id", o.ID)
	a.text("zariba.sandbox.name", o.Name)
	a.text("zariba.tenant", o.Tenant)
	a.labels("zariba.label.", o.Labels)
	records := []scoped{{Scope: scope{"zariba", r.release}}}
	if in == &r.Logs {
		made.Logs = records
	} else {
		made.Spans = records
	}
	r.byID[o.ID], *in = made, append(*in, made)
	r.bytes += a.bytes()
	return made
}

// overhead is about what a record takes beside its attributes.
const overhead = 256

// AddLog adds e as a log record.
func (r *Request) AddLog(o *event.Origin, e *event.Event) {
	to, added := &r.resource(&r.Logs, o).Logs[0], recordOf(e)
	to.Logs = append(to.Logs, added)
	r.records++
	r.bytes += overhead + added.Body.bytes() + added.Attributes.bytes()
}

// AddSpans adds spans of one sandbox.
func (r *Request) AddSpans(o *event.Origin, spans []Span) {
	for _, span := range spans {
		to := &r.resource(&r.Spans, o).Spans[0]
		to.Spans = append(to.Spans, span)
		r.records++
		r.bytes += overhead + span.Attributes.bytes()
	}
}
