// Data that a view shows, asked for again while the tab is in sight.

/** @template T */
export class Source {
  /** The last answer, which is kept through later failures. @type {T|undefined} */
  data;
  /** Why the last try failed. @type {import("./api.js").Failure|undefined} */
  error;
  /** When data came, in milliseconds. */
  at = 0;
  /** When the try under way began, or 0. */
  since = 0;
  /** The longest pause after a slow answer, in milliseconds. */
  longestPause = 60000;
  /** Whether data answers an earlier question. */
  outdated = false;
  #load; #every; #changed; #stop; #timer; #current;

  /**
   * @param {(signal: AbortSignal) => Promise<T>} load
   * @param {number|((data?: T) => number)} every milliseconds between loads; 0 for never again
   * @param {() => void} changed
   * @param {AbortSignal} stop
   */
  constructor(load, every, changed, stop) {
    this.#load = load;
    this.#every = typeof every == "function" ? every : () => every;
    this.#changed = changed;
    this.#stop = stop;
    document.addEventListener("visibilitychange", () => !document.hidden && !this.since && this.live && this.reload(), { signal: stop });
    this.reload();
  }

  get live() {
    return this.#every(this.data) > 0;
  }

  /** Loads now, in place of any try under way. */
  async reload() {
    if (this.#stop.aborted) return;
    clearTimeout(this.#timer);
    this.#current?.abort();
    const signal = AbortSignal.any([(this.#current = new AbortController()).signal, this.#stop]);
    this.since = Date.now();
    const { data, error } = await this.#load(signal).then((data) => ({ data }), (error) => ({ error }));
    if (signal.aborted) return;
    this.error = error;
    if (!error || this.outdated) [this.data, this.at, this.outdated] = [data, Date.now(), false];
    // What is slow to answer is asked less often, so that an open tab takes a bounded share of the hub.
    const pause = Math.max(this.#every(this.data), Math.min(4 * (Date.now() - this.since), this.longestPause));
    this.since = 0;
    if (this.live) this.#timer = setTimeout(() => document.hidden || this.reload(), pause);
    this.#changed();
  }

  /** Loads the answer to a new question. The old one stays in view until then, with the control that has focus. */
  reset() {
    this.outdated = true;
    this.reload();
    this.#changed();
  }
}
