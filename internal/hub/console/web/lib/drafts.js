// Keeps unsaved work for as long as the browser's tab lives, through other pages and the end of a session.

import { caller } from "./api.js";

const PREFIX = "zariba.draft.1 ";

const keyOf = (name) => PREFIX + JSON.stringify([caller.tenant, caller.name, name]);

/** @param {string} name */
export const readDraft = (name) => JSON.parse(sessionStorage.getItem(keyOf(name)));

/** Reports whether the browser had room for it. @param {string} name @param {object} draft */
export function keepDraft(name, draft) {
  try {
    sessionStorage.setItem(keyOf(name), JSON.stringify(draft));
    return true;
  } catch {
    return false;
  }
}

/** @param {string} name */
export const dropDraft = (name) => sessionStorage.removeItem(keyOf(name));

export const dropDrafts = () => Object.keys(sessionStorage).filter((key) => key.startsWith(PREFIX)).forEach((key) => sessionStorage.removeItem(key));
