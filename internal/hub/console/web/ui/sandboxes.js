// A sandbox's name and state, and the table of sandboxes. The hub filters, sorts and pages it, so its cost does not grow with the fleet.

import { call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { link } from "../lib/router.js";
import { command, number, plural } from "../lib/text.js";
import { ago, card, choice, count, empty, filter, labels, loaded, oneLine, severity, tag } from "./parts.js";
import { offset, PAGE_SIZE, pager, table } from "./table.js";

/** @typedef {import("../lib/page.js").Page} Page */
/** @typedef {Record<string, any>} Sandbox as in fleet.proto */

/** Tones and icons. What is not here is an outcome, and plain. */
const STATES = new Map([
  ["starting", ["accent", "clock"]], ["running", ["good", "play"]], ["paused", ["medium", "pause"]], ["frozen", ["bad", "freeze"]],
  ["unreachable", ["medium", "offline"]], ["isolated", ["bad", "isolate"]], ["blocked", ["high", "block"]], ["sensitive", ["medium", "isolate"]],
  ["degraded", ["medium", "finding"]], ["detection", ["bad", "stop"]], ["failed", ["medium", "stop"]], ["warden-lost", ["medium", "stop"]],
]);
const OUTCOMES = new Map([["detection", "killed"], ["limit", "hit a limit"], ["warden-lost", "warden lost"],
  ["budget-tokens", "budget: tokens"], ["budget-egress", "budget: egress"], ["budget-time", "budget: time"], ["budget-sandboxes", "budget: sandboxes"]]);

export const stateTone = (/** @type {string} */ state) => STATES.get(state)?.[0] ?? "plain";

export const stateTag = (/** @type {string} */ state) => tag(OUTCOMES.get(state) ?? state, ...(STATES.get(state) ?? ["plain", "stop"]));

/** Its state, with what restricts it. @param {Sandbox} box */
export const stateTags = (box) => [...new Set([box.state, ...(box.restrictions ?? [])])].map((state) => [stateTag(state), " "]);

/** @param {string} id @param {string} [name] @param {Record<string, string|number>} [query] */
export const sandboxLink = (id, name, query) => h("a", { href: link(["sandboxes", id], query), title: name && id }, name ? h("bdi", name) : h("code", id));

/** The findings of a sandbox or a group. */
export const findingTags = ({ gravest, findings, expectedFindings }) => [
  expectedFindings && [h("span.tag.dashed", `${number(expectedFindings)} expected`), " "], gravest ? severity(gravest, `${gravest} · ${number(findings)}`) : !expectedFindings && count(findings),
];

/** @type {import("./table.js").Column<Sandbox>[]} */
const COLUMNS = [
  { name: "Sandbox", sort: "name", cell: (box) => sandboxLink(box.id, box.name) },
  { name: "State", sort: "state", cell: (box) => [stateTags(box), box.alarm && tag("log alarm", "critical", "finding")] },
  { name: "Command", kind: "fill", cell: (box) => oneLine(command(box.command)) },
  { name: "Labels", cell: (box) => labels(box.labels) },
  { name: "Owner", sort: "owner", cell: (box) => box.identity?.owner },
  { name: "Findings", kind: "n", sort: "findings", cell: findingTags },
  { name: "Denials", kind: "n", sort: "denials", cell: (box) => count(box.denials) },
  { name: "Events", kind: "n", sort: "events", cell: (box) => count(box.events) },
  { name: "Started", kind: "n", sort: "started", cell: (box) => h("span.dim", ago(box.started)) },
];

const SHOWN = [["", "All states"], ["live", "Not ended"], ["restricted", "Restricted"], ["ended", "Ended"],
  ...["starting", "running", "paused", "frozen", "unreachable", "exited", "stopped", "detection", "limit", "budget-tokens", "budget-egress", "budget-time", "budget-sandboxes", "failed", "parent-ended", "warden-lost"]
    .map((state) => [state, (OUTCOMES.get(state) ?? state).replace(/^./, (letter) => letter.toUpperCase())])];

/** @param {Page} page @param {string} [title] */
export function sandboxTable(page, title) {
  const source = page.source((signal) => call("FleetService/ListSandboxes", {
    contains: page.get("q"), state: page.get("state"), order: page.get("sort"), offset: offset(page), limit: PAGE_SIZE,
  }, { signal }), 2000, ["q", "state", "sort", "page"]);

  const list = ({ sandboxes = [], total = 0 }) => (total == 0 && !page.get("q") && !page.get("state")
    ? empty("No sandbox has enrolled yet.", ["Set ", h("code", "ZARIBA_HUB"), " and ", h("code", "ZARIBA_TOKEN"), ", and start one with ", h("code", "zariba run"), "."])
    : [sandboxes.length ? table({ label: "Sandboxes", columns: COLUMNS, rows: sandboxes, key: (box) => box.id, page }) : empty("No sandbox matches."), pager(page, offset(page), total)]);

  return () => {
    const total = source.data && plural(source.data.total, "sandbox");
    return card({ title, about: source.data && number(source.data.total), tools: [filter(page, "Filter by name, label, owner or command"), choice(page, "state", "State", SHOWN), !title && h("span.dim", total)] }, loaded(source, list));
  };
}
