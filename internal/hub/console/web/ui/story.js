// Draws the parts of a sandbox's report: the JSON of `zariba report`.

import { h } from "../lib/dom.js";
import { aboutHost } from "../lib/query.js";
import { link } from "../lib/router.js";
import { number, size } from "../lib/text.js";
import { lanes } from "./charts.js";
import { card, count, empty, filter, gravity, matching, moment, oneLine, response, severity, tag, verdict } from "./parts.js";
import { pagedTable, table } from "./table.js";
import { tree } from "./tree.js";

/** @typedef {(report: Record<string, any>) => import("../lib/dom.js").Child} View */

const SUMMARY_ROWS = 10;

/**
 * @param {import("../lib/page.js").Page} page @param {string} sandbox its id @param {(seq: number) => void} why
 * @returns {Record<string, View>} by the names of the page's tabs
 */
export function storyViews(page, sandbox, why) {
  const refer = (seq, text) => h(text ? "button.link" : "button.link.mono", { title: `Why event ${seq} happened`, onclick: () => why(seq) }, text ? h("bdi", text) : `#${seq}`);
  const chosen = new Map();
  const EVENT = { name: "Event", cell: (row) => refer(row.seq) }, TIME = { name: "Time (UTC)", cell: (row) => moment(row.time) };
  const numeric = (name, key, cell = (row) => count(row[key])) => ({ name, kind: "n", sort: key, by: (row) => row[key], cell });
  const key = (row) => row.seq;

  /** A card with a table that is filtered, sorted and paged. */
  function list(title, about, all, none, columns, keyOf = key) {
    const rows = matching(all ?? [], page.get("q"), (row) => Object.values(row).filter((value) => typeof value == "string"));
    return card({ title, about, tools: all?.length > 0 && filter(page, "Filter") },
      rows.length ? pagedTable(page, { label: title, columns, rows, key: keyOf }) : empty(all?.length ? "Nothing matches." : none));
  }

  const activity = (r) => card({ title: "Activity" }, lanes(r.activity, r.run.started, r.run.last_event));
  const processes = (r) => card({ title: "Processes", about: "choose one to see what led to it" }, r.processes ? tree(r.processes, { chosen, draw: page.draw, refer }) : empty("No program has started."));

  const findings = (r) => card({ title: "Findings", about: "the gravest first" }, !r.findings ? empty("No detection has fired.") : [
    table({
      label: "Findings", rows: r.findings.slice(0, SUMMARY_ROWS), key,
      columns: [
        { name: "Severity", cell: gravity },
        { name: "Finding", kind: "wrap", cell: (f) => [refer(f.seq, f.rule), f.heuristic && [" ", h("span.tag.dashed", "heuristic")], h("bdi.clamped.dim", f.message)] },
        { name: "Response", cell: (f) => [response(f.response), f.released && [" ", tag("released")]] },
        TIME,
      ],
    }),
    r.totals.findings > SUMMARY_ROWS && h("p.note", h("a", { href: link(["findings"], { q: sandbox, show: "all" }) }, `All ${number(r.totals.findings)} findings`)),
  ]);

  const approvals = (r) => r.approvals && card({ title: "Approvals", about: r.approvals.length > SUMMARY_ROWS && `the last ${SUMMARY_ROWS} shown` }, table({
    label: "Approvals", rows: r.approvals.slice(-SUMMARY_ROWS), key,
    columns: [EVENT, { name: "Action", kind: "fill", cell: (a) => oneLine(a.what) }, { name: "Answer", cell: (a) => [tag(a.state, a.state == "approved" ? "good" : a.state == "asked" ? "medium" : "bad"), a.for_run && " for the run"] }, { name: "By", cell: (a) => a.by }],
  }));

  const tokens = [
    { name: "Input tokens", kind: "n", cell: (m) => count(m.input_tokens) }, { name: "Of them cached", kind: "n", cell: (m) => count(m.cached_tokens) },
    { name: "Output tokens", kind: "n", cell: (m) => count(m.output_tokens) },
  ];

  return Object.assign(Object.create(null), {
    summary: (r) => [findings(r), activity(r), processes(r), approvals(r)],
    processes,
    timeline: (r) => [activity(r), list("Main events", "the newest first", r.timeline?.toReversed(), "Nothing has happened yet.", [
      EVENT, TIME, { name: "Kind", cell: (s) => s.kind },
      { name: "Outcome", cell: (s) => (s.severity ? severity(s.severity) : s.verdict != "allow" && verdict(s.verdict)) },
      { name: "Process", cell: (s) => h("bdi", s.process) },
      { name: "What", kind: "fill", cell: (s) => oneLine(s.severity ? s.reason : s.text) },
    ])],
    destinations: (r) => list("Destinations", "bytes count once a connection has ended", r.destinations, "It has tried to reach no host.", [
      { name: "Host", kind: "fill", sort: "host", by: (d) => d.host, cell: (d) => h("a", { href: link(["events"], { sandbox, range: "all", where: aboutHost(d.host) }), title: d.host }, h("code", d.host)) },
      { name: "Ports", cell: (d) => d.ports?.join(", ") }, { name: "Programs", cell: (d) => h("bdi", d.programs?.join(", ")) }, { name: "Secrets", cell: (d) => h("code", d.secrets?.join(", ")) },
      numeric("Connections", "connections"), numeric("Requests", "requests"), numeric("Denied", "denied", (d) => count(d.denied, "bad")),
      numeric("Sent", "sent", (d) => size(d.sent)), numeric("Received", "received", (d) => size(d.received)), { ...EVENT, name: "First" },
    ]),
    denials: (r) => list("Denials", "each with its first event", r.denials, "Nothing has been denied.", [
      EVENT, TIME, { name: "Kind", cell: (d) => d.kind }, { name: "Process", cell: (d) => h("bdi", d.process) },
      { name: "What", kind: "wrap", cell: (d) => [h("code.clamped", d.text), h("bdi.clamped.dim", d.reason)] }, { name: "Rule", cell: (d) => h("code", d.rule) }, numeric("Times", "count"),
    ]),
    agent: (r) => [
      card({ title: "Models" }, !r.models ? empty("No call to a model was seen.") : table({
        label: "Models", rows: r.models, key: (m) => `${m.name} ${m.host}`,
        columns: [
          { name: "Model", kind: "fill", cell: (m) => [h("code", m.name), m.estimated && [" ", h("span.tag.dashed", "estimated")]] },
          { name: "Host", cell: (m) => h("code", m.host) }, { name: "Calls", kind: "n", cell: (m) => count(m.calls) }, ...tokens,
        ],
      })),
      list("Tool calls", null, r.tool_calls, "No call of a tool was seen.", [
        EVENT, TIME, { name: "Tool", cell: (t) => h("b", h("bdi", t.name)) }, { name: "Source", cell: (t) => t.source }, { name: "Command", kind: "fill", cell: (t) => oneLine(t.command) },
        { name: "Result", cell: (t) => [t.verdict == "deny" ? verdict("deny") : t.result && refer(t.result), t.hints && [" ", h("span.tag.dashed", `heuristic: ${t.hints}`)]] },
      ]),
    ],
    files: (r) => list("Files", "changed in folders of the host", r.files, "No shared file has been changed.", [
      EVENT, { name: "Path", kind: "wrap", sort: "path", by: (f) => f.path, cell: (f) => h("code", f.path) }, { name: "Change", cell: (f) => f.change }, { name: "By", cell: (f) => h("bdi", f.by) },
    ], (f) => f.path),
  });
}
