// Joins the address, the pages, the frame and the keyboard.

import { call, caller } from "./lib/api.js";
import { h, render } from "./lib/dom.js";
import { listen, moveRow } from "./lib/keys.js";
import { Page } from "./lib/page.js";
import { go, link, route } from "./lib/router.js";
import { Source } from "./lib/source.js";
import { visible } from "./lib/text.js";
import * as approvals from "./pages/approvals.js";
import * as audit from "./pages/audit.js";
import * as blocks from "./pages/blocks.js";
import * as destinations from "./pages/destinations.js";
import * as editor from "./pages/editor.js";
import * as events from "./pages/events.js";
import * as findings from "./pages/findings.js";
import * as groups from "./pages/groups.js";
import * as overview from "./pages/overview.js";
import * as policies from "./pages/policies.js";
import * as policy from "./pages/policy.js";
import * as sandbox from "./pages/sandbox.js";
import * as sandboxes from "./pages/sandboxes.js";
import { current } from "./public/session.js";
import { watchAttention } from "./ui/attention.js";
import { frame, PLACES } from "./ui/frame.js";
import { showHelp } from "./ui/help.js";
import { card, empty, heading } from "./ui/parts.js";

/** By the path's first part: the page for that alone, and the page for that and a name. */
const ROUTES = new Map(Object.entries({
  "": [overview], sandboxes: [sandboxes, sandbox], groups: [groups, groups], findings: [findings], approvals: [approvals], events: [events],
  destinations: [destinations, destinations], blocks: [blocks], policies: [policies, policy], "edit-policy": [editor, editor], audit: [audit],
}));

/** @type {import("./lib/page.js").Opener} */
function missing(page) {
  page.title = "No such page";
  return () => [heading(page.title), card({}, empty("The console has no page at this address.", h("a", { href: link([]) }, "Go to the overview")))];
}

/** @param {import("./public/session.js").Caller} who */
export function start(who) {
  Object.assign(caller, who, who.root && { tenant: new URLSearchParams(location.search).get("tenant") || who.tenant });
  const root = Object.assign(document.createElement("div"), { id: "app" });
  const announcements = Object.assign(document.createElement("div"), { id: "announcements", role: "status" });
  document.body.append(root, announcements);

  let page, view, due = false;

  function drawNow() {
    due = false;
    render(root, frame({ page, tenants: tenants.data, help }, h("div.stack", { key: page.path.join("/") }, safely(view))));
    document.title = visible(`${page.title} · ${caller.tenant} · Zariba`);
  }

  function draw() {
    if (!due) queueMicrotask(drawNow);
    due = true;
  }

  function navigate() {
    const { path } = route(), first = !page;
    if (JSON.stringify(path) == JSON.stringify(page?.path)) return page.queryChanged();
    page?.close();
    page = new Page(path, draw, attention);
    view = (ROUTES.get(path[0] ?? "")?.[Math.max(path.length - 1, 0)]?.open ?? missing)(page);
    drawNow();
    if (first) return;
    document.getElementById("page").focus({ preventScroll: true });
    scrollTo(0, 0);
  }

  const refresh = () => [...page.sources, ...Object.values(attention)].forEach((source) => source.reload());
  const help = () => showHelp(shortcuts);
  const shortcuts = [
    ...PLACES.map(({ path, name, key }) => ({ keys: `g ${key}`, does: name, run: () => go(link([path])) })),
    { keys: "/", does: "Filter or search", run: () => document.querySelector("[data-filter]")?.focus() },
    { keys: "j", does: "Next row", run: () => moveRow(1) },
    { keys: "k", does: "Previous row", run: () => moveRow(-1) },
    { keys: "r", does: "Refresh now", run: refresh },
    { keys: "?", does: "This list", run: help },
  ];
  const attention = watchAttention(draw);
  const tenants = new Source(async (signal) => (await call("AccessService/WhoAmI", {}, { signal })).tenants, caller.root ? 15000 : 0, draw, new AbortController().signal);

  listen(shortcuts);
  addEventListener("hashchange", navigate);
  addEventListener("acted", refresh);
  // Loading the page afresh leaves nothing of the session in it.
  addEventListener("unauthenticated", () => current().then((still) => still || location.reload(), () => {}));
  setInterval(() => document.hidden || draw(), 1000); // for ages, and for a hub that has fallen silent
  navigate();
}

/** A page that cannot be drawn must not go on showing old data as if it were live. */
function safely(view) {
  try {
    return view();
  } catch (error) {
    console.error(error);
    return card({}, empty("The console could not draw this page.", error.message));
  }
}
