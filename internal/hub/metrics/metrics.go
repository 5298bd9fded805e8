// Package metrics serves a hub's figures to Prometheus. No label takes its value from a sandbox.
package metrics

import (
	"cmp"
	"maps"
	"net/http"
	"slices"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/zariba-sandbox/zariba/client"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/hub/access"
	"github.com/zariba-sandbox/zariba/internal/hub/exports"
	"github.com/zariba-sandbox/zariba/internal/hub/fleet"
)

func describe(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("zariba_"+name, help, append([]string{"tenant"}, labels...), nil)
}

var (
	eventsTotal    = describe("events_total", "Events that the hub has taken in.", "kind", "verdict")
	findingsTotal  = describe("findings_total", "Findings in the logs of sandboxes.", "severity")
	tokensTotal    = describe("model_tokens_total", "Tokens of calls to models.", "direction")
	bytesTotal     = describe("network_bytes_total", "Bytes of connections that have closed.", "direction")
	alarmsTotal    = describe("log_alarms_total", "Alarms about logs that are damaged, silent or too large.", "rule")
	sandboxes      = describe("sandboxes", "Sandboxes that the hub knows.", "state")
	logBytes       = describe("log_bytes", "The size of the hub's copies of the logs.")
	exportLag      = describe("export_lag_events", "Events that an export has yet to go through.", "export", "kind")
	exportFailing  = describe("export_failing", "1 while an export's last attempt has failed.", "export", "kind")
	exportSuccess  = describe("export_last_success_timestamp_seconds", "When an export last delivered something.", "export", "kind")
	exportSent     = describe("export_sent_total", "Records that an export has delivered.", "export", "kind")
	exportFailures = describe("export_failures_total", "Attempts of an export that have failed.", "export", "kind")
	exportRefused  = describe("export_refused_total", "Records that a receiver has refused for good.", "export", "kind")
	exportDoubts   = describe("export_undecided_total", "Events on which an export's filter failed, and which it left out.", "export", "kind")
)

// other stands for a value that this release does not know.
const other = "other"

var (
	verdicts = []event.Verdict{"", event.Allow, event.Deny, event.Ask, other}
	kinds    = append(slices.Clone(event.Kinds), other)
	states   = []string{"starting", "running", "paused", "frozen", "unreachable"}
)

// counts is what one tenant's sandboxes have done since the hub started.
type counts struct {
	events         [][5]uint64 // by kind and verdict
	findings       map[event.Severity]uint64
	alarms         map[string]uint64
	input, output  float64
	sent, received float64
}

// Metrics is the handler of /metrics, which must stand behind the gate.
type Metrics struct {
	fleet   *fleet.Fleet
	exports *exports.Exports
	kinds   map[event.Kind]int

	mu      sync.Mutex
	tenants map[string]*counts
}

// New must be called before the fleet runs.
func New(f *fleet.Fleet, x *exports.Exports) *Metrics {
	m := &Metrics{fleet: f, exports: x, kinds: map[event.Kind]int{}, tenants: map[string]*counts{}}
	for i, kind := range kinds {
		m.kinds[kind] = i + 1
	}
	f.Watch(fleet.Watcher{Events: m.add, Alarm: func(b *fleet.Box, rule, _ string) {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.of(b.Tenant).alarms[rule]++
	}})
	return m
}

func newCounts() *counts {
	return &counts{events: make([][5]uint64, len(kinds)), findings: map[event.Severity]uint64{}, alarms: map[string]uint64{}}
}

// of needs mu.
func (m *Metrics) of(tenant string) *counts {
	if m.tenants[tenant] == nil {
		m.tenants[tenant] = newCounts()
	}
	return m.tenants[tenant]
}

func (m *Metrics) add(b *fleet.Box, events []*event.Event) {
	m.mu.Lock()
	defer m.mu.Unlock()
	c := m.of(b.Tenant)
	for _, e := range events {
		kind, verdict := cmp.Or(m.kinds[e.Kind], len(kinds)), cmp.Or(slices.Index(verdicts, e.Verdict)+1, len(verdicts))
		switch c.events[kind-1][verdict-1]++; {
		case e.Kind == event.FindingRaised && e.Finding != nil:
			c.findings[event.Severities[max(e.Finding.Severity.Rank(), 0)]]++
		case e.Kind == event.ModelCall && e.Model != nil:
			c.input, c.output = c.input+float64(e.Model.InputTokens), c.output+float64(e.Model.OutputTokens)
		case e.Kind == event.NetClose && e.Net != nil:
			c.sent, c.received = c.sent+float64(e.Net.Sent), c.received+float64(e.Net.Received)
		}
	}
}

