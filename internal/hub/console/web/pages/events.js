// Searches and counts the events of the whole fleet.

import { call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { addUp, celString, firstStep, parseLabels, rangeOption, RANGES, splitExpressions, steps, timestamp } from "../lib/query.js";
import { go, link, linkWith } from "../lib/router.js";
import { millis, number, plural } from "../lib/text.js";
import { columns, meter } from "../ui/charts.js";
import { Cursor } from "../ui/cursor.js";
import { icon } from "../ui/icons.js";
import { card, empty, field, heading, loaded, moment, oneLine, verdict } from "../ui/parts.js";
import { sandboxLink } from "../ui/sandboxes.js";
import { pagedTable, table } from "../ui/table.js";
import { trouble } from "../ui/trouble.js";
import { explain } from "../ui/why.js";

const FIELDS = ["where", "range", "from", "to", "sandbox", "labels", "by", "sum"];
const TOP = 200;
const SPANS = [...[...RANGES.keys()].map(rangeOption), ["all", "All time"], ["custom", "Between…"]];
const EXAMPLES = [
  ["Denials by rule", { where: 'verdict == "deny"', by: "rule, kind" }],
  ["Requests by host", { where: 'kind == "http.request"', by: "http.host" }],
  ["Bytes sent by host", { where: 'kind == "net.close"', by: "net.host", sum: "net.sent" }],
  ["Programs", { where: 'kind == "process.exec"', by: "process.exe" }],
  ["Secrets in use", { where: 'kind == "secret.use"', by: "secret.name, secret.host" }],
];

/** @type {import("../lib/page.js").Opener} */
export function open(page) {
  page.title = "Events";
  const cursor = new Cursor();
  const range = () => (SPANS.some(([value]) => value == page.get("range")) ? page.get("range") : "1h");
  // The fields as they are typed, which become the question only on Search.
  let typed = {}, typedOver;
  const value = (name) => typed[name] ?? (name == "range" ? range() : page.get(name));
  // A range that ends now is fixed at each search, so that its pages stay in step.
  let span, spanFor;
  function question() {
    const asked = JSON.stringify(FIELDS.map((name) => page.get(name)));
    if (spanFor != asked) [span, spanFor] = [timeSpan(range(), page.get("from"), page.get("to")), asked];
    const where = page.get("where").trim();
    return { sandbox: page.get("sandbox").trim(), selector: parseLabels(page.get("labels")), since: span.since, until: span.until, where: where ? [where] : [] };
  }
  const groupBy = () => splitExpressions(page.get("by"));

  const counts = page.source(async (signal) => {
    const query = question(), { since, step } = span, by = groupBy(), sum = page.get("sum").trim();
    return { ...await call("EventService/AggregateEvents", { query, groupBy: by, sum, top: TOP, bucket: step && `${step}s` }, { signal }), by, summed: sum, since, step };
  }, (data) => (data?.partial ? 1000 : 0), FIELDS);

  const found = page.source(async (signal) => {
    const query = question();
    return groupBy().length ? {} : call("EventService/SearchEvents", { query, newestFirst: true, pageSize: 100, pageToken: cursor.token(query) }, { signal });
  }, 0, FIELDS);

  function search(event) {
    event.preventDefault();
    const href = linkWith({ ...typed, ...(value("range") != "custom" && { from: null, to: null }), page: null });
    spanFor = null;
    if (href == location.hash) page.sources.forEach((source) => source.reset());
    else go(href);
  }

  const control = (selector, name, props, ...children) => h(selector, {
    name, value: value(name), spellcheck: "false", autocomplete: "off", ...props, oninput: ({ target }) => ((typed[name] = target.value), page.draw()),
  }, children);

  const form = () => h("form.search", { role: "search", onsubmit: search },
    h("div.where",
      field("Condition (CEL)", control("input.mono", "where", { "data-filter": true, placeholder: 'verdict == "deny" && http.host.endsWith(".example.com")' })),
      h("button.primary", icon("search"), "Search")),
    h("div.more",
      field("Time", control("select", "range", {}, SPANS.map(([value, text]) => h("option", { value }, text)))),
      value("range") == "custom" && [
        field("From (UTC)", control("input", "from", { type: "datetime-local", step: 1, required: true })),
        field("To (UTC)", control("input", "to", { type: "datetime-local", step: 1 })),
      ],
      field("Sandbox", control("input", "sandbox", { placeholder: "Name or id" })),
      field("Labels", control("input", "labels", { placeholder: "team=web, env=ci" })),
      field("Group by", control("input.mono", "by", { placeholder: "kind, http.host" })),
      field("Add up", control("input.mono", "sum", { placeholder: "net.sent" }))),
    h("div.row.examples", h("span.dim", "Examples"), EXAMPLES.map(([name, query]) => h("a", { href: link(["events"], { ...query, range: range(), from: page.get("from"), to: page.get("to") }) }, name))));

  function events({ events, origins = [], nextPageToken }) {
    const names = new Map(origins.map(({ id, name }) => [id, name]));
    const columns = [
      { name: "Time (UTC)", cell: (e) => moment(e.time) },
      { name: "Kind", cell: (e) => h("button.link", { title: `Why event ${e.seq} happened`, onclick: () => explain(e.sandbox, e.seq, { name: names.get(e.sandbox) }) }, e.kind) },
      { name: "Verdict", cell: (e) => (e.verdict == "allow" ? h("span.dim", "allow") : verdict(e.verdict)) },
      { name: "Sandbox", cell: (e) => sandboxLink(e.sandbox, names.get(e.sandbox)) },
      { name: "What", kind: "fill", cell: (e) => oneLine(e.text) },
    ];
    return [
      events ? table({ label: "Events", columns, rows: events, key: (e) => `${e.sandbox} ${e.seq}` })
        : empty(nextPageToken ? "No event matches so far." : "No event matches.", nextPageToken ? "The hub has not read all logs yet: Older goes on." : range() != "all" && "A longer time may have some."),
      cursor.footer(found, nextPageToken),
    ];
  }

  function groups({ groups, by, summed, groupCount }) {
    if (!groups) return empty("No event matches.");
    const measure = (group) => Math.abs(summed ? group.sum ?? 0 : group.count), most = Math.max(1, ...groups.map(measure));
    // No condition matches an object that an event lacks, so a group with an empty key has no link.
    const narrowed = ({ keys }) => linkWith({
      by: null, sum: null, page: null,
      where: [page.get("where").trim() && `(${page.get("where").trim()})`, ...by.map((expression, i) => `string(${expression}) == ${celString(keys[i])}`)].filter(Boolean).join(" && "),
    });
    const columns = [
      ...by.map((name, i) => ({ name, cell: ({ keys }) => (keys[i] ? h("code", { title: keys[i] }, keys[i]) : h("span.dim", "none")) })),
      { name: "Share", kind: "fill", cell: (group) => meter(measure(group) / most) },
      summed && { name: `Sum of ${summed}`, kind: "n", cell: (group) => number(group.sum) },
      { name: "Events", kind: "n", cell: (group) => (group.keys.includes("") ? number(group.count) : h("a", { href: narrowed(group), title: "Show these events" }, number(group.count))) },
    ].filter(Boolean);
    return [
      pagedTable(page, { label: "Groups", columns, rows: groups, key: (group) => JSON.stringify(group.keys) }),
      groupCount > groups.length && h("p.note", `These are the largest ${groups.length} of ${plural(groupCount, "group")}.`),
    ];
  }

  return () => {
    if (typedOver != location.hash) [typed, typedOver] = [{}, location.hash];
    const { data } = counts, grouped = groupBy().length > 0;
    const total = data && [plural(data.total?.count, "event"), data.summed && `, in which ${data.summed} adds up to ${number(data.total?.sum)}`];
    return [
      heading(page.title, "Search what every sandbox has done. Choose an event to see why it happened."),
      card({}, form()),
      trouble(data),
      card({ title: grouped ? "Groups" : "Results", about: total },
        data?.step && columns({ label: "Matching events", start: firstStep(data, data.since), step: 1000 * data.step, series: [{ name: "events", tone: "accent", counts: addUp([data.total ?? {}], data) }] }),
        !grouped && counts.error && !found.error && h("p.notice.medium", { role: "status" }, `The events could not be counted: ${counts.error.message}`),
        grouped ? loaded(counts, (data) => data.by.length > 0 && groups(data)) : loaded(found, events)),
    ];
  };
}

/** @returns {{since?: string, until?: string, step?: number}} step is that of the chart, in seconds */
function timeSpan(range, from, to) {
  if (range != "custom") return range == "all" ? {} : steps(RANGES.get(range));
  const [since, until] = [millis(from + "Z"), to ? millis(to + "Z") : Date.now()];
  if (!(since < until)) throw new Error("the time range must have a start, and end after it");
  return { since: timestamp(since), until: timestamp(until), step: Math.ceil((until - since) / 60000) };
}
