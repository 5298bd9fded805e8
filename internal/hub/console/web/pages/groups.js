// The list of groups, and one of them with who talked to whom.

import { call, may } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { link } from "../lib/router.js";
import { command, number, plural, size } from "../lib/text.js";
import { confirmAction } from "../ui/dialog.js";
import { icon } from "../ui/icons.js";
import { eventsLink, network, portsOf, protocolOf } from "../ui/network.js";
import { ago, card, choice, count, empty, filter, heading, loaded, matching, oneLine, tag } from "../ui/parts.js";
import { findingTags, sandboxLink, stateTag, stateTags } from "../ui/sandboxes.js";
import { offset, PAGE_SIZE, pagedTable, pager, table } from "../ui/table.js";

const SHOWN = [["", "The newest of each name"], ["live", "Not ended"], ["all", "With earlier starts"]];
const EDGES = [["", "All edges"], ["denied", "Denied"], ["members", "Between members"], ["outside", "To outside hosts"], ["scope", "In scope"], ["beyond", "Not in scope"]];
const KEPT = new Map([["denied", (e) => e.verdict != "allow"], ["members", (e) => !e.outside], ["outside", (e) => e.outside], ["scope", (e) => e.inScope], ["beyond", (e) => !e.inScope]]);

const GROUPS = [
  { name: "Group", cell: (g) => h("a", { href: link(["groups", g.id]), title: g.id }, h("bdi", g.name)) },
  { name: "State", cell: (g) => [stateTag(g.state), g.restricted > 0 && [" ", tag(`${g.restricted} restricted`, "bad", "isolate")]] },
  { name: "Services", kind: "fill", cell: (g) => oneLine(g.services?.join(", ")) },
  { name: "Runs on", cell: (g) => (g.hosted ? "the hub" : h("bdi", g.node)) },
  { name: "Owner", cell: (g) => g.owner },
  { name: "Findings", kind: "n", cell: findingTags },
  { name: "Denials", kind: "n", cell: (g) => count(g.denials) },
  { name: "Started", kind: "n", cell: (g) => h("span.dim", ago(g.started)) },
];

const MEMBERS = [
  { name: "Member", cell: ({ service, sandbox }) => sandboxLink(sandbox.id, service) },
  { name: "State", cell: ({ sandbox }) => [stateTags(sandbox), sandbox.alarm && tag("log alarm", "critical", "finding")] },
  { name: "Image", cell: ({ sandbox }) => (sandbox.image ? h("code", sandbox.image) : h("span.dim", "none")) },
  { name: "Command", kind: "fill", cell: ({ sandbox }) => oneLine(command(sandbox.command)) },
  { name: "Findings", kind: "n", cell: ({ sandbox }) => h("a", { href: link(["findings"], { q: sandbox.id, show: "all" }) }, findingTags(sandbox)) },
  { name: "Denials", kind: "n", cell: ({ sandbox }) => count(sandbox.denials) },
];

const end = (name, programs = [], mark) => [h("b", h("bdi", name)), mark, h("code.cut.dim", { title: programs.join(", ") }, programs.map((path) => path.split("/").at(-1)).join(", "))];
const numeric = (name, key, show) => ({ name, kind: "n", sort: key, by: (e) => Number(e[key] ?? 0), cell: (e) => (e[key] ? show(e[key]) : h("span.dim", "0")) });

const TRAFFIC = [
  { name: "From", sort: "from", by: (e) => e.from, cell: (e) => end(e.from, e.fromPrograms) },
  { name: "To", sort: "to", by: (e) => e.to, cell: (e) => end(e.to, e.toPrograms, e.outside && [" ", h("span.tag.dashed", "outside")]) },
  { name: "Protocol", cell: protocolOf },
  { name: "Ports", kind: "fill", cell: (e) => [oneLine(portsOf(e)), e.openPorts && String(e.openPorts) != String(e.ports) && h("p.cut.dim", `open: ${e.openPorts.join(", ")}`)] },
  { name: "Verdict", sort: "verdict", by: (e) => e.verdict, cell: (e) => [e.verdict == "allow" ? tag("allowed", "good") : tag("denied", "bad", "block"), h("code.cut.dim", e.rules?.join(", "))] },
  { name: "Scope", cell: (e) => (e.inScope ? tag("in scope", "accent", "check") : h("span.dim", "no")) },
  numeric("Connections", "connections", number), numeric("Sent", "sent", size), numeric("Received", "received", size),
  { name: "Last", kind: "n", sort: "last", by: (e) => e.last, cell: (e) => h("span.dim", ago(e.last)) },
  { name: "Events", kind: "actions", cell: (e) => h("a", { href: eventsLink(e), "aria-label": `Events of ${e.from} to ${e.to}, ${protocolOf(e)}, ${e.verdict == "allow" ? "allowed" : "denied"}` }, "Events") },
];

