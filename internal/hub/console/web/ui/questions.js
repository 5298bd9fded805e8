// A question that waits for a person, and its answer.

import { call, may } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { command, duration, millis, plural } from "../lib/text.js";
import { confirmAction } from "./dialog.js";
import { icon } from "./icons.js";
import { ago, facts, tag } from "./parts.js";
import { sandboxLink } from "./sandboxes.js";

/** @typedef {{sandbox: string, name?: string, approval: Record<string, any>}} Question as in cases.proto */

/** @param {Question} question */
const details = ({ sandbox, name, approval }) => facts([
  ["Detail", approval.detail && h("code", approval.detail)],
  ["Sandbox", [sandboxLink(sandbox, name), h("span.dim", " · asked ", ago(approval.asked))]],
  ["Process", approval.command && h("code", command(approval.command))],
  ["Rule", [h("code", approval.rule), approval.reason && [": ", h("bdi", approval.reason)]]],
]);

/** @param {Question} question */
export function questionView(question) {
  const { what, id, expires } = question.approval, left = millis(expires) - Date.now();
  return h("article.question", { key: `${question.sandbox} ${id}`, "data-row": true, tabindex: -1, "aria-label": what },
    h("header",
      h("h3", h("code", what)),
      h("div.row",
        expires && tag(left > 0 ? `${duration(left)} left` : "expired", left < 30000 ? "bad" : "medium", "clock"),
        may("operator") && [
          h("button.bad", { onclick: () => answer(question, false) }, icon("close"), "Reject"),
          h("button", { onclick: () => answer(question, true) }, icon("check"), "Approve"),
        ])),
    details(question));
}

/** The dialog repeats the question, since the list may have moved under the pointer. @param {Question} question */
function answer(question, approve) {
  const verb = approve ? "Approve" : "Reject";
  confirmAction({
    title: `${verb} this?`, verb, grave: !approve,
    body: [
      h("p.notice", h("code", question.approval.what)),
      details(question),
      h("label.check", h("input", { type: "checkbox", name: "forRun" }), "Also for the rest of the run, when this rule asks about the same destination or tool"),
    ],
    async run({ forRun }) {
      const { settled } = await call("WardenService/AnswerApproval", { id: question.approval.id, approve, forRun: Boolean(forRun) }, { sandbox: question.sandbox });
      return `${approve ? "Approved" : "Rejected"} ${plural(settled, "question")}`;
    },
  });
}
