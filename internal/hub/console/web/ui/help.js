// The list of keyboard shortcuts.

import { h } from "../lib/dom.js";
import { setShortcuts, shortcutsOn } from "../lib/keys.js";
import { modal, sheetHead } from "./dialog.js";

/** @param {{keys: string, does: string}[]} shortcuts */
export function showHelp(shortcuts) {
  const all = [...shortcuts, { keys: "Enter", does: "Open the row" }, { keys: "Esc", does: "Close, or leave a field" }];
  modal("help", (dialog) => [
    sheetHead(dialog, "Keyboard shortcuts"),
    h("dl", all.map(({ keys, does }) => h("div", h("dt", does), h("dd", keys.split(" ").map((key) => [" ", h("kbd", key)]))))),
    h("label.check", h("input", { type: "checkbox", checked: shortcutsOn(), onchange: ({ target }) => setShortcuts(target.checked) }), "Use these shortcuts. Tab and Enter reach everything without them."),
  ]);
}
