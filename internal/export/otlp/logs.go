package otlp

import (
	"fmt"
	"reflect"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/export"
	"github.com/zariba-sandbox/zariba/internal/story"
)

type record struct {
	Time         uint64     `json:"timeUnixNano,string"`
	Observed     uint64     `json:"observedTimeUnixNano,string"`
	Severity     int        `json:"severityNumber"`
	SeverityText string     `json:"severityText"`
	Name         string     `json:"eventName"`
	Body         value      `json:"body"`
	Attributes   attributes `json:"attributes"`
	Trace        string     `json:"traceId"`
	Span         string     `json:"spanId"`
}

func recordOf(e *event.Event) record {
	r := record{
		Time: nanos(e.Time), Observed: nanos(e.Time), Name: "zariba." + string(e.Kind), Trace: traceOf(e), Span: spanOf(e),
		Body: text(strings.Join(strings.Fields(string(e.Kind)+" "+string(e.Verdict)), " ") + " " + story.Describe(e)),
	}
	r.Severity, r.SeverityText = severityOf(e)
	r.Attributes.text("log.record.uid", fmt.Sprintf("%s:%d", e.Sandbox, e.Seq))
	r.Attributes.flatten(export.Fields(), reflect.ValueOf(e).Elem())
	return r
}

func severityOf(e *event.Event) (int, string) {
	var severity event.Severity
	if e.Finding != nil {
		severity = e.Finding.Severity
	}
	switch {
	case severity == event.Critical:
		return 21, "FATAL"
	case severity == event.High, e.Kind == event.Gap:
		return 17, "ERROR"
	case severity == event.Medium:
		return 14, "WARN2"
	case severity == event.Low, e.Verdict == event.Deny:
		return 13, "WARN"
	}
	return 9, "INFO"
}

// flatten adds each field under the name that filters know it by, behind "zariba.".
func (a *attributes) flatten(fields []export.Field, object reflect.Value) {
	for i := range fields {
		f := &fields[i]
		switch v, present := f.In(object); {
		case !present, f.Type == export.Time:
		case f.Type == export.Object:
			a.flatten(f.Fields, v)
		default:
			*a = append(*a, attribute{"zariba." + f.Path, valueOf(f.Type, f.Item, v)})
		}
	}
}

func valueOf(t, item export.Type, v reflect.Value) value {
	switch t {
	case export.Int:
		return number(export.Number(v))
	case export.Bool:
		return value{Bool: new(v.Bool())}
	case export.List:
		items := make([]value, v.Len())
		for i := range items {
			items[i] = valueOf(item, item, v.Index(i))
		}
		return value{List: &list[value]{items}}
	case export.Map:
		var pairs attributes
		pairs.labels("", v.Interface().(map[string]string))
		return value{Pairs: &list[attribute]{pairs}}
	}
	return text(v.String())
}
