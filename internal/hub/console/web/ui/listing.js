// Draws a text file with line numbers, or the differences between two.

import { diff, lines } from "../lib/diff.js";
import { h } from "../lib/dom.js";
import { plural } from "../lib/text.js";

/** @typedef {import("../lib/diff.js").Line} Line */

const CONTEXT = 3;
const ROWS = { "+": "ins.good", "-": "del.bad", " ": "div" };

const code = (text) => h("code", text.replaceAll("\t", "    "));

/** @param {string} text */
export const listing = (text) => h("div.listing", lines(text).map((text, i) => h("div", h("span.gutter", i + 1), code(text))));

/** @param {Line[]} all */
export const differences = (all) => h("div.listing", all.map(({ sign, text, before, after }) =>
  (sign == "@" ? h("div.fold", h("bdi", text)) : h(ROWS[sign], h("span.gutter", before), h("span.gutter", after), h("code.sign", sign), code(text)))));

/** The lines that differ, with a few around each, under the file's name. @returns {Line[]} */
export function changes(name, before, after) {
  const all = diff(before, after), kept = [];
  let skipped = 0;
  all.forEach((line, i) => {
    if (all.slice(Math.max(0, i - CONTEXT), i + CONTEXT + 1).every(({ sign }) => sign == " ")) return skipped++;
    if (!kept.length || skipped) kept.push({ sign: "@", text: kept.length ? plural(skipped, "unchanged line") : name });
    kept.push(line);
    skipped = 0;
  });
  return kept;
}
