// What is closed for the whole fleet, and the halt of all sandboxes.

import { call, caller, may } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { link } from "../lib/router.js";
import { number, plural } from "../lib/text.js";
import { block, delivered, unblock } from "../ui/blocking.js";
import { confirmAction } from "../ui/dialog.js";
import { icon } from "../ui/icons.js";
import { ago, card, empty, field, filter, heading, loaded, matching, tag } from "../ui/parts.js";
import { pagedTable, table } from "../ui/table.js";

const button = (verb, { target }, onclick) => h("button.small", { "aria-label": `${verb} ${target}`, onclick }, verb);

const TARGET = { name: "Destination", sort: "target", by: (b) => b.target, cell: (b) => h("a", { href: link(["destinations"], { host: b.target }) }, h("code", b.target)) };
const REASON = { name: "Reason", kind: "wrap", cell: (b) => [h("bdi", b.reason), b.finding && [" · ", h("a", { href: link(["findings"], { id: b.finding, show: "all" }) }, "Finding")]] };

const BLOCKS = [
  TARGET, REASON,
  { name: "By", cell: (b) => [b.by, b.automatic && [" ", tag("automatic")], b.allTenants && [" ", tag("all tenants", "accent")]] },
  { name: "Since", kind: "n", cell: (b) => ago(b.created) },
  { name: "Expires", kind: "n", cell: (b) => ago(b.expires) ?? "never" },
  { name: "Actions", kind: "actions", cell: (b) => may("operator") && (caller.root || !b.allTenants) && button("Unblock", b, () => unblock(b)) },
];

const PROPOSALS = [
  TARGET, { ...REASON, cell: (b) => [REASON.cell(b), h("p.dim", "Held back: ", h("bdi", b.held))] },
  { name: "Since", kind: "n", cell: (b) => ago(b.created) },
  { name: "Actions", kind: "actions", cell: (b) => may("operator") && [button("Block", b, () => block(b.target, b.reason)), button("Reject", b, () => unblock(b, true))] },
];

const LISTS = [
  { name: "Name", cell: (l) => h("b", l.name) },
  { name: "Source", cell: (l) => l.source },
  { name: "State", kind: "wrap", cell: (l) => (l.error ? [tag("not refreshed", "medium"), " ", h("bdi", l.error)] : [tag("in force", "good"), l.skipped && ` ${plural(l.skipped, "line")} not understood`]) },
  { name: "Entries", kind: "n", cell: (l) => number(l.entries) },
  { name: "Changed", kind: "n", cell: (l) => ago(l.changed) },
];

/** @type {import("../lib/page.js").Opener} */
export function open(page) {
  page.title = "Blocks";
  const source = page.attention.blocks;
  const lists = page.source((signal) => call("LoopService/ListBlocklists", {}, { signal }), 10000);
  const key = (b) => `${b.target} ${b.allTenants}`;

  function inForce({ blocks }) {
    if (!blocks) return empty("Nothing is blocked for the fleet.", "Each sandbox's own policy still applies.");
    const rows = matching(blocks, page.get("q"), (b) => [b.target, b.reason, b.by]);
    return rows.length ? pagedTable(page, { label: "Blocks", columns: BLOCKS, rows, key }) : empty("No block matches.");
  }

  return () => [
    heading(page.title, "Destinations that are closed for every sandbox, whatever its policy allows.", may("operator") && [
      !source.data?.halt && h("button.bad", { onclick: halt }, icon("stop"), "Halt all sandboxes"),
      h("button.primary", { onclick: () => block() }, icon("block"), "Block a destination"),
    ]),
    source.data?.proposals && card({ title: "Proposals", about: "not in force until a person agrees" }, table({ label: "Proposals", columns: PROPOSALS, rows: source.data.proposals, key })),
    card({ title: "In force", tools: filter(page, "Filter blocks") }, loaded(source, inForce)),
    card({ title: "Blocklists" }, loaded(lists, ({ blocklists }) =>
      (blocklists ? table({ label: "Blocklists", columns: LISTS, rows: blocklists, key: (l) => `${l.source} ${l.name}` }) : empty("No blocklist is loaded.")))),
  ];
}

function halt() {
  confirmAction({
    title: `Halt all sandboxes of ${caller.tenant}?`, verb: "Halt", grave: true,
    body: [
      h("p", "Every sandbox is ended, and its work in memory is lost. None can start until an administrator lifts the halt."),
      field("Reason", h("input", { name: "reason", required: true, maxlength: 500 })),
      field(["To confirm, type ", caller.tenant], h("input", { name: "tenant", required: true, autocomplete: "off" })),
    ],
    async run({ reason, tenant }) {
      if (tenant.trim() != caller.tenant) throw new Error(`nothing was halted, as the tenant's name is ${caller.tenant}`);
      return delivered("Halted", (await call("LoopService/Halt", { reason })).delivery);
    },
  });
}