// ServeHTTP shows the caller's tenant. A root token that names none gets all, and the hub's process.
func (m *Metrics) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	caller, registry := access.From(r.Context()), prometheus.NewRegistry()
	tenants := map[string]bool{caller.Tenant: true}
	if caller.Root && r.Header.Get(client.TenantHeader) == "" {
		for _, b := range m.fleet.All() {
			tenants[b.Tenant] = true
		}
		registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	}
	var all snapshot
	for tenant := range tenants {
		m.collect(tenant, func(d *prometheus.Desc, t prometheus.ValueType, value float64, labels ...string) {
			all = append(all, prometheus.MustNewConstMetric(d, t, value, append([]string{tenant}, labels...)...))
		})
	}
	registry.MustRegister(all)
	promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(w, r)
}

// snapshot implements prometheus.Collector.
type snapshot []prometheus.Metric

func (snapshot) Describe(chan<- *prometheus.Desc) {}

func (s snapshot) Collect(to chan<- prometheus.Metric) {
	for _, metric := range s {
		to <- metric
	}
}

type emitter func(d *prometheus.Desc, t prometheus.ValueType, value float64, labels ...string)

func (m *Metrics) collect(tenant string, emit emitter) {
	const counter, gauge = prometheus.CounterValue, prometheus.GaugeValue
	m.collectCounts(tenant, emit)
	byState, size := map[string]int{}, int64(0)
	for _, b := range m.fleet.Select(tenant, nil) {
		if state := b.State(); b.Live() && slices.Contains(states, state) {
			byState[state]++
		} else {
			byState["ended"]++
		}
		size += b.Position().Size
	}
	for _, state := range append([]string{"ended"}, states...) {
		emit(sandboxes, gauge, float64(byState[state]), state)
	}
	emit(logBytes, gauge, float64(size))
	for _, x := range m.exports.Status(tenant) {
		for d, value := range map[*prometheus.Desc]uint64{exportSent: x.GetSent(), exportFailures: x.GetFailures(), exportRefused: x.GetRefused(), exportDoubts: x.GetUndecided()} {
			emit(d, counter, float64(value), x.GetName(), x.GetKind())
		}
		emit(exportLag, gauge, float64(x.GetLagEvents()), x.GetName(), x.GetKind())
		emit(exportFailing, gauge, float64(min(len(x.GetError()), 1)), x.GetName(), x.GetKind())
		emit(exportSuccess, gauge, float64(x.GetLastSuccess().GetSeconds()), x.GetName(), x.GetKind())
	}
}

// collectCounts gives findings and alarms also while they are 0, so that an alert sees the first one as a rise.
func (m *Metrics) collectCounts(tenant string, emit emitter) {
	const counter = prometheus.CounterValue
	m.mu.Lock()
	defer m.mu.Unlock()
	c := cmp.Or(m.tenants[tenant], newCounts())
	for kind, byVerdict := range c.events {
		for verdict, n := range byVerdict {
			if n > 0 {
				emit(eventsTotal, counter, float64(n), string(kinds[kind]), string(cmp.Or(verdicts[verdict], "none")))
			}
		}
	}
	for _, severity := range event.Severities {
		emit(findingsTotal, counter, float64(c.findings[severity]), string(severity))
	}
	alarms := map[string]uint64{fleet.AlarmDamaged: 0, fleet.AlarmSilent: 0, fleet.AlarmTooLarge: 0}
	maps.Copy(alarms, c.alarms)
	for rule, n := range alarms {
		emit(alarmsTotal, counter, float64(n), rule)
	}
	emit(tokensTotal, counter, c.input, "input")
	emit(tokensTotal, counter, c.output, "output")
	emit(bytesTotal, counter, c.sent, "sent")
	emit(bytesTotal, counter, c.received, "received")
}
