// Turns values into words.

// Controls, direction marks, spaces other than the plain one, and what a font draws as nothing.
const UNSEEN = /(?! )[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}]/gu;
const NAMED = { "\n": "\\n", "\r": "\\r", "\t": "\\t" };

/** Spells out the characters that would hide or reorder text, as the command line does. @param {string} text */
export function visible(text) {
  return text.replace(UNSEEN, (character) => {
    const code = character.codePointAt(0);
    const [prefix, width] = code < 0x80 ? ["\\x", 2] : code < 0x10000 ? ["\\u", 4] : ["\\U", 8];
    return NAMED[character] ?? prefix + code.toString(16).padStart(width, "0");
  });
}

/** Joins arguments, quoted where a shell would not read one as a single word. @param {string[]} [argv] */
export const command = (argv = []) => argv.map((word) => (/^[\p{L}\p{N}@%+=:,./_-]+$/u.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`)).join(" ");

/** @typedef {number|string|undefined} Count the API's JSON has 64-bit numbers as strings, and leaves out zero */

const GROUPED = new Intl.NumberFormat("en");
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

/** @param {Count} n */
export const number = (n = 0) => GROUPED.format(Number(n));

/** @param {Count} n */
export const compact = (n = 0) => COMPACT.format(Number(n));

/** @param {Count} n @param {string} one @param {string} [many] */
export const plural = (n, one, many = one + (one.endsWith("x") ? "es" : "s")) => `${number(n)} ${n == 1 ? one : many}`;

/** @param {Count} bytes */
export function size(bytes = 0) {
  let value = Number(bytes), unit = -1;
  for (; value >= 1024; unit++) value /= 1024;
  return unit < 0 ? `${value} B` : `${value.toFixed(1)} ${"KMGTPE"[unit]}iB`;
}

/** @param {number} ms */
export function duration(ms) {
  const s = Math.max(0, Math.floor(ms / 1000));
  if (s < 60) return `${s} s`;
  if (s < 3600) return `${Math.floor(s / 60)} min`;
  return s < 172800 ? `${Math.floor(s / 3600)} h` : `${Math.floor(s / 86400)} d`;
}

/** @typedef {string|number} Moment RFC 3339, or milliseconds since 1970 */

/** @param {Moment} time */
export const millis = (time) => new Date(time).getTime();

// A sandbox's clock may give a year that no date can hold.
const iso = (time) => new Date(time).toJSON() ?? "????-??-??T??:??:??.???Z";

/** The time of day in UTC, cut to so many characters. @param {Moment} time */
export const clock = (time, length = 12) => iso(time).slice(11, 11 + length);

/** @param {Moment} time */
export const date = (time) => iso(time).slice(0, 19).replace("T", " ");

/** @param {Moment} time */
export function relative(time) {
  const ms = Date.now() - millis(time);
  return ms < -1000 ? `in ${duration(-ms)}` : ms < 5000 ? "just now" : `${duration(ms)} ago`;
}

/** Makes a sentence of one of the hub's errors. @param {string} text */
export const sentence = (text) => text.replace(/[^.?!]$/, "$&.");

/** Gives "high" for an enum's SEVERITY_HIGH. @param {string|undefined} name @param {string} prefix */
export const enumWord = (name, prefix) => (name ?? "").replace(prefix, "").toLowerCase().replaceAll("_", " ");

/** @param {string} [base64] a bytes field */
export const decodeBytes = (base64 = "") => new TextDecoder().decode(Uint8Array.from(atob(base64), (c) => c.charCodeAt(0)));

/** @param {string} text @returns {string} a bytes field */
export const encodeBytes = (text) => btoa(Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join(""));
