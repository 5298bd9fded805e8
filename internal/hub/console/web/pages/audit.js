// Who changed what.

import { call, may } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { Cursor } from "../ui/cursor.js";
import { card, empty, filter, heading, loaded, matching, moment, tag } from "../ui/parts.js";
import { sandboxLink } from "../ui/sandboxes.js";
import { table } from "../ui/table.js";

const LIMIT = 200;

function outcome({ outcome }) {
  if (outcome == "ok") return tag("ok", "good", "check");
  return outcome == "begun" ? tag("begun", "medium", "clock") : tag("failed", "bad", "close");
}

const COLUMNS = [
  { name: "Time (UTC)", cell: (e) => moment(e.time) },
  { name: "Who", cell: (e) => h("b", e.actor) },
  { name: "Action", cell: (e) => e.action },
  { name: "Outcome", cell: outcome },
  { name: "Sandbox", cell: (e) => e.sandbox && sandboxLink(e.sandbox) },
  { name: "Request", kind: "wrap", cell: (e) => [e.detail != "{}" && h("code", e.detail), !["ok", "begun"].includes(e.outcome) && h("p.dim", h("bdi", e.outcome))] },
  { name: "From", cell: (e) => h("code.dim", e.peer) },
];

/** @type {import("../lib/page.js").Opener} */
export function open(page) {
  page.title = "Audit";
  const head = heading(page.title, "Every change in this tenant, by people, programs and the hub itself.");
  if (!may("admin")) return () => [head, card({}, empty("Only an administrator can read the audit trail."))];
  const cursor = new Cursor();
  const source = page.source((signal) => call("AccessService/ListAudit", { before: cursor.token(), limit: LIMIT }, { signal }), 4000);

  return () => [head, card({ tools: filter(page, `Filter this page of ${LIMIT}`) }, loaded(source, ({ entries = [] }) => {
    const rows = matching(entries, page.get("q"), (e) => [e.actor, e.action, e.outcome, e.sandbox, e.detail, e.peer]);
    return [
      rows.length ? table({ label: "Audit trail", columns: COLUMNS, rows, key: (e) => e.id }) : empty(entries.length ? "No entry on this page matches." : "There are no entries."),
      cursor.footer(source, entries.length == LIMIT && entries.at(-1).id),
    ];
  }))];
}
