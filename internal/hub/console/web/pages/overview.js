// The fleet at a glance.

import { call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { addUp, firstStep, rangeOption, RANGES, steps } from "../lib/query.js";
import { link } from "../lib/router.js";
import { compact, number, plural } from "../lib/text.js";
import { waitingIn } from "../ui/attention.js";
import { bars, columns } from "../ui/charts.js";
import { card, choice, empty, figure, heading, loaded, SEVERITIES, severity, tag } from "../ui/parts.js";
import { sandboxTable, stateTag, stateTone } from "../ui/sandboxes.js";
import { trouble } from "../ui/trouble.js";

const LIVE = ["running", "starting", "paused", "frozen", "unreachable"];
const DENIED = 'verdict == "deny"';

const sum = (counts) => counts.reduce((a, b) => a + b, 0);

/** @type {import("../lib/page.js").Opener} */
export function open(page) {
  page.title = "Overview";
  const range = () => (RANGES.has(page.get("range")) ? page.get("range") : "1h");
  const activity = page.source((signal) => count(RANGES.get(range()), signal), 5000, ["range"]);
  const fleet = page.source((signal) => call("FleetService/ListSandboxes", { state: "restricted", limit: 1 }, { signal }), 2000);
  const top = page.source(topDestinations, 5000);
  const list = sandboxTable(page, "Sandboxes");

  const chart = (title, where, series) => card(
    { title, about: activity.data && number(sum(series(activity.data).flatMap(({ counts }) => counts))), tools: h("a", { href: link(["events"], { where, range: range() }), "aria-label": `Search ${title}` }, "Search") },
    loaded(activity, (data) => columns({ label: title, start: data.start, step: data.step, series: series(data) })));

  return () => [
    heading("Overview", null, choice(page, "range", "Time range of the charts", ["1h", "5m", "15m", "6h", "24h", "7d"].map(rangeOption))),
    figures(page.attention, fleet.data, activity.data, range()),
    trouble(activity.data?.answer),
    h("div.thirds",
      chart("Events", "", (data) => [{ name: "events", tone: "accent", counts: data.events }]),
      chart("Denials", DENIED, (data) => [{ name: "denied", tone: "bad", counts: data.denials }]),
      chart("Findings in sandboxes", 'kind == "finding"', (data) => data.findings)),
    h("div.thirds",
      card({ title: "States" }, loaded(fleet, states)),
      card({ title: "Top destinations", about: "by sandboxes", tools: h("a", { href: link(["destinations"]), "aria-label": "All destinations" }, "All") }, loaded(top, destinations)),
      card({ title: "Open findings", about: "by severity" }, loaded(page.attention.findings, severities))),
    list(),
  ];
}

/** One question gives all three charts. */
async function count(seconds, signal) {
  const { since, step } = steps(seconds);
  const answer = await call("EventService/AggregateEvents", { query: { since }, groupBy: [DENIED, "finding.severity"], bucket: `${step}s` }, { signal });
  const of = (chosen) => addUp((answer.groups ?? []).filter(({ keys }) => chosen(...keys)), answer);
  return {
    answer, start: firstStep(answer, since), step: 1000 * step,
    events: of(() => true),
    denials: of((denied) => denied == "true"),
    findings: SEVERITIES.map((name) => ({ name, tone: name, counts: of((_, severity) => severity == name) })),
  };
}

/** An address that a name led to would only repeat that name. */
async function topDestinations(signal) {
  const { destinations = [] } = await call("LoopService/ListDestinations", { order: "sandboxes", limit: 50 }, { signal });
  return destinations.filter(({ host, related }) => !(related && /^[\d.]+$|:/.test(host))).slice(0, 5);
}

/** A figure that is not known is a dash, never a zero. */
function figures({ findings, approvals, blocks }, fleet, activity, range) {
  const known = (data, text) => (data ? text : "–");
  const of = (state) => fleet?.states?.[state] ?? 0;
  const open = findings.data?.open ?? {}, gravest = SEVERITIES.find((name) => open[name]);
  const waiting = approvals.data && waitingIn(approvals.data), proposed = blocks.data?.proposals?.length;
  return h("div.figures",
    figure("Live sandboxes", known(fleet, number(sum(LIVE.map(of)))), {
      href: link(["sandboxes"], { state: "live" }), note: fleet && (of("unreachable") ? `${number(of("unreachable"))} unreachable` : `of ${number(sum(Object.values(fleet.states ?? {})))} on record`),
    }),
    figure("Restricted", known(fleet, number(fleet?.total)), { href: link(["sandboxes"], { state: "restricted" }), tone: fleet?.total > 0 && "bad", note: fleet && `${number(of("frozen"))} frozen` }),
    figure("Open findings", known(findings.data, number(sum(Object.values(open)))), { href: link(["findings"]), tone: gravest, note: gravest ? `${number(open[gravest])} ${gravest}` : findings.data && "none to look at" }),
    figure("Approvals", known(approvals.data, number(waiting)), { href: link(["approvals"]), tone: waiting > 0 && "medium", note: "waiting for an answer" }),
    figure("Denials", known(activity, activity && compact(sum(activity.denials))), { href: link(["events"], { where: DENIED, range }), note: rangeOption(range)[1].toLowerCase() }),
    figure("Blocks", known(blocks.data, number(blocks.data?.blocks?.length)), { href: link(["blocks"]), note: proposed ? `${plural(proposed, "proposal")} to decide` : "in force" }));
}

function states({ states = {} }) {
  const shown = [...LIVE.filter((state) => states[state]), ...Object.keys(states).filter((state) => !LIVE.includes(state)).sort()];
  return !shown.length ? empty("No sandboxes.") : bars(shown.map((state) => ({
    key: state, name: h("a", { href: link(["sandboxes"], { state }) }, stateTag(state)), value: states[state], tone: stateTone(state),
  })));
}

const severities = ({ open = {} }) => bars(SEVERITIES.map((name) => ({
  key: name, name: h("a", { href: link(["findings"], { severity: name }) }, severity(name)), value: open[name] ?? 0, tone: name,
})));

const destinations = (top) => (!top.length ? empty("None has been contacted.") : bars(top.map(({ host, sandboxes = 0, traffic, blocked }) => {
  const closed = blocked ? "blocked" : !traffic?.allowed && "denied";
  return { key: host, name: [h("a", { href: link(["destinations", host]), title: host }, h("code", host)), closed && tag(closed, "bad")], value: sandboxes, tone: closed ? "bad" : "accent" };
})));
