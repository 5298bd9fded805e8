// The small pieces that all pages are made of.

import { h } from "../lib/dom.js";
import { linkWith } from "../lib/router.js";
import { clock, date, number, relative, sentence } from "../lib/text.js";
import { icon } from "./icons.js";

/** @typedef {import("../lib/dom.js").Child} Child */
/** @typedef {import("../lib/page.js").Page} Page */

/** The gravest first. */
export const SEVERITIES = ["critical", "high", "medium", "low", "info"];

/** @param {Child} text @param {string} [tone] a class of ours, never a word of the sandbox's @param {string} [symbol] */
export const tag = (text, tone = "plain", symbol) => h("span.tag", { class: tone }, symbol && icon(symbol), text);

/** @param {string} word @param {Child} [text] */
export const severity = (word, text = word) => (SEVERITIES.includes(word) ? tag(text, word, word) : tag(text));

/** A finding's severity, or that it is about what its sandbox is meant to test. @param {{severity: string, expected?: boolean}} finding */
export const gravity = (finding) => (finding.expected ? h("span.tag.dashed", { title: "Within its sandbox's authorised scope" }, icon("check"), "expected") : severity(finding.severity));

const VERDICTS = new Map([["allow", "good"], ["deny", "bad"], ["ask", "medium"]]);

/** @param {string} [word] */
export const verdict = (word) => word && tag(word, VERDICTS.get(word));

/** What was done about a finding. @param {string} [words] the action, and its target */
export const response = (words) => words && (words == "alert" ? h("span.dim", words) : tag(words, "bad"));

/** @param {Record<string, string>} [pairs] */
export const labels = (pairs = {}) => Object.entries(pairs).sort().map(([key, value]) => [h("span.label", h("bdi", `${key}=${value}`)), " "]);

/** @param {string} [time] */
export const ago = (time) => time && h("time", { datetime: time, title: date(time) + " UTC" }, relative(time));

/** The time in UTC, with its date unless that is today's. @param {string} time */
export const moment = (time) => h("time.mono.dim", { datetime: time, title: `${date(time)} UTC, ${relative(time)}` },
  date(time).slice(0, 10) == date(Date.now()).slice(0, 10) ? clock(time) : date(time));

/** A number that fades when it is zero. @param {import("../lib/text.js").Count} n */
export const count = (n, tone = "") => (n > 0 ? h("span", { class: tone && `toned ${tone}` }, number(n)) : h("span.dim", "0"));

/** One line of a sandbox's words, cut to the room that there is. @param {string} text */
export const oneLine = (text = "") => h("code.cut", { title: text.slice(0, 1000) }, text.slice(0, 300), text.length > 300 && "…");

/** @param {Child} title @param {Child} [about] @param {Child} [actions] */
export const heading = (title, about, actions) => h("header.heading", h("div", h("h1", title), about && h("p.dim", about)), actions && h("div.row", actions));

/** @param {{title?: string, about?: Child, tools?: Child, class?: string}} head @param {...Child} children */
export const card = ({ title, about, tools, class: kind }, ...children) => h("section.card", { class: kind, tabindex: -1, "data-keeps-focus": true, "aria-label": title },
  (title || tools) && h("header", title && h("h2", title, about && [" ", h("small", about)]), tools && h("div.row", tools)), children);

/** @param {string} text @param {Child} [hint] */
export const empty = (text, hint) => h("div.empty", h("p", h("b", text)), hint && h("p.dim", hint));

/** @param {[string, Child][]} pairs those with no value are left out */
export const facts = (pairs) => h("dl.facts", pairs.map(([name, value]) => value && (value.length ?? 1) > 0 && [h("dt", name), h("dd", value)]));

/** @param {string} name @param {Child} value @param {{href: string, note?: Child, tone?: string|false}} more */
export const figure = (name, value, { href, note, tone }) => h("a.figure", { href, class: tone && `marked ${tone}` }, h("span", name), h("b", value), note && h("small", note));

/** An error. Its later lines may point at a column, and so keep their spaces. @param {string} message */
export const errorLines = (message) => h("p.lines", message.split("\n").map((line) => h("span", line)));

/**
 * Draws a source's data, or says why there is none. Data that could not be renewed stays, marked as stale.
 * @template T
 * @param {import("../lib/source.js").Source<T>} source @param {(data: T) => Child} view
 */
export function loaded(source, view) {
  const { data, error, at } = source;
  const retry = h("button", { onclick: () => source.reload() }, "Try again");
  if (data === undefined) {
    return error
      ? h("div.empty.failed", { role: "alert" }, h("p", h("b", "This could not be loaded.")), errorLines(error.message), retry)
      : h("div.empty.loading", { role: "status" }, "Loading…");
  }
  // When the hub is out of reach, the frame says so once for the whole page.
  return [
    error && error.code != "unreachable" && h("p.notice.medium.stale", { role: "status" }, h("span", `This is from ${clock(at, 8)} UTC and may be out of date: ${sentence(error.message)}`), retry),
    h("div.loaded", { "aria-busy": source.outdated }, view(data)),
  ];
}

/** Links that choose a part of a page. @param {string} chosen @param {[string, string, any?][]} parts id, name and count */
export const tabs = (chosen, parts) => h("nav.tabs", { "aria-label": "Parts of this page" }, parts.map(([id, name, n], i) =>
  h("a", { href: linkWith({ tab: i ? id : null, page: null, q: null, sort: null }), "aria-current": id == chosen && "true" }, name, n != null && h("span.badge", number(n)))));

/** The field that the key / goes to. @param {Page} page @param {string} label */
export const filter = (page, label, name = "q") => h("label.filter", icon("search"), h("input", {
  type: "search", "data-filter": true, "aria-label": label, placeholder: label, value: page.get(name), spellcheck: "false", maxlength: 500,
  oninput: ({ target }) => page.set({ [name]: target.value, page: null }),
}));

/** A menu that is kept in the address. Its first option is the default. @param {Page} page @param {[string, string][]} options */
export const choice = (page, name, label, options) => h("select", {
  "aria-label": label, name, value: options.some(([value]) => value == page.get(name)) ? page.get(name) : options[0][0],
  onchange: ({ target }) => page.set({ [name]: target.value == options[0][0] ? null : target.value, page: null }),
}, options.map(([value, text]) => h("option", { value, key: value }, text)));

/** Keeps the rows in whose text each word of the filter occurs. @template T @param {T[]} rows @param {(row: T) => any[]} text */
export function matching(rows, words, text) {
  const wanted = words.toLowerCase().split(/\s+/).filter(Boolean);
  return !wanted.length ? rows : rows.filter((row) => {
    const all = text(row).join(" ").toLowerCase();
    return wanted.every((word) => all.includes(word));
  });
}

/** @param {Child} label @param {Child} control @param {Child} [hint] */
export const field = (label, control, hint) => h("label.field", label, control, hint && h("small.dim", hint));
