// Calls the hub's Connect API as JSON. The console has no other way to the hub's data.

import { proof } from "../public/session.js";

const PATIENCE_MS = 60000;

/** A call that failed, with one of Connect's codes. */
export class Failure extends Error {
  /** @param {string} code @param {string} message */
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

/** @typedef {{signal?: AbortSignal, sandbox?: string, patient?: boolean}} Options sandbox is the one whose warden is called; patient is for a call that reads a whole log */

/** Who is signed in, and the tenant that calls act in. @type {import("../public/session.js").Caller} */
export const caller = { name: "", tenant: "", role: "viewer", root: false };

const ROLES = ["viewer", "operator", "admin"];

/** Says what to offer. The hub decides what is allowed. @param {"operator"|"admin"} role */
export const may = (role) => ROLES.indexOf(caller.role) >= ROLES.indexOf(role);

/** @param {string} method as in FleetService/ListSandboxes @param {Options} options */
async function post(method, type, body, { signal, sandbox }) {
  const headers = { ...proof(), "Content-Type": type };
  if (caller.root) headers["Zariba-Tenant"] = caller.tenant;
  if (sandbox) headers["Zariba-Sandbox"] = sandbox;
  const response = await fetch(`/zariba.v1.${method}`, { method: "POST", headers, body, signal }).catch(unanswered);
  if (response.ok) return response;
  // What is not JSON comes from a proxy on the way.
  throw failure(await response.json().catch(() => ({ code: "unreachable", message: `the answer had status ${response.status}` })));
}

function failure({ code, message = code, details = [] }) {
  if (code == "unauthenticated") dispatchEvent(new Event("unauthenticated"));
  const faults = details.filter(({ type }) => type == "zariba.v1.Fault").flatMap(({ debug }) => [debug?.message, debug?.hint]);
  return new Failure(code, [message, ...faults.filter((line) => line && !message.includes(line))].join("\n"));
}

function unanswered(error) {
  throw new Failure("unreachable", error.name == "TimeoutError" ? "the hub did not answer in time" : "the hub does not answer");
}

/** @param {string} method @param {object} [request] @param {Options} [options] @returns {Promise<any>} */
export async function call(method, request = {}, options = {}) {
  const signal = AbortSignal.any([AbortSignal.timeout(options.patient ? 10 * PATIENCE_MS : PATIENCE_MS), options.signal].filter(Boolean));
  const response = await post(method, "application/json", JSON.stringify(request), { ...options, signal });
  return response.json().catch(unanswered);
}

/**
 * Yields the messages of a server stream. Each comes after a byte of flags and four of length; the last has
 * the outcome, so a stream that is cut short fails.
 * @param {string} method @param {object} request @param {Options} [options]
 */
export async function* stream(method, request, options = {}) {
  const json = new TextEncoder().encode(JSON.stringify(request));
  const head = new DataView(new ArrayBuffer(5));
  head.setUint32(1, json.length);
  const reader = (await post(method, "application/connect+json", new Blob([head, json]), options)).body.getReader();
  let unread = new Uint8Array();

  async function take(length) {
    const bytes = new Uint8Array(length);
    for (let filled = 0; filled < length; ) {
      if (!unread.length) unread = (await reader.read().catch(unanswered)).value ?? unanswered({});
      const part = unread.subarray(0, length - filled);
      bytes.set(part, filled);
      filled += part.length;
      unread = unread.subarray(part.length);
    }
    return bytes;
  }

  try {
    for (;;) {
      const prefix = new DataView((await take(5)).buffer);
      const message = JSON.parse(new TextDecoder().decode(await take(prefix.getUint32(1))));
      if (!(prefix.getUint8(0) & 2)) yield message;
      else if (message.error) throw failure(message.error);
      else return;
    }
  } finally {
    reader.cancel().catch(() => {}); // it has failed already
  }
}
