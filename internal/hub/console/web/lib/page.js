// What a page is given: its address, its data, and a way to be drawn again.

import { linkWith, route } from "./router.js";
import { Source } from "./source.js";

/** @typedef {(page: Page) => () => import("./dom.js").Child} Opener sets a page up, and returns its view */

export class Page {
  /** For the browser's tab. */
  title = "";
  /** @type {Source<any>[]} */
  sources = [];
  #closed = new AbortController();
  /** @type {{source: Source<any>, names: string[], asked: string}[]} */
  #questions = [];

  /** @param {string[]} path @param {() => void} draw @param {import("../ui/attention.js").Attention} attention */
  constructor(path, draw, attention) {
    this.path = path;
    this.draw = draw;
    this.attention = attention;
  }

  /** A value of the address's query. @param {string} name */
  get(name, fallback = "") {
    return route().query.get(name) ?? fallback;
  }

  /** Changes the query, with no new entry in the history. @param {Record<string, string|number|null>} changes */
  set(changes) {
    history.replaceState(null, "", linkWith(changes));
    this.queryChanged();
  }

  queryChanged() {
    for (const question of this.#questions) {
      const asked = this.#values(question.names);
      if (asked != question.asked) question.source.reset();
      question.asked = asked;
    }
    this.draw();
  }

  #values(names) {
    return JSON.stringify(names.map((name) => this.get(name)));
  }

  /**
   * @template T
   * @param {(signal: AbortSignal) => Promise<T>} load
   * @param {number|((data?: T) => number)} every
   * @param {string[]} [names] the values of the query that load depends on
   */
  source(load, every, names = []) {
    const source = new Source(load, every, this.draw, this.#closed.signal);
    this.sources.push(source);
    this.#questions.push({ source, names, asked: this.#values(names) });
    return source;
  }

  close() {
    this.#closed.abort();
  }
}
