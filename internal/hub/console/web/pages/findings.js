// Findings from all sandboxes, from the detections across them, and the hub's alarms.

import { call, may } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { link } from "../lib/router.js";
import { number, plural } from "../lib/text.js";
import { block } from "../ui/blocking.js";
import { Cursor } from "../ui/cursor.js";
import { announce, confirmAction, modal, sheetHead } from "../ui/dialog.js";
import { icon } from "../ui/icons.js";
import { ago, card, choice, empty, facts, field, filter, gravity, heading, loaded, moment, response, SEVERITIES, severity, tag } from "../ui/parts.js";
import { sandboxLink } from "../ui/sandboxes.js";
import { PAGE_SIZE, table } from "../ui/table.js";
import { explain } from "../ui/why.js";

/** @typedef {Record<string, any>} Finding as in loop.proto */

const SHOWN = [["open", "Open"], ["expected", "Expected"], ["all", "All findings"]];
const MILDEST = [["", "Any severity"], ...SEVERITIES.slice(0, -1).map((name, i) => [name, name[0].toUpperCase() + name.slice(1) + (i ? " and above" : "")])];

/** @type {import("../lib/page.js").Opener} */
export function open(page) {
  page.title = "Findings";
  const cursor = new Cursor();
  const source = page.source((signal) => {
    const filters = { severity: page.get("severity"), contains: page.get("q").trim(), id: page.get("id"), open: !["all", "expected"].includes(page.get("show")), expected: page.get("show") == "expected" };
    return call("LoopService/ListFindings", { ...filters, limit: PAGE_SIZE, page: cursor.token(filters) }, { signal });
  }, 2000, ["severity", "q", "id", "show"]);

  function list({ findings, nextPage, total, dropped }) {
    const filtered = page.get("severity") || page.get("q") || page.get("id") || page.get("show") == "expected";
    return [
      findings ? table({ label: "Findings", columns: COLUMNS, rows: findings, key: (f) => f.id })
        : empty(filtered ? "No finding matches." : page.get("show") == "all" ? "No detection has fired." : "No finding is open."),
      cursor.footer(source, nextPage, plural(total, "finding")),
      dropped && h("p.note", `The hub has let go ${plural(dropped, "finding")} for lack of room. Those of sandboxes are still in their logs.`),
    ];
  }

  return () => {
    const counts = source.data?.open ?? {}, open = source.data?.findings?.filter((f) => !f.acknowledged && !f.expected) ?? [];
    return [
      heading(page.title, "What detections have raised in each sandbox and across the fleet.", [
        SEVERITIES.map((name) => counts[name] && severity(name, `${number(counts[name])} ${name}`)),
        source.data?.expected > 0 && h("a.tag.dashed", { href: link(["findings"], { show: "expected" }) }, `${number(source.data.expected)} expected`),
        may("operator") && open.length > 1 && h("button", { onclick: () => acknowledge(open) }, icon("check"), `Acknowledge these ${open.length}`),
      ]),
      card({
        tools: [
          filter(page, "Filter by rule, message, host or sandbox"), choice(page, "severity", "Severity", MILDEST), choice(page, "show", "Show", SHOWN),
          page.get("id") && h("button", { onclick: () => page.set({ id: null }), title: "Remove this filter" }, "One finding", icon("close")),
        ],
      }, loaded(source, list)),
    ];
  };
}

/** @type {import("../ui/table.js").Column<Finding>[]} */
const COLUMNS = [
  { name: "Severity", cell: gravity },
  { name: "Rule", cell: (f) => [h("button.link", { onclick: () => show(f) }, h("bdi", f.rule)), f.source != "sandbox" && [" ", tag(f.source, "accent")]] },
  { name: "Message", kind: "wrap", cell: (f) => [h("bdi.clamped", f.message), f.fleetResponses?.map((words) => h("p.cut.dim", { title: words }, "The hub: ", h("bdi", words)))] },
  { name: "Sandbox", cell: (f) => (f.sandboxes?.length > 1 ? plural(f.sandboxes.length, "sandbox") : f.sandboxes && sandboxLink(f.sandboxes[0], f.sandboxName)) },
  { name: "Response", cell: (f) => (f.expected ? h("span.dim", "none: in scope") : response(f.response)) },
  { name: "Raised", kind: "n", cell: (f) => h("span.dim", ago(f.time)) },
  {
    name: "Actions", kind: "actions",
    cell: (f) => (f.acknowledged ? h("span.dim", { title: f.note }, `Seen by ${f.acknowledgedBy}`)
      : may("operator") && !f.expected && h("button.small", { "aria-label": `Acknowledge ${f.rule}`, onclick: () => acknowledge([f]) }, "Acknowledge")),
  },
];

/** @param {Finding} f */
function show(f) {
  const then = (close, action) => () => (close(), action());
  const about = (close) => [
    h("p", h("bdi", f.message)),
    facts([
      ["Raised (UTC)", moment(f.time)],
      ["Sandboxes", f.sandboxes?.length > 1 && f.sandboxes.map((id) => [sandboxLink(id), " "])],
      ["Sandbox", f.sandboxes?.length == 1 && sandboxLink(f.sandboxes[0], f.sandboxName)],
      ["Scope", f.expected && "Its sandbox is meant to test this target, so nothing is done about it."],
      ["Member", f.peer && h("code", f.host)],
      ["Destination", f.host && !f.peer && h("a", { href: link(["destinations", f.host]) }, h("code", f.host))],
      ["Program", f.binary && h("code", f.binary)],
      ["ATT&CK", f.attack], ["Submitted by", f.submittedBy], ["Certainty", f.heuristic && "The rule guesses, and is wrong at times."],
      ["Response", response(f.response)], ["In the fleet", f.fleetResponses?.map((words) => h("p", h("bdi", words)))],
      ["Acknowledged", f.acknowledged && [ago(f.acknowledged), ` by ${f.acknowledgedBy}`, f.note && [": ", h("bdi", f.note)]]],
    ]),
    may("operator") && !f.expected && h("div.row",
      f.acknowledged ? h("button", { onclick: then(close, () => reopen(f)) }, "Open again") : h("button", { onclick: then(close, () => acknowledge([f])) }, icon("check"), "Acknowledge"),
      f.host && !f.peer && h("button.bad", { onclick: then(close, () => block(f.host, `finding ${f.rule}`)) }, icon("block"), "Block the destination")),
  ];
  const title = [gravity(f), " ", h("bdi", f.rule)];
  if (f.seq) explain(f.sandboxes[0], f.seq, { title, about, name: f.sandboxName });
  else modal("sheet", (dialog) => [sheetHead(dialog, title), h("div.stack", about(dialog.close))]);
}

/** @param {Finding[]} findings */
function acknowledge(findings) {
  const what = findings.length == 1 ? findings[0].rule : plural(findings.length, "finding");
  confirmAction({
    title: `Acknowledge ${what}?`, verb: "Acknowledge",
    body: [h("p", "This records that you have seen it. It lifts no restriction."), field("Note", h("input", { name: "note", maxlength: 500 }), "Optional.")],
    async run({ note }) {
      await call("LoopService/AcknowledgeFindings", { ids: findings.map((f) => f.id), note });
      return `Acknowledged ${what}`;
    },
  });
}

/** @param {Finding} f */
async function reopen(f) {
  await call("LoopService/AcknowledgeFindings", { ids: [f.id], reopen: true }).then(() => announce(`${f.rule} is open again`), (error) => announce(error.message, "bad"));
  dispatchEvent(new Event("acted"));
}
