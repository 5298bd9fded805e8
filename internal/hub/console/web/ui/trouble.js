// Says what an answer about events lacks.

import { h } from "../lib/dom.js";
import { plural } from "../lib/text.js";

/** @param {{partial?: boolean, trouble?: any}} [answer] of EventService */
export function trouble({ partial, trouble } = {}) {
  const notes = [
    partial && "The hub is still counting, so these numbers are too low.",
    trouble?.undecided && `The expression failed on ${plural(trouble.undecided, "event")}, which are left out: ${trouble.firstFailure}.`,
    trouble?.unreadableLogs && `${plural(trouble.unreadableLogs, "log")} could not be read to the end: ${trouble.unreadable?.join("; ")}.`,
  ].filter(Boolean);
  return notes.length > 0 && h("p.notice.medium", { role: "status" }, notes.join(" "));
}
