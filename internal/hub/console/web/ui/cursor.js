// Pages through a list that the hub gives newest first, with a token for what is older.

import { h } from "../lib/dom.js";

/** The tokens that have led to the page in view. They are dropped when the question changes. */
export class Cursor {
  #tokens = [];
  #question;

  /** The token to ask with. @param {any} [question] all else that is asked */
  token(question) {
    if (JSON.stringify(question) != this.#question) this.#tokens = [];
    this.#question = JSON.stringify(question);
    return this.#tokens.at(-1);
  }

  /** @param {import("../lib/source.js").Source<any>} source @param {string|false} [next] @param {string} [about] */
  footer(source, next, about) {
    const turn = (name, possible, move) => h("button", {
      "aria-disabled": !possible,
      onclick() {
        if (!possible || source.outdated) return;
        move();
        source.reset();
      },
    }, name);
    return (next || this.#tokens.length > 0) && h("footer",
      h("span.dim", `Page ${this.#tokens.length + 1}`, about && ` · ${about}`),
      h("div.row", turn("Newer", this.#tokens.length > 0, () => this.#tokens.pop()), turn("Older", next, () => this.#tokens.push(next))));
  }
}