/** @type {import("../lib/page.js").Opener} */
export function open(page) {
  if (page.path[1]) return one(page);
  page.title = "Groups";
  const source = page.source((signal) => call("GroupService/ListGroups", {
    contains: page.get("q"), live: page.get("show") == "live", earlier: page.get("show") == "all", offset: offset(page), limit: PAGE_SIZE,
  }, { signal }), 2000, ["q", "show", "page"]);

  return () => [
    heading(page.title, "Sandboxes that can reach one another by name, the newest first."),
    card({ tools: [filter(page, "Filter by name, service, owner or node"), choice(page, "show", "Show", SHOWN)] }, loaded(source, ({ groups, total = 0 }) => [
      groups ? table({ label: "Groups", columns: GROUPS, rows: groups, key: (g) => g.id })
        : page.get("q") || page.get("show") == "live" ? empty("No group matches.") : empty("No group has started yet.", ["Start one with ", h("code", "zariba group up"), "."]),
      pager(page, offset(page), total),
    ])),
  ];
}

function steering({ id, name, state, members = [] }) {
  const ask = (verb, body, method, done) => () => confirmAction({
    title: `${verb} ${name}?`, verb, body: h("p", body), grave: verb == "Freeze",
    run: () => call(`GroupService/${method}`, { group: id }, { patient: true }).then(() => `${done} ${name}`),
  });
  const restricted = members.some(({ sandbox }) => sandbox.restrictions?.some((word) => word != "sensitive"));
  return may("operator") && state != "ended" && [
    h("button", { onclick: ask("Freeze", "Each member and child loses its network, is halted, and stores its memory and files as evidence.", "FreezeGroup", "Froze") }, icon("freeze"), "Freeze"),
    restricted && h("button", { onclick: ask("Release", "Each member and child will run, and reach all that its policy allows, also one that a detection has restricted.", "ThawGroup", "Released") }, icon("release"), "Release"),
  ];
}

function one(page) {
  // A name passes to the next start of the group, and the page with it. An id stays with its start.
  const source = page.source(async (signal) => {
    const answer = await call("GroupService/GetGroupTraffic", { group: page.path[1] }, { signal });
    page.title = answer.group.name;
    return answer;
  }, (data) => (data?.group.state == "ended" ? 10000 : 2000));
  page.title = page.path[1];

  function view({ group, edges = [], leftOut }) {
    const rows = matching(edges.filter(KEPT.get(page.get("show")) ?? Boolean), page.get("q"), (e) => [e.from, e.to, protocolOf(e), e.ports, e.fromPrograms, e.toPrograms, e.rules]);
    return [
      heading([h("bdi", group.name), stateTag(group.state)],
        [`${plural(group.services?.length, "service")} on `, group.hosted ? "the hub" : h("bdi", group.node), ", started ", ago(group.started), ` by ${group.owner}`, group.expires && group.state != "ended" && [", expires ", ago(group.expires)]],
        [h("a.button", { href: link(["events"], { labels: `zariba.start=${group.id}`, range: "all" }) }, icon("search"), "All events"), steering(group)]),
      group.newer && h("p.notice", "A newer group has this name. ", h("a", { href: link(["groups", group.newer]) }, "Go to the newest")),
      card({ title: "Who talked to whom", about: "choose a line for its events", tools: edges.length > 0 && [filter(page, "Filter by member, host, port or program"), choice(page, "show", "Show", EDGES)] }, network(group, rows)),
      card({ title: "Edges", about: "bytes count once a connection has ended" },
        rows.length ? pagedTable(page, { label: "Edges", columns: TRAFFIC, rows, key: (e) => e.sandbox + e.where }) : empty(edges.length ? "No edge matches." : "No member has tried to reach anything."),
        leftOut > 0 && h("p.note", `${plural(leftOut, "connection is", "connections are")} left out for lack of room. The logs have them.`)),
      card({ title: "Members", about: number(group.members?.length) }, table({ label: "Members", columns: MEMBERS, rows: group.members ?? [], key: ({ sandbox }) => sandbox.id })),
    ];
  }

  return () => [!source.data && source.error && heading(h("bdi", page.title), h("a", { href: link(["groups"]) }, "All groups")), loaded(source, view)];
}
