// The inventory of names and addresses, and one of them with the sandboxes that went there.

import { call, may } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { aboutHost, timestamp } from "../lib/query.js";
import { link } from "../lib/router.js";
import { number, plural, size } from "../lib/text.js";
import { block } from "../ui/blocking.js";
import { icon } from "../ui/icons.js";
import { ago, card, choice, count, empty, facts, filter, heading, loaded, moment, tag } from "../ui/parts.js";
import { sandboxLink } from "../ui/sandboxes.js";
import { offset, PAGE_SIZE, pagedTable, pager, table } from "../ui/table.js";

const SHOWN = [["", "All destinations"], ["new", "New in the last day"], ["denied", "With a denial"]];
const ORDERS = [["last", "Last seen"], ["first", "First seen"], ["sandboxes", "Most sandboxes"], ["sent", "Most sent"], ["received", "Most received"], ["denied", "Most denied"]];

const TRAFFIC = [
  { name: "Allowed", kind: "n", cell: ({ traffic }) => count(traffic?.allowed) },
  { name: "Denied", kind: "n", cell: ({ traffic }) => count(traffic?.denied, "bad") },
  { name: "Sent", kind: "n", cell: ({ traffic }) => size(traffic?.sent) },
  { name: "Received", kind: "n", cell: ({ traffic }) => size(traffic?.received) },
  { name: "First seen", kind: "n", cell: ({ traffic }) => h("span.dim", ago(traffic?.firstSeen)) },
  { name: "Last seen", kind: "n", cell: ({ traffic }) => h("span.dim", ago(traffic?.lastSeen)) },
];

const hostLink = (host) => h("a", { href: link(["destinations", host]), title: host }, h("code", host));

const COLUMNS = [
  { name: "Destination", kind: "fill", cell: (d) => [d.blocked && [tag("blocked", "bad", "block"), " "], hostLink(d.host), d.related && h("code.dim.related", d.related.join(", "))] },
  { name: "Ports", cell: (d) => h("span.dim", d.ports?.join(", ")) },
  { name: "Sandboxes", kind: "n", cell: (d) => count(d.sandboxes) },
  ...TRAFFIC,
  { name: "Actions", kind: "actions", cell: (d) => may("operator") && !d.blocked && h("button.small", { "aria-label": `Block ${d.host}`, onclick: () => block(d.host) }, "Block") },
];

/** @type {import("../lib/page.js").Opener} */
export function open(page) {
  if (page.path[1]) return one(page, page.path[1]);
  page.title = "Destinations";
  const source = page.source((signal) => call("LoopService/ListDestinations", {
    contains: page.get("q").trim(), host: page.get("host"), order: page.get("order"), denied: page.get("show") == "denied",
    newSince: page.get("show") == "new" ? timestamp(Date.now() - 864e5) : undefined, limit: PAGE_SIZE, offset: offset(page),
  }, { signal }), 4000, ["q", "host", "order", "show", "page"]);

  return () => [
    heading(page.title, "Every name and address that a sandbox has contacted, or tried to. Bytes count once a connection has ended."),
    card({
      tools: [
        filter(page, "Filter by name or address"), choice(page, "show", "Show", SHOWN), choice(page, "order", "Order", ORDERS),
        page.get("host") && h("button", { onclick: () => page.set({ host: null }), title: "Remove this filter" }, h("code", page.get("host")), icon("close")),
      ],
    }, loaded(source, ({ destinations, total = 0, dropped }) => [
      destinations ? table({ label: "Destinations", columns: COLUMNS, rows: destinations, key: (d) => d.host })
        : empty(page.get("q") || page.get("show") || page.get("host") ? "No destination matches." : "No sandbox has tried to reach anything."),
      pager(page, offset(page), total),
      dropped && h("p.note", `The hub has let go ${plural(dropped, "destination")} for lack of room. They are still in the logs.`),
    ])),
  ];
}

function one(page, host) {
  page.title = host;
  const source = page.source(async (signal) => {
    const { destinations } = await call("LoopService/ListDestinations", { host }, { signal });
    return destinations?.find((d) => d.host == host) ?? null;
  }, 4000);
  const where = aboutHost(host);
  const columns = [{ name: "Sandbox", kind: "fill", cell: (v) => sandboxLink(v.sandbox, v.sandboxName, { tab: "destinations" }) }, ...TRAFFIC];

  return () => [
    heading([h("bdi", host), source.data?.blocked && tag("blocked", "bad", "block")], h("a", { href: link(["destinations"]) }, "All destinations"), [
      h("a.button", { href: link(["events"], { where, range: "all" }) }, icon("search"), "Events"),
      may("operator") && !source.data?.blocked && h("button.bad", { onclick: () => block(host) }, icon("block"), "Block"),
    ]),
    loaded(source, (d) => (!d ? card({}, empty("The inventory does not have this destination.")) : [
      card({ title: "Traffic" }, facts([
        ["Closed by", d.blocked], ["First seen", moment(d.traffic.firstSeen)], ["Last seen", moment(d.traffic.lastSeen)], ["Ports", d.ports?.join(", ")],
        ["Decisions", `${number(d.traffic.allowed)} allowed, ${number(d.traffic.denied)} denied`], ["Bytes", `${size(d.traffic.sent)} sent, ${size(d.traffic.received)} received`],
        ["Also known as", d.related?.map((other) => [hostLink(other), " "])],
      ])),
      card({ title: "Sandboxes", about: d.sandboxes > d.visitors?.length ? `the latest ${d.visitors.length} of ${number(d.sandboxes)}` : number(d.sandboxes) },
        pagedTable(page, { label: "Sandboxes", columns, rows: d.visitors ?? [], key: (v) => v.sandbox })),
    ])),
  ];
}
