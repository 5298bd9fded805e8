// Tables. However many rows there are, one page of them is in the document.

import { h } from "../lib/dom.js";
import { number } from "../lib/text.js";
import { icon } from "./icons.js";

/** @typedef {import("../lib/dom.js").Child} Child */
/** @typedef {import("../lib/page.js").Page} Page */

export const PAGE_SIZE = 50;

/**
 * @template T
 * @typedef {object} Column
 * @property {string} name
 * @property {(row: T) => Child} cell
 * @property {"n"|"fill"|"wrap"|"actions"} [kind] a number; the one that takes the spare room, on one line or more; buttons
 * @property {string} [sort] its name in the address, if rows can be sorted by it
 * @property {(row: T) => string|number} [by] what pagedTable sorts by
 */

/**
 * @template T
 * @param {{label: string, columns: Column<T>[], rows: T[], key: (row: T) => string|number, page?: Page}} table page holds the order
 */
export function table({ label, columns, rows, key, page }) {
  return h("div.scroll", h("table", { "aria-label": label },
    h("thead", h("tr", columns.map((column) => header(column, page)))),
    h("tbody", rows.map((row) => h("tr", { key: key(row), "data-row": true, tabindex: -1 }, columns.map(({ kind, cell }) => h("td", { class: kind }, cell(row))))))));
}

function header({ name, kind, sort }, page) {
  if (!sort || !page) return h("th", { scope: "col", class: kind }, kind == "actions" ? h("span.unseen", name) : name);
  const now = page.get("sort"), direction = now == sort ? "ascending" : now == "-" + sort ? "descending" : null;
  const cycle = kind == "n" ? ["-" + sort, sort, null] : [sort, "-" + sort, null];
  return h("th", { scope: "col", class: kind, "aria-sort": direction },
    h("button.link", { onclick: () => page.set({ sort: cycle[cycle.indexOf(now) + 1], page: null }) }, name, direction && icon(now == sort ? "up" : "down")));
}

/** How many rows come before the page that the address names. @param {Page} page */
export const offset = (page) => (Math.min(Math.max(parseInt(page.get("page")) || 1, 1), 1e6) - 1) * PAGE_SIZE;

/** @param {Page} page @param {number} first rows before this page @param {number} total */
export function pager(page, first, total) {
  const turn = (name, step, possible) => h("button", { "aria-disabled": !possible, onclick: () => possible && page.set({ page: first / PAGE_SIZE + 1 + step }) }, name);
  return (total > PAGE_SIZE || first > 0) && h("footer",
    h("span.dim", first < total ? `${number(first + 1)} to ${number(Math.min(first + PAGE_SIZE, total))} of ${number(total)}` : `Past the last of ${number(total)}`),
    h("div.row", turn("Previous", -1, first > 0), turn("Next", 1, first + PAGE_SIZE < total)));
}

/** A table of rows that are all at hand, sorted and paged by the address. @param {Page} page @param {Parameters<typeof table>[0]} options */
export function pagedTable(page, { rows, ...options }) {
  const order = page.get("sort"), sign = order.startsWith("-") ? -1 : 1;
  const by = options.columns.find(({ sort }) => sort == order.replace(/^-/, ""))?.by;
  if (by) rows = rows.toSorted((a, b) => sign * (by(a) < by(b) ? -1 : by(a) > by(b) ? 1 : 0));
  const first = Math.min(offset(page), Math.floor(Math.max(rows.length - 1, 0) / PAGE_SIZE) * PAGE_SIZE);
  return [table({ ...options, page, rows: rows.slice(first, first + PAGE_SIZE) }), pager(page, first, rows.length)];
}
