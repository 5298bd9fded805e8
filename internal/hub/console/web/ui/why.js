// The sheet that says why an event happened.

import { call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { link } from "../lib/router.js";
import { Source } from "../lib/source.js";
import { chainView } from "./chain.js";
import { modal, sheetHead } from "./dialog.js";
import { listing } from "./listing.js";
import { loaded, moment } from "./parts.js";
import { sandboxLink } from "./sandboxes.js";

/** @typedef {import("../lib/dom.js").Child} Child */

/**
 * Opens the chain of an event, from which the reader can go on to that of any event in it.
 * @param {string} sandbox its id
 * @param {number|string} first the event's seq, or 0 for the last that is of note
 * @param {{name?: string, title?: Child, about?: (close: () => void) => Child}} [more] about comes before the chain
 */
export function explain(sandbox, first, { name, title, about } = {}) {
  const trail = [first];
  let chain, record;

  function turn(move) {
    move();
    record = null;
    chain.reset();
    dialog.element.querySelector("header button").focus();
  }

  const refer = (seq) => (seq == chain.data.steps[0].seq ? h("span.mono.dim", `#${seq}`)
    : h("button.link.mono", { "aria-label": `Why event ${seq} happened`, onclick: () => turn(() => trail.push(seq)) }, `#${seq}`));

  // The whole event costs another reading of the log, so it is asked for only when it is opened.
  function loadRecord({ target }) {
    if (!target.open || record) return;
    const query = { sandbox, where: [`seq == ${chain.data.steps[0].seq}`] };
    record = new Source(async (signal) => {
      for (let pageToken; ; ) {
        const { events, nextPageToken } = await call("EventService/SearchEvents", { query, pageSize: 1, pageToken }, { signal });
        if (events) return JSON.stringify(JSON.parse(events[0].json), null, 2);
        if (!(pageToken = nextPageToken)) throw new Error("the hub no longer has this event");
      }
    }, 0, dialog.draw, dialog.signal);
    dialog.draw();
  }

  const dialog = modal("sheet", (dialog) => {
    const step = chain?.data?.steps[0], atFirst = trail.length == 1;
    return [
      sheetHead(dialog, (atFirst && title) || (step ? `Why event ${step.seq} happened` : "Why it happened")),
      h("div.stack",
        atFirst && about ? [about(dialog.close), h("h3.relation", "Why it happened")] : h("p.row.dim",
          !atFirst && h("button.small", { onclick: () => turn(() => trail.pop()) }, "Back"),
          h("span", "In ", sandboxLink(sandbox, name), step?.time && [" at ", moment(step.time), " UTC"]),
          step && h("a", { href: link(["sandboxes", sandbox], { why: step.seq }) }, "Link to this event")),
        chain && loaded(chain, (data) => [
          h("div", chainView(data, refer)),
          h("details", { key: step.seq, ontoggle: loadRecord }, h("summary", "The whole event"), record && loaded(record, listing)),
        ])),
    ];
  });
  chain = new Source(async (signal) => JSON.parse((await call("CaseService/GetChain", { sandbox, seq: trail.at(-1) }, { signal, patient: true })).json), 0, dialog.draw, dialog.signal);
  dialog.draw();
  return dialog;
}
