// Draws a sandbox's process tree.

import { h } from "../lib/dom.js";
import { plural } from "../lib/text.js";
import { inference } from "./chain.js";
import { icon } from "./icons.js";
import { oneLine, tag } from "./parts.js";

/**
 * @typedef {object} Program
 * @property {number} seq
 * @property {string} process
 * @property {string} command
 * @property {boolean} [denied]
 * @property {number} [status]
 * @property {number} [denials]
 * @property {number} [findings]
 * @property {number} [tool_call]
 * @property {string} [basis]
 * @property {Program[]} [children]
 */

/** @param {Program} p */
const notable = (p) => Boolean(p.denied || p.denials || p.findings || p.basis || p.children?.some(notable));

/**
 * The first levels, and the lines that lead to anything notable, are open until the user says otherwise.
 * @param {Program[]} roots
 * @param {{chosen: Map<number, boolean>, draw: () => void, refer: (seq: number, text?: string) => import("../lib/dom.js").Child}} view
 */
export function tree(roots, { chosen, draw, refer }) {
  const level = (programs, depth) => h("ul", programs.map((p) => {
    const open = chosen.get(p.seq) ?? (depth < 2 || Boolean(p.children?.some(notable)));
    const toggle = () => (chosen.set(p.seq, !open), draw());
    return h("li", { key: p.seq },
      h("div", { "data-row": true },
        p.children ? h("button.twist", { "aria-expanded": open, "aria-label": `What ${p.process} started`, onclick: toggle }, icon("down")) : h("span.twist"),
        refer(p.seq, p.process),
        p.denied && tag("denied", "bad"),
        p.findings && tag(plural(p.findings, "finding"), "high"),
        p.denials && tag(plural(p.denials, "denial"), "bad"),
        p.basis && h("span.tag.dashed", p.tool_call ? `tool call #${p.tool_call}, ` : "tool call ", inference(p.basis)),
        p.status > 0 && tag(`status ${p.status}`),
        !open && p.children && h("span.dim", `+${p.children.length}`),
        oneLine(p.command)),
      open && p.children && level(p.children, depth + 1));
  }));
  return h("div.tree", level(roots, 0));
}
