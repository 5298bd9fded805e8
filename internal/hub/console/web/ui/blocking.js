// Asks before a destination is blocked or opened for the whole fleet.

import { call, caller } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { plural } from "../lib/text.js";
import { confirmAction } from "./dialog.js";
import { field } from "./parts.js";

const LENGTHS = [["86400s", "A day"], ["3600s", "An hour"], ["604800s", "A week"], ["2592000s", "30 days"], ["forever", "Until it is lifted"]];

/** Says what was done, and how far that has got. @param {string} done @param {{acknowledged?: number, pending?: string[]}} [delivery] */
export function delivered(done, { acknowledged = 0, pending } = {}) {
  const message = `${done}. ${plural(acknowledged, "sandbox has", "sandboxes have")} acknowledged`;
  return pending ? { warning: `${message}; ${plural(pending.length, "has", "have")} not yet, and the hub goes on trying` } : message;
}

/** @param {string} [target] without one, the dialog asks for it @param {string} [reason] */
export function block(target, reason = "") {
  confirmAction({
    title: "Block a destination", verb: "Block", grave: true,
    body: [
      h("p", "Every sandbox of ", h("b", caller.tenant), " loses ", target ? h("code", target) : "it", " at once, with all that is open to it."),
      !target && field("Destination", h("input.mono", { name: "target", required: true, spellcheck: "false" }), "A name, *.example.com, an address or a range."),
      field("Reason", h("input", { name: "reason", required: true, maxlength: 500, value: reason }), "Sandboxes are told it."),
      field("For", h("select", { name: "length" }, LENGTHS.map(([value, text]) => h("option", { value }, text)))),
      caller.root && h("label.check", h("input", { type: "checkbox", name: "all" }), "For every tenant"),
    ],
    async run(form) {
      const length = form.length == "forever" ? { forever: true } : { duration: form.length };
      const { block, delivery } = await call("LoopService/Block", { target: target ?? form.target.trim(), reason: form.reason, allTenants: Boolean(form.all), ...length });
      return delivered(`Blocked ${block.target}`, delivery);
    },
  });
}

/** @param {{target: string, allTenants?: boolean}} block @param {boolean} [proposal] it is not in force */
export function unblock({ target, allTenants }, proposal) {
  confirmAction({
    title: proposal ? "Reject this proposal?" : "Lift this block?", verb: proposal ? "Reject" : "Unblock",
    body: h("p", h("code", target), proposal ? " stays as it is." : " is open again to the sandboxes whose policies allow it.", " No finding will block it for the next day."),
    async run() {
      const { delivery, stillClosed } = await call("LoopService/Unblock", { target, allTenants });
      if (proposal) return `Rejected the proposal to block ${target}`;
      return stillClosed ? { warning: `Lifted the block, but ${target} stays closed: ${stillClosed.join("; ")}` } : delivered(`Lifted the block on ${target}`, delivery);
    },
  });
}
