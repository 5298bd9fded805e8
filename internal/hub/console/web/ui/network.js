// The diagram of who talked to whom in a group. The table beside it has all that this shows, and more.

import { h } from "../lib/dom.js";
import { layOut } from "../lib/layout.js";
import { link } from "../lib/router.js";
import { plural, visible } from "../lib/text.js";
import { stateTone } from "./sandboxes.js";

/** @typedef {Record<string, any>} Edge a GroupEdge, as in groups.proto */

const MAX_LINKS = 40, MAX_HOSTS = 8, MAX_SILENT = 6;
// Text is in a font of fixed width, so nothing is measured.
const LETTER = 7.3, MAX_LETTERS = 28;

/** What an edge is, with its tone and its name in the legend. @param {Edge} edge */
export const sortOf = ({ verdict, inScope }) => (verdict != "allow" ? SORTS[2] : inScope ? SORTS[1] : SORTS[0]);

const SORTS = [{ tone: "good", name: "allowed" }, { tone: "accent", name: "allowed, in scope" }, { tone: "bad", name: "denied" }];

/** @param {Edge} edge */
export const portsOf = ({ ports = [], portsRough }) => (portsRough ? `among ${ports[0].split("-")[0]}-${ports.at(-1).split("-").at(-1)}` : ports.join(", "));

/** @param {Edge} edge */
export const protocolOf = ({ protocol }) => (protocol == "dns" ? "look-up" : protocol);

/** The events of an edge. @param {Edge} edge */
export const eventsLink = ({ sandbox, where }) => link(["events"], { sandbox, where, range: "all" });

function short(text) {
  const letters = [...visible(text)];
  return letters.length > MAX_LETTERS ? letters.slice(0, MAX_LETTERS - 1).join("") + "…" : letters.join("");
}

const widthOf = (...texts) => LETTER * Math.max(...texts.map((text) => [...text].length));

/** @param {{name: string, members?: {service: string, sandbox: Record<string, any>}[]}} group @param {Edge[]} edges */
export function network({ name, members = [] }, edges) {
  const boxes = new Map();
  function box(title, outside) {
    const key = `${Boolean(outside)} ${title}`, sandbox = !outside && members.find(({ service }) => service == title)?.sandbox;
    if (!boxes.has(key)) {
      const state = sandbox && (sandbox.state == "running" && sandbox.restrictions?.[0] || sandbox.state);
      const text = short(title), note = outside ? "outside" : state || "not on record";
      boxes.set(key, {
        key, title, text, note, outside, tone: state && stateTone(state), width: Math.max(112, widthOf(text, note + "  ") + 28), height: 48,
        href: sandbox && link(["sandboxes", sandbox.id]),
      });
    }
    return boxes.get(key);
  }

  // Denials go first, so that they are not what a crowded diagram leaves out.
  const hosts = new Set(), wanted = edges.filter(({ from, to, outside }) => outside || from != to);
  const chosen = new Set(wanted.toSorted((a, b) => Boolean(a.outside) - Boolean(b.outside) || (a.verdict == "allow") - (b.verdict == "allow"))
    .filter(({ to, outside }) => !outside || hosts.has(to) || (hosts.size < MAX_HOSTS && hosts.add(to))).slice(0, MAX_LINKS));
  const links = wanted.filter((edge) => chosen.has(edge)).map((edge) => {
    const text = short(`${protocolOf(edge)} ${portsOf(edge)}`.trim()), note = `${edge.verdict == "allow" ? "" : "denied "}×${edge.connections ?? 0}${edge.inScope ? " in scope" : ""}`;
    return { edge, from: box(edge.from), to: box(edge.to, edge.outside), label: { text, note, width: widthOf(text, note) + 16, height: 36 } };
  });
  const silent = members.filter(({ service }) => !boxes.has(`false ${service}`));
  silent.slice(0, MAX_SILENT).forEach(({ service }) => box(service));
  if (!boxes.size) return null;

  const { width, height } = layOut([...boxes.values()], links);
  const left = [wanted.length > links.length && plural(wanted.length - links.length, "edge"), silent.length > MAX_SILENT && plural(silent.length - MAX_SILENT, "member")].filter(Boolean);
  return h("figure.network",
    h("div.scroll", h("svg", { width, height, viewBox: `0 0 ${width} ${height}`, role: "group", "aria-label": `Who talked to whom in ${name}` }, links.map(drawLink), [...boxes.values()].map(drawBox))),
    h("figcaption",
      SORTS.map(({ tone, name }) => h("span", h("svg", { width: 26, height: 8, "aria-hidden": true }, h("path.wire", { class: tone, d: "M0 4H26" })), name)),
      left.length > 0 && h("span.rest", `Not drawn: ${left.join(" and ")}. The tables have them.`)));
}

const frame = ({ x, y, width, height }, rx) => h("rect", { x: x - width / 2, y: y - height / 2, width, height, rx });

function drawBox(box) {
  const { key, x, y, title, text, note, outside, tone, href } = box;
  return h(href ? "a.box" : "g.box", { key, href: href || null, class: [outside && "outside", tone].filter(Boolean).join(" "), "aria-label": `${title}, ${note}` },
    h("title", title), frame(box, outside ? 24 : 8), h("text.name", { x, y: y - 3 }, text), h("text.small", { x, y: y + 14 }, note));
}

function drawLink({ edge, label, through, backwards }, _, all) {
  // The lines that meet a box are spread over its side, in the order in which they come.
  function end(box, next) {
    const others = all.map((other) => (next.x > box.x ? other.through[0] == box && other.through[1] : other.through.at(-1) == box && other.through.at(-2))).filter(Boolean).sort((a, b) => a.y - b.y);
    return box.y + (others.indexOf(next) - (others.length - 1) / 2) * Math.min(12, (box.outside ? 12 : 34) / others.length);
  }
  const first = through[0], last = through.at(-1), ARROW = 8;
  const start = [first.x + first.width / 2, end(first, through[1])], finish = [last.x - last.width / 2, end(last, through.at(-2))];
  let d = `M${start[0] + (backwards ? ARROW : 0)} ${start[1]}H${first.x + first.span / 2 + ARROW}`, [x, y] = [first.x + first.span / 2 + ARROW, start[1]];
  for (const place of through.slice(1)) {
    const [toX, toY] = place == last ? [last.x - last.span / 2 - ARROW, finish[1]] : [place.x - place.span / 2, place.y], middle = (x + toX) / 2;
    [d, x, y] = [`${d}C${middle} ${y} ${middle} ${toY} ${toX} ${toY}`, place == last ? finish[0] - (backwards ? 0 : ARROW) : place.x + place.span / 2, toY];
    d += `H${x}`;
  }
  const [tip, back] = backwards ? [start, ARROW] : [finish, -ARROW], { tone, name } = sortOf(edge);
  const words = `${edge.from} to ${edge.to}, ${protocolOf(edge)}, ${name}`;
  return h("a.link", { key: edge.sandbox + edge.where, class: tone, href: eventsLink(edge), "aria-label": words },
    h("title", `${words}: show the events`), h("path.wire", { class: tone, d }), h("path.mark", { d: `M${tip[0]} ${tip[1]}l${back} -4.5v9z` }),
    frame(label, 6), h("text", { x: label.x, y: label.y - 3 }, label.text), h("text.small", { x: label.x, y: label.y + 11 }, backwards && "← ", label.note));
}
