// The queue of questions that sandboxes wait on.

import { may } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { link } from "../lib/router.js";
import { plural } from "../lib/text.js";
import { waitingIn } from "../ui/attention.js";
import { card, empty, filter, heading, loaded, matching } from "../ui/parts.js";
import { questionView } from "../ui/questions.js";
import { sandboxLink } from "../ui/sandboxes.js";
import { PAGE_SIZE } from "../ui/table.js";

/** @type {import("../lib/page.js").Opener} */
export function open(page) {
  page.title = "Approvals";
  const source = page.attention.approvals;

  function queue({ questions = [], silent, more = 0 }) {
    const rows = matching(questions, page.get("q"), ({ sandbox, name, approval }) => [sandbox, name, approval.what, approval.detail, approval.rule]);
    const later = Math.max(rows.length - PAGE_SIZE, 0) + more;
    return [
      silent && h("p.notice.medium", `The hub cannot reach ${plural(silent.length, "sandbox")} with an open question: `, silent.slice(0, PAGE_SIZE).map((id) => [sandboxLink(id), " "])),
      rows.length ? rows.slice(0, PAGE_SIZE).map(questionView)
        : questions.length ? empty("No question matches.") : empty("Nothing waits for an answer.", ["A question comes here when an ", h("code", "ask"), " rule holds an action back."]),
      later > 0 && h("p.note", `${plural(later, "later question")} will show as these are answered.`),
    ];
  }

  return () => [
    heading(page.title, `Actions that are held until a person answers. One that expires is denied.${may("operator") ? "" : " A viewer cannot answer."}`,
      h("a.button", { href: link(["events"], { where: 'kind == "approval" && approval.state != "asked"', range: "7d" }) }, "Earlier answers")),
    card({ title: "Waiting", about: source.data && `${plural(waitingIn(source.data), "question")}, the oldest first`, tools: filter(page, "Filter questions") }, loaded(source, queue)),
  ];
}
