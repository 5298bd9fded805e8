// What surrounds every page: navigation, the tenant, who is signed in, and how fresh the page is.

import { caller } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { dropDrafts } from "../lib/drafts.js";
import { link } from "../lib/router.js";
import { clock, compact } from "../lib/text.js";
import { signOut } from "../public/session.js";
import { badges, haltNotice } from "./attention.js";
import { announce } from "./dialog.js";
import { icon } from "./icons.js";
import { tag } from "./parts.js";

/** In the order of the navigation. Key comes after g. */
export const PLACES = [
  { path: "", name: "Overview", symbol: "overview", key: "o" },
  { path: "sandboxes", name: "Sandboxes", symbol: "sandbox", key: "s" },
  { path: "groups", name: "Groups", symbol: "group", key: "n" },
  { path: "findings", name: "Findings", symbol: "finding", key: "f" },
  { path: "approvals", name: "Approvals", symbol: "approval", key: "a" },
  { path: "events", name: "Events", symbol: "search", key: "e" },
  { path: "destinations", name: "Destinations", symbol: "globe", key: "d" },
  { path: "blocks", name: "Blocks", symbol: "block", key: "b" },
  { path: "policies", name: "Policies", symbol: "policy", key: "p" },
  { path: "audit", name: "Audit", symbol: "audit", key: "u" },
];

const THEMES = ["system", "light", "dark"];
// Data that should have been renewed is called stale at this age.
const STALE_MS = 20000;

/** @param {{page: import("../lib/page.js").Page, tenants?: string[], help: () => void}} state @param {import("../lib/dom.js").Child} content */
export function frame({ page, tenants, help }, content) {
  const counts = badges(page.attention), here = page.path[0] == "edit-policy" ? "policies" : page.path[0] ?? "";
  const sources = [...page.sources, ...Object.values(page.attention)];
  const away = sources.some((source) => source.live && source.error?.code == "unreachable");
  const theme = document.documentElement.dataset.theme;

  function nextTheme() {
    localStorage.setItem("zariba.theme", (document.documentElement.dataset.theme = THEMES[(THEMES.indexOf(theme) + 1) % THEMES.length]));
    page.draw();
  }

  return [
    h("button.skip", { onclick: () => document.getElementById("page").focus() }, "Skip to the page"),
    h("div.side", h("div",
      h("p.brand", h("img", { src: "/console/public/icon.svg", alt: "", width: 22, height: 22 }), "Zariba"),
      h("nav", { "aria-label": "Pages" }, PLACES.map(({ path, name, symbol }) => h("a", { href: link([path]), "aria-current": path == here && "page" }, icon(symbol), name,
        counts[path]?.count > 0 && h("span.badge", { class: counts[path].tone }, compact(counts[path].count), h("span.unseen", ` ${counts[path].of}`))))),
      h("footer",
        h("button.quiet", { onclick: help }, icon("keys"), "Shortcuts"),
        h("button.quiet", { onclick: nextTheme }, icon("theme"), `Theme: ${theme}`),
        h("button.quiet", { onclick: () => (dropDrafts(), signOut().catch(() => announce("You are still signed in, as the hub does not answer", "bad"))) }, icon("leave"), "Sign out")))),
    h("header.top",
      h("div.row", tenantView(tenants), pulse(page, sources, away), h("span.row", h("b", caller.name), tag(caller.root ? `root ${caller.role}` : caller.role))),
      away && h("p.notice.bad", { role: "alert" }, h("span", h("b", "The hub does not answer. "), "This page may be out of date, and tries again by itself. Sandboxes keep enforcing their policies.")),
      haltNotice(page.attention, caller.root)),
    h("main", { id: "page", tabindex: -1, "data-keeps-focus": true }, content),
  ];
}

/** Another tenant is another address, so nothing of this one stays in the page. It takes a button, since arrow keys change a menu. */
function tenantView(tenants = []) {
  if (!caller.root) return h("p.tenant", h("span.dim", "Tenant "), h("b", caller.tenant));
  function change(event) {
    event.preventDefault();
    const place = PLACES.find(({ path }) => location.hash.startsWith(link([path])) && path)?.path ?? "";
    location.assign(`/?${new URLSearchParams(new FormData(event.target))}${link([place])}`);
  }
  return h("form.row.tenant", { onsubmit: change },
    h("label.row", h("span.dim", "Tenant"), h("select", { name: "tenant", value: caller.tenant },
      [...new Set([...tenants, caller.tenant])].sort().map((name) => h("option", { key: name, value: name }, name)))),
    h("button.quiet", "Switch"));
}

function pulse(page, sources, away) {
  const say = (tone, symbol, text, at) => h("span.pulse", { class: tone }, icon(symbol), `${text} ${clock(at, 8)} UTC`);
  const times = (sources) => sources.map(({ at }) => at).filter(Boolean);
  const live = sources.filter((source) => source.live && source.data !== undefined), oldest = Math.min(...times(live));
  if (!live.length) return null;
  if (away || live.some(({ error }) => error) || Date.now() - oldest > STALE_MS) return say(away ? "bad" : "medium", "offline", "Stale since", oldest);
  const still = page.sources.every((source) => !source.live) && times(page.sources).length > 0;
  return still ? say("plain", "clock", "As of", Math.min(...times(page.sources))) : say("good", "info", "Live ·", Math.max(...times(live)));
}
