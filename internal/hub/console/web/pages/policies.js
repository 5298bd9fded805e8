// The hub's policies, and which versions the sandboxes have acknowledged.

import { call, may } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { link } from "../lib/router.js";
import { icon } from "../ui/icons.js";
import { ago, card, empty, filter, heading, loaded, matching, tag } from "../ui/parts.js";
import { audience, isBaseline, policyState, rolloutTags, versionLinks } from "../ui/rollout.js";
import { sandboxLink } from "../ui/sandboxes.js";
import { pagedTable, table } from "../ui/table.js";

const POLICIES = [
  { name: "Policy", cell: ({ version: v }) => [h("a", { href: link(["policies", v.name]) }, v.name), " ", v.removed ? tag("removed") : isBaseline(v.name) && tag("binds those below", "accent")] },
  { name: "Version", kind: "n", cell: ({ version: v }) => v.version },
  { name: "For", cell: ({ version: v }) => !v.removed && audience(v) },
  { name: "Sandboxes", cell: ({ rollout }) => rolloutTags(rollout) },
  { name: "Last change", kind: "fill", cell: ({ version: v }) => h("bdi", v.note) },
  { name: "By", cell: ({ version: v }) => v.author },
  { name: "When", kind: "n", cell: ({ version: v }) => h("span.dim", ago(v.created)) },
];

const BUNDLES = [
  { name: "Bundle", cell: (b) => h("b", b.name) },
  { name: "Revision", cell: (b) => (b.revision ? h("code", b.revision) : tag("none yet", "bad")) },
  { name: "State", kind: "wrap", cell: (b) => (b.error ? [tag("failing", "medium"), " ", h("bdi", b.error)] : tag("current", "good", "check")) },
  { name: "Confirmed", kind: "n", cell: (b) => ago(b.confirmed) },
];

const applied = (s) => s.state == "POLICY_STATE_APPLIED";

const STATUS = [
  { name: "Sandbox", sort: "name", by: (s) => s.name ?? s.sandbox, cell: (s) => sandboxLink(s.sandbox, s.name) },
  { name: "State", sort: "state", by: (s) => s.state, cell: (s) => (applied(s) && !s.wanted ? tag("own policy only") : policyState(s.state)) },
  { name: "Has acknowledged", cell: (s) => (s.acknowledged ? versionLinks(s.acknowledged) : h("span.dim", "none")) },
  { name: "Wanted", cell: (s) => (String(s.wanted) == String(s.acknowledged) ? h("span.dim", "the same") : versionLinks(s.wanted)) },
  { name: "Reason", kind: "wrap", cell: (s) => h("bdi", s.reason) },
  { name: "Answered", kind: "n", cell: (s) => h("span.dim", ago(s.answered)) },
];

/** The sandboxes that run, with those that lag first. @param {import("../lib/page.js").Page} page @param {string} [policy] */
export function acknowledgements(page, policy) {
  const source = page.source((signal) => call("PolicyService/ListPolicyStatus", { policy }, { signal }), 3000);
  return () => card({ title: "Acknowledgements", about: "of the sandboxes that run", tools: filter(page, "Filter by sandbox or version") }, loaded(source, ({ sandboxes }) => {
    if (!sandboxes) return empty(policy ? "No sandbox runs under this policy." : "No sandbox runs.");
    const rows = matching(sandboxes, page.get("q"), (s) => [s.sandbox, s.name, s.state, s.wanted, s.acknowledged]).toSorted((a, b) => applied(a) - applied(b));
    return rows.length ? pagedTable(page, { label: "Acknowledgements", columns: STATUS, rows, key: (s) => s.sandbox }) : empty("No sandbox matches.");
  }));
}

/** @type {import("../lib/page.js").Opener} */
export function open(page) {
  page.title = "Policies";
  const source = page.source((signal) => call("PolicyService/ListPolicies", {}, { signal }), 3000);
  const status = acknowledgements(page);
  return () => [
    heading(page.title, "A sandbox is bound by the baselines, and by the first other policy whose labels it has.",
      may("admin") && h("a.button.primary", { href: link(["edit-policy"]) }, icon("plus"), "New policy")),
    card({}, loaded(source, ({ policies }) => (policies
      ? table({ label: "Policies", columns: POLICIES, rows: policies, key: ({ version }) => version.name })
      : empty("The hub has no policy.", "Each sandbox runs under its own.")))),
    source.data?.bundles && card({ title: "Rego bundles" }, table({ label: "Rego bundles", columns: BUNDLES, rows: source.data.bundles, key: (b) => b.name })),
    status(),
  ];
}
