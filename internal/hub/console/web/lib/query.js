// The parts of a question about events that several pages share.

import { millis, visible } from "./text.js";

/** Ranges that end now, with their seconds. */
export const RANGES = new Map([["5m", 300], ["15m", 900], ["1h", 3600], ["6h", 21600], ["24h", 86400], ["7d", 604800], ["30d", 2592000]]);

const UNITS = { m: "minutes", h: "hours", d: "days" };

/** @param {string} range @returns {[string, string]} an option for a menu */
export const rangeOption = (range) => [range, range == "1h" ? "Last hour" : `Last ${parseInt(range)} ${UNITS[range.at(-1)]}`];

/** @param {number} ms */
export const timestamp = (ms) => new Date(ms).toISOString();

/** A range that ends now, as 60 whole steps, the last of which has just begun. @param {number} seconds */
export function steps(seconds) {
  const step = seconds / 60;
  return { since: timestamp((Math.floor(Date.now() / 1000 / step) - 59) * step * 1000), step };
}

/**
 * Adds up groups of AggregateEvents, step by step.
 * @param {{counts?: string[]}[]} groups @param {{total?: {counts?: string[]}}} answer
 */
export function addUp(groups, answer) {
  return Array.from({ length: answer.total?.counts?.length || 60 }, (_, i) => groups.reduce((sum, { counts }) => sum + Number(counts?.[i] ?? 0), 0));
}

/** Where the first step begins, in milliseconds. */
export const firstStep = (answer, since) => millis(answer.start ?? since);

/** A string of CEL that holds exactly text. The escapes that make characters visible are CEL's too. @param {string} text */
export const celString = (text) => visible(JSON.stringify(text.toWellFormed()));

/** A condition for the events that name a destination. @param {string} host */
export const aboutHost = (host) => ["dns.name", "net.host", "net.addr", "http.host"].map((field) => `${field} == ${celString(host)}`).join(" || ");

/** Reads "team=web, env=ci". @param {string} text @returns {Record<string, string>} */
export function parseLabels(text) {
  const labels = new Map();
  for (const pair of text.split(",").map((pair) => pair.trim()).filter(Boolean)) {
    const [, key, value] = /^([^=]+?)\s*=\s*(.*)$/s.exec(pair) ?? [];
    if (!key) throw new Error(`the label "${pair}" is not of the form key=value`);
    if (labels.has(key)) throw new Error(`the label "${key}" is given twice`);
    labels.set(key, value);
  }
  return Object.fromEntries(labels);
}

/** @param {Record<string, string>} [labels] */
export const labelText = (labels = {}) => Object.entries(labels).sort().map(([key, value]) => `${key}=${value}`).join(", ");

/** Splits "kind, f(a, b)" at the commas that are outside brackets and strings. @param {string} text */
export function splitExpressions(text) {
  const parts = [""];
  let depth = 0;
  for (const [token] of text.matchAll(/"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|./gs)) {
    depth += "([{".includes(token) - ")]}".includes(token);
    if (token == "," && depth == 0) parts.push("");
    else parts[parts.length - 1] += token;
  }
  return parts.map((part) => part.trim()).filter(Boolean);
}
