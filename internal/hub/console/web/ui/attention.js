// What calls for a person, which every page shows: open findings, waiting approvals, proposed blocks and a halt.

import { call, may } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { Source } from "../lib/source.js";
import { relative } from "../lib/text.js";
import { confirmAction } from "./dialog.js";
import { SEVERITIES } from "./parts.js";

/** @typedef {{findings: Source<any>, approvals: Source<any>, blocks: Source<any>}} Attention */

/** @param {() => void} draw @returns {Attention} */
export function watchAttention(draw) {
  // These are cheap and urgent, so a slow hub does not make them rare.
  const poll = (method, request, every) => Object.assign(new Source((signal) => call(method, request, { signal }), every, draw, new AbortController().signal), { longestPause: every });
  return {
    findings: poll("LoopService/ListFindings", { open: true, limit: 1 }, 2000),
    approvals: poll("CaseService/ListQuestions", {}, 2000),
    blocks: poll("LoopService/ListBlocks", {}, 4000),
  };
}

/** How many approvals wait. */
export const waitingIn = ({ questions = [], more = 0 }) => questions.length + more;

/** The counts beside the names of pages. @param {Attention} attention @returns {Record<string, {count: number, tone: string, of: string}>} */
export function badges({ findings, approvals, blocks }) {
  const open = findings.data?.open ?? {};
  return {
    findings: { count: Object.values(open).reduce((a, b) => a + b, 0), tone: SEVERITIES.find((name) => open[name]), of: "open" },
    approvals: { count: waitingIn(approvals.data ?? {}), tone: "medium", of: "waiting" },
    blocks: { count: blocks.data?.proposals?.length ?? 0, tone: "medium", of: "proposed" },
  };
}

/** @param {Attention} attention @param {boolean} root */
export function haltNotice({ blocks }, root) {
  const halt = blocks.data?.halt;
  return halt && h("p.notice.bad", { role: "status" },
    h("span", h("b", `${halt.allTenants ? "All tenants are" : "This tenant is"} halted, and no sandbox can start. `), `By ${halt.by}, ${relative(halt.since)}: `, h("bdi", halt.reason)),
    may("admin") && (root || !halt.allTenants) && h("button", { onclick: () => lift(halt) }, "Lift the halt"));
}

function lift({ allTenants }) {
  confirmAction({
    title: "Lift the halt?", verb: "Lift the halt", body: h("p", "Sandboxes can start again. Those that were ended stay ended."),
    run: async () => ((await call("LoopService/LiftHalt", { allTenants })).halt ? "Lifted, but another halt still holds" : "Lifted the halt"),
  });
}
