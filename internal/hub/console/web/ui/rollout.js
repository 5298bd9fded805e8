// Says how far a policy has got among the sandboxes.

import { h } from "../lib/dom.js";
import { link } from "../lib/router.js";
import { enumWord, number } from "../lib/text.js";
import { labels, tag } from "./parts.js";

const STATES = { applied: ["good", "check"], waiting: ["medium", "clock"], partial: ["medium", "finding"], isolated: ["bad", "isolate"] };

/** Whether a policy binds all sandboxes whatever their labels. @param {string} name */
export const isBaseline = (name) => name == "organisation" || name == "baseline";

/** @param {string} state a PolicyState */
export function policyState(state) {
  const word = enumWord(state, "POLICY_STATE_");
  return tag(word, ...(STATES[word] ?? []));
}

/** @param {Record<string, number>} [counts] a PolicyRollout */
export const rolloutTags = (counts = {}) => (Object.keys(counts).length
  ? Object.entries(STATES).map(([word, look]) => counts[word] && [tag(`${number(counts[word])} ${word}`, ...look), " "])
  : h("span.dim", "none running"));

/** What to tell the user after a change. @param {string} done @param {{rollout?: Record<string, number>, warnings?: string[]}} answer */
export function rolledOut(done, { rollout = {}, warnings = [] }) {
  const counts = Object.keys(STATES).filter((word) => rollout[word]).map((word) => `${number(rollout[word])} ${word}`).join(", ");
  const message = [done, counts && `Sandboxes: ${counts}`, ...warnings].filter(Boolean).join(". ");
  return rollout.waiting || rollout.partial || rollout.isolated || warnings.length ? { warning: message } : message;
}

/** Links for versions such as "baseline@3". @param {string[]} [ids] */
export const versionLinks = (ids = []) => ids.map((id) => {
  const [, name, version] = /^([^@]*)@?(\d*)/.exec(id);
  return [h("a", { href: link(["policies", name], { version }) }, h("code", id)), " "];
});

/** Which sandboxes a PolicyVersion is for. */
export function audience({ name, selector }) {
  if (isBaseline(name)) return name == "baseline" ? "Every sandbox of this tenant" : "Every sandbox of every tenant";
  if (!selector) return h("span.dim", "No sandbox: it has no selector");
  return selector.labels ? labels(selector.labels) : "Any sandbox that no other policy claims first";
}
