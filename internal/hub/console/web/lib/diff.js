// Compares two texts line by line.

/** @typedef {{sign: " "|"+"|"-"|"@", text: string, before?: number, after?: number}} Line with its number on each side; @ marks a heading */

// Past this many pairs of lines, all between the first and the last difference is shown as replaced.
const MAX_PAIRS = 16e6;

/** @param {string} text */
export const lines = (text) => (text ? text.replace(/\r?\n$/, "").split(/\r?\n/) : []);

/** @param {string} before @param {string} after @returns {Line[]} */
export function diff(before, after) {
  const a = lines(before), b = lines(after);
  let start = 0, endA = a.length, endB = b.length;
  while (start < endA && start < endB && a[start] == b[start]) start++;
  while (endA > start && endB > start && a[endA - 1] == b[endB - 1]) endA--, endB--;

  // common[at(i, j)] is the most lines that a from i and b from j share.
  const fits = (endA - start) * (endB - start) <= MAX_PAIRS;
  const at = (i, j) => (i - start) * (endB - start + 1) + j - start;
  const common = new Uint16Array(fits ? at(endA, endB) + 1 : 0);
  for (let i = endA - 1; fits && i >= start; i--) {
    for (let j = endB - 1; j >= start; j--) {
      common[at(i, j)] = a[i] == b[j] ? common[at(i + 1, j + 1)] + 1 : Math.max(common[at(i + 1, j)], common[at(i, j + 1)]);
    }
  }

  const result = [];
  for (let i = 0, j = 0; i < a.length || j < b.length; ) {
    const same = i < start || (i >= endA && j >= endB) || (fits && i < endA && j < endB && a[i] == b[j]);
    if (same) result.push({ sign: " ", text: a[i], before: ++i, after: ++j });
    else if (i < endA && (j >= endB || !fits || common[at(i + 1, j)] >= common[at(i, j + 1)])) result.push({ sign: "-", text: a[i], before: ++i });
    else result.push({ sign: "+", text: b[j], after: ++j });
  }
  return result;
}

/** Reads a unified diff. The counts of a hunk tell a removed "-- x" from the heading of a file. @param {string} text @returns {Line[]} */
export function parseUnified(text) {
  const result = [];
  let before = 0, after = 0, left = 0, file = "";
  for (const line of lines(text)) {
    const sign = line[0] ?? " ", hunk = /^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@/.exec(line);
    if (left > 0 && " +-".includes(sign)) {
      result.push({ sign, text: line.slice(1), before: sign == "+" ? undefined : before++, after: sign == "-" ? undefined : after++ });
      left -= sign == " " ? 2 : 1;
    } else if (hunk) {
      [before, after, left] = [+hunk[1], +hunk[3], +(hunk[2] ?? 1) + +(hunk[4] ?? 1)];
      result.push({ sign: "@", text: file });
    } else if (!/^(---|\+\+\+) /.test(line)) result.push({ sign: "@", text: line });
    else if (!line.endsWith(" /dev/null")) file = line.slice(4);
  }
  return result;
}
