// One policy: its text, its history, what each version changed, and roll-back.

import { call, caller, may } from "../lib/api.js";
import { parseUnified } from "../lib/diff.js";
import { h } from "../lib/dom.js";
import { link, linkWith } from "../lib/router.js";
import { decodeBytes } from "../lib/text.js";
import { announce, confirmAction } from "../ui/dialog.js";
import { differences, listing } from "../ui/listing.js";
import { ago, card, choice, empty, facts, field, heading, loaded, moment, tabs, tag } from "../ui/parts.js";
import { audience, isBaseline, rolledOut } from "../ui/rollout.js";
import { acknowledgements } from "./policies.js";

const HISTORY = 1000;

/** Whether the caller can change a policy. @param {string} name */
export const mayChange = (name) => may("admin") && (caller.root || name != "organisation");

/** @type {import("../lib/page.js").Opener} */
export function open(page) {
  const name = (page.title = page.path[1]);
  const history = page.source(async (signal) => (await call("PolicyService/ListPolicyVersions", { name, limit: HISTORY }, { signal })).versions ?? [], 4000);
  const status = acknowledgements(page, name);

  // Without a version in the address, the page follows the newest.
  const shown = page.source(async (signal) => {
    const { version, source } = await call("PolicyService/GetPolicy", { name, version: parseInt(page.get("version")) || 0 }, { signal });
    const from = parseInt(page.get("from")) || version.version - 1;
    const { diff } = from > 0 && page.get("tab") == "changes" ? await call("PolicyService/DiffPolicy", { name, from, to: version.version }, { signal }) : {};
    return { version, source, from, diff };
  }, () => (page.get("version") ? 0 : 4000), ["version", "from", "tab"]);

  const text = ({ version: v, source }) => [
    card({ title: `Version ${v.version}` }, facts([
      ["For", !v.removed && audience(v)], ["Priority", !v.removed && !isBaseline(name) && String(v.priority ?? 0)],
      ["If it cannot apply", !v.removed && (v.whenStale == "WHEN_STALE_KEEP" ? "A running sandbox takes what it can, and runs on" : "A running sandbox is isolated")],
      ["Rego bundles", v.bundles?.join(", ")], ["Saved (UTC)", [moment(v.created), ` by ${v.author}`]], ["Note", v.note && h("bdi", v.note)], ["Digest", v.digest && h("code", v.digest)],
    ])),
    v.removed ? card({}, empty("This version removes the policy.")) : card({ title: "Policy" }, listing(decodeBytes(source?.policy))),
    Object.entries(source?.files ?? {}).sort().map(([path, content]) => card({ title: path }, listing(decodeBytes(content)))),
  ];

  function changes({ version: v, from, diff }) {
    if (!from) return card({}, empty("This is the first version."));
    const others = (history.data ?? []).map(({ version }) => version).filter((n) => n != v.version).sort((a, b) => (b == v.version - 1) - (a == v.version - 1));
    return card({ title: `From version ${from} to ${v.version}`, tools: others.length > 1 && choice(page, "from", "Compare with", others.map((n) => [String(n), `From version ${n}`])) },
      diff ? differences(parseUnified(diff)) : empty("They say the same."));
  }

  const versions = (all) => [h("ol.history", all.map((v, i) => h("li", { key: v.version, "data-row": true },
    h("a", { href: linkWith({ version: i ? v.version : null, from: null }), "aria-current": v.version == shown.data?.version.version && "true" },
      h("span.row", h("b", `Version ${v.version}`), v.removed ? tag("removed") : i == 0 && tag("in force", "good"), v.copyOf && tag(`as ${v.copyOf}`)),
      v.note && h("bdi.clamped", v.note),
      h("span.dim", `${v.author} · `, ago(v.created)))))), all.length == HISTORY && h("p.note", `These are the newest ${HISTORY}.`)];

  return () => {
    const newest = history.data?.[0], v = shown.data?.version, tab = page.get("tab", "text");
    return [
      heading([name, v && newest && (v.version != newest.version ? tag(`version ${v.version} of ${newest.version}`, "medium") : tag(v.removed ? "removed" : `version ${v.version}`))],
        h("a", { href: link(["policies"]) }, "All policies"),
        mayChange(name) && newest && [
          v && v.version < newest.version && !v.removed && h("button", { onclick: () => rollBack(page, name, v.version, newest.version) }, `Roll back to version ${v.version}`),
          !newest.removed && [h("button.bad", { onclick: () => remove(name) }, "Remove"), h("a.button.primary", { href: link(["edit-policy", name]) }, "Edit")],
        ]),
      h("div.beside",
        h("div.stack",
          tabs(tab, [["text", "Text"], ["changes", "Changes"], ["sandboxes", "Acknowledgements"]]),
          tab == "sandboxes" ? status() : loaded(shown, tab == "changes" ? (data) => !shown.outdated && changes(data) : text)),
        card({ title: "History" }, loaded(history, versions))),
    ];
  };
}

const NOTE = field("Note", h("input", { name: "note", maxlength: 1000 }), "Optional. It goes into the history.");

async function rollBack(page, name, version, newest) {
  const { diff, error } = await call("PolicyService/DiffPolicy", { name, from: newest, to: version }).catch((error) => ({ error }));
  if (error) return announce(error.message, "bad");
  confirmAction({
    title: `Roll ${name} back to version ${version}?`, verb: "Roll back", wide: true,
    body: [h("p", "A copy of it becomes the newest version, and is put in force in the sandboxes that run."), diff ? differences(parseUnified(diff)) : h("p", "It says the same as the newest."), NOTE],
    async run({ note }) {
      const answer = await call("PolicyService/RollBackPolicy", { name, version, note });
      page.set({ version: null, from: null });
      return rolledOut(`Version ${answer.version.version} of ${name} is in force`, answer);
    },
  });
}

function remove(name) {
  confirmAction({
    title: `Remove ${name}?`, verb: "Remove", grave: true,
    body: [h("p", "Its rules no longer bind any sandbox, its denials included. Its history stays, and a roll-back brings it back."), NOTE],
    run: async ({ note }) => rolledOut(`Removed ${name}`, await call("PolicyService/RemovePolicy", { name, note })),
  });
}
