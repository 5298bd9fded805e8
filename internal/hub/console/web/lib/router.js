// Keeps the page and its filters in the address's fragment, so that any view can be bookmarked or sent.

/** @typedef {{path: string[], query: URLSearchParams}} Route */

/** @returns {Route} */
export function route() {
  const [, path, query] = /^#?\/?([^?]*)\??(.*)$/s.exec(location.hash);
  return { path: path.split("/").filter(Boolean).map(decode), query: new URLSearchParams(query) };
}

function decode(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part;
  }
}

/** @param {string[]} path @param {Record<string, string|number|null|undefined>} [query] empty values are left out */
export function link(path, query = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value)).toString();
  return "#/" + path.map((part) => encodeURIComponent(part.toWellFormed())).join("/") + (search && "?" + search);
}

/** The present address with some of its query changed. @param {Record<string, string|number|null>} changes */
export function linkWith(changes) {
  const { path, query } = route();
  return link(path, { ...Object.fromEntries(query), ...changes });
}

/** @param {string} href from link */
export function go(href) {
  location.hash = href;
}
