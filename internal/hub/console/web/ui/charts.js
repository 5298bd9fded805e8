// Charts in SVG. Lengths across are percentages, so nothing is measured and no text is stretched.

import { h } from "../lib/dom.js";
import { clock, compact, date, number } from "../lib/text.js";

/** @typedef {import("../lib/dom.js").Child} Child */

const percent = (part) => `${(100 * part).toFixed(3)}%`;
const sum = (/** @type {number[]} */ counts) => counts.reduce((a, b) => a + b, 0);

/** The least round number at or above n whose half is whole. */
function ceiling(n) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(n, 1)));
  return [1, 2, 3, 4, 6, 8, 10].map((step) => step * unit).find((top) => top >= n && top % 2 == 0);
}

/**
 * Counts over time, stacked with the first series lowest.
 * @param {{label: string, start: number, step: number, series: {name: string, tone: string, counts: number[]}[]}} chart start and step in milliseconds
 */
export function columns({ label, start, step, series }) {
  const parts = series[0].counts.length;
  const totals = series[0].counts.map((_, i) => sum(series.map(({ counts }) => counts[i])));
  const peak = Math.max(0, ...totals), top = ceiling(peak);
  const time = (i) => (parts * step > 2 * 864e5 ? date(start + i * step).slice(5, 16) : clock(start + i * step, step < 60000 ? 8 : 5));

  function column(total, i) {
    let below = 0;
    const marks = series.map(({ tone, counts }) => {
      const height = counts[i] && Math.max(counts[i] / top, 0.02); // one event shows beside thousands
      below += height;
      return height > 0 && h("rect.mark", { class: tone, x: percent((i + 0.12) / parts), width: percent(0.76 / parts), y: percent(1 - below), height: percent(height) });
    });
    const told = series.filter(({ counts }) => counts[i]).map(({ name, counts }) => `${number(counts[i])} ${name}`).join(", ");
    return total > 0 && h("g", h("title", `${time(i)} UTC: ${told}`), h("rect.under", { x: percent(i / parts), width: percent(1 / parts), height: "100%" }), marks);
  }

  const summary = peak ? `${number(sum(totals))} in all, and most at ${time(totals.indexOf(peak))} UTC, with ${number(peak)}` : "none";
  return h("figure.columns", { role: "img", "aria-label": `${label}: ${summary}` },
    h("div.scale", [top, top / 2, 0].map((n) => h("span", compact(n)))),
    h("svg", ["0%", "50%", "100%"].map((y) => h("line", { x1: 0, x2: "100%", y1: y, y2: y })), totals.map(column)),
    h("div.axis", [0, parts / 2, parts].map((i) => h("span", time(i)))));
}

/**
 * Bars that compare a few counts, each with its name and its number.
 * @param {{key: string, name: Child, value: number, tone?: string, shown?: Child}[]} rows
 */
export function bars(rows) {
  const most = Math.max(1, ...rows.map(({ value }) => value));
  return h("ul.bars", rows.map(({ key, name, value, tone = "accent", shown }) => h("li", { key },
    h("span.name", name), meter(value / most, tone), h("span.n", shown ?? number(value)))));
}

/** @param {number} part of 1 */
export const meter = (part, tone = "accent") => h("svg.meter", { "aria-hidden": true },
  h("rect.track", { width: "100%", height: "100%", rx: 3 }),
  part > 0 && h("rect.mark", { class: tone, width: percent(Math.max(part, 0.015)), height: "100%", rx: 3 }));

/**
 * A run's activity, a lane to each sort of event. Heights go by the square root, so that one event shows beside thousands.
 * @param {{name: string, counts: number[]}[]} activity @param {string} from @param {string} to
 */
export function lanes(activity, from, to) {
  return h("figure.lanes", activity.map(({ name, counts }) => {
    const most = Math.max(...counts);
    const path = counts.map((n, i) => (n ? `M${10 * i + 1} 24v-${(4 + 18 * Math.sqrt(n / most)).toFixed(1)}h8V24z` : "")).join("");
    return [
      h("span", name),
      h("svg", { viewBox: `0 0 ${10 * counts.length} 24`, preserveAspectRatio: "none", role: "img", "aria-label": `${name} over time` },
        h("path.mark", { d: path, class: { Denials: "bad", Findings: "high" }[name] ?? "accent" })),
      h("span.n", number(sum(counts))),
    ];
  }), h("span"), h("div.axis", h("span", date(from)), h("span", date(to) + " UTC")));
}
