// The list of all sandboxes.

import { heading } from "../ui/parts.js";
import { sandboxTable } from "../ui/sandboxes.js";

/** @type {import("../lib/page.js").Opener} */
export function open(page) {
  page.title = "Sandboxes";
  const list = sandboxTable(page);
  return () => [heading(page.title, "All that have enrolled with this hub, the newest first."), list()];
}
