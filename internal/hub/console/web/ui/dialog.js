// Modal dialogs, and the line that says what an action came to.

import { h, render } from "../lib/dom.js";
import { sentence } from "../lib/text.js";
import { icon } from "./icons.js";
import { errorLines } from "./parts.js";

/** @typedef {import("../lib/dom.js").Child} Child */

let opened = 0;

/**
 * Opens a dialog, whose view must have an element with the id that it is given, as its name.
 * The browser keeps focus inside, closes it on Escape, and gives focus back.
 * @param {string} kind a class
 * @param {(dialog: {id: string, close: () => void}) => Child} view
 */
export function modal(kind, view) {
  const element = document.createElement("dialog");
  const closed = new AbortController();
  const dialog = {
    element,
    id: `dialog-${++opened}`,
    signal: closed.signal,
    close: () => element.close(),
    draw: () => render(element, view(dialog)),
  };
  element.className = kind;
  element.setAttribute("aria-labelledby", dialog.id);
  element.addEventListener("close", () => {
    closed.abort();
    element.remove();
    if (document.activeElement == document.body && !document.querySelector("dialog")) document.querySelector("main").focus({ preventScroll: true });
  });
  element.addEventListener("click", ({ target, ctrlKey, metaKey }) => !ctrlKey && !metaKey && target.closest("a")?.href == location.href && dialog.close());
  addEventListener("hashchange", dialog.close, { signal: closed.signal });
  document.body.append(element);
  dialog.draw();
  element.showModal();
  return dialog;
}

/** The title of a dialog that asks nothing. @param {{id: string, close: () => void}} dialog @param {Child} title */
export const sheetHead = ({ id, close }, title) => h("header", h("h2", { id }, title), h("button.quiet", { onclick: close }, icon("close"), "Close"));

/**
 * Asks before an action and carries it out. If it fails, the dialog stays, with the reason and all that was typed.
 * Focus starts on the first field or on Cancel, so that a stray Enter does nothing.
 * @param {object} question
 * @param {string} question.title
 * @param {Child} question.body its named fields are passed to run
 * @param {string} question.verb
 * @param {boolean} [question.grave]
 * @param {boolean} [question.wide]
 * @param {(fields: Record<string, string>) => Promise<string|{warning: string}>} question.run returns what to tell the user
 */
export function confirmAction({ title, body, verb, grave, wide, run }) {
  let busy = false, problem;
  const dialog = modal(wide ? "wide" : "", ({ id, close }) => h("form", { onsubmit: submit },
    h("h2", { id }, title),
    h("div.stack", body),
    problem && h("div.notice.bad", { role: "alert" }, errorLines(problem)),
    h("footer",
      h("button", { type: "button", onclick: close }, busy ? "Close" : "Cancel"),
      h("button.primary", { class: grave && "bad", "aria-disabled": busy }, busy ? "Working…" : verb))));

  async function submit(event) {
    event.preventDefault();
    if (busy) return;
    [busy, problem] = [true, null];
    dialog.draw();
    try {
      const outcome = await run(Object.fromEntries(new FormData(event.target)));
      dialog.close();
      announce(outcome.warning ?? outcome, outcome.warning ? "medium" : "good");
    } catch (error) {
      [busy, problem] = [false, error.message];
      if (dialog.signal.aborted) announce(`${verb} failed: ${problem}`, "bad");
      else dialog.draw();
    }
    dispatchEvent(new Event("acted"));
  }
}

let fading;

/** Says something without taking focus. Bad news stays until it is dismissed. @param {string} message */
export function announce(message, tone = "good") {
  const region = document.getElementById("announcements");
  const dismiss = () => render(region, null);
  clearTimeout(fading);
  render(region, h("p.notice", { class: tone }, h("span", sentence(message)), h("button.quiet", { onclick: dismiss }, "Dismiss")));
  if (tone == "good") fading = setTimeout(dismiss, 10000);
}
