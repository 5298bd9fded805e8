// Keyboard shortcuts. None of them changes anything in the hub.

const SETTING = "zariba.shortcuts";

/** Single keys get in the way of some screen readers and of dictation, so they can be turned off. */
export const shortcutsOn = () => localStorage.getItem(SETTING) != "off";

/** @param {boolean} on */
export const setShortcuts = (on) => localStorage.setItem(SETTING, on ? "on" : "off");

/** @typedef {{keys: string, does: string, run: () => void}} Shortcut keys is one key, or two with a space between */

/** @param {Shortcut[]} shortcuts */
export function listen(shortcuts) {
  let first = "", pressed = 0;
  addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || (event.altKey && !event.getModifierState("AltGraph")) || event.key == "Shift" || document.querySelector("dialog")) return;
    if (event.target.matches?.("input:not([type=checkbox]), textarea, select")) {
      if (event.key == "Escape") leave(event);
      return;
    }
    if (!shortcutsOn()) return;
    const keys = first && event.timeStamp - pressed < 3000 ? `${first} ${event.key}` : event.key;
    [first, pressed] = [shortcuts.some((s) => s.keys.startsWith(keys + " ")) ? keys : "", event.timeStamp];
    const shortcut = shortcuts.find((s) => s.keys == keys);
    if (shortcut) {
      event.preventDefault();
      shortcut.run();
    }
  });
}

/** Leaves a field as it is, for the card that holds it. */
function leave(event) {
  event.preventDefault();
  (event.target.closest("[data-keeps-focus]") ?? document.querySelector("main")).focus({ preventScroll: true });
}

/** Moves focus to the main link of the next row, or with -1 the one before. @param {1|-1} step */
export function moveRow(step) {
  const here = document.activeElement.closest("[data-row]") ?? document.activeElement;
  const side = step > 0 ? Node.DOCUMENT_POSITION_FOLLOWING : Node.DOCUMENT_POSITION_PRECEDING;
  const rows = [...document.querySelectorAll("main [data-row]")].filter((row) => row.checkVisibility() && here.compareDocumentPosition(row) & side);
  const row = rows.at(step > 0 ? 0 : -1);
  (row?.querySelector("a[href], button.link") ?? row)?.focus();
}
