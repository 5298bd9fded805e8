// The browser's half of a session. The other half is a cookie, which browsers also send to every other port
// of the hub's host. This half lies in storage that only this origin can read, and the hub wants both.

const PATH = "/console/session";
const KEY = "zariba.key";
const ENDED = "zariba.ended";

/** @typedef {{name: string, tenant: string, role: "viewer"|"operator"|"admin", root: boolean}} Caller */

/** The header that every call must carry. */
export const proof = () => ({ "Zariba-Console": localStorage.getItem(KEY) ?? "none" });

/** @param {Response} response */
async function read(response) {
  const body = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(body.message ?? `the hub answered with status ${response.status}`);
  return body;
}

/** @returns {Promise<Caller?>} who is signed in, if anyone */
export async function current() {
  const key = localStorage.getItem(KEY);
  if (!key) return null;
  const response = await fetch(PATH, { headers: proof() });
  if (response.status != 401) return read(response);
  if (key != localStorage.getItem(KEY)) return current(); // another tab has signed in meanwhile
  localStorage.removeItem(KEY);
  sessionStorage.setItem(ENDED, "yes");
  return null;
}

/** @param {string} token @returns {Promise<Caller>} */
export async function signIn(token) {
  const headers = { ...proof(), "Content-Type": "application/json" };
  const { key, ...caller } = await read(await fetch(PATH, { method: "POST", headers, body: JSON.stringify({ token }) }));
  localStorage.setItem(KEY, key);
  return caller;
}

export async function signOut() {
  const response = await fetch(PATH, { method: "DELETE", headers: proof() });
  if (response.status != 401) await read(response);
  localStorage.removeItem(KEY);
  location.reload();
}

/** Reports, once, that a session ended without its user's asking. */
export function hasEnded() {
  const ended = sessionStorage.getItem(ENDED) != null;
  sessionStorage.removeItem(ENDED);
  return ended;
}

/** Calls back when another tab signs in or out. @param {() => void} changed */
export function watch(changed) {
  addEventListener("storage", (event) => (event.key == KEY || event.key == null) && changed());
}
