// The console's URLs. They are fragments, so the gateway serves one page for all of them.

import { createElement, renderText } from "./dom.js";

/** @import { Caller, Subject } from "./types.js" */

/** @param {Subject} subject */
export const getSubjectUrl = ({ store, install }) =>
  `#/stores/${encodeURIComponent(store)}${install ? `/installs/${encodeURIComponent(install)}` : ""}`;

/**
 * Returns undefined unless `hash` is the URL of a store or an install.
 * @param {string} hash
 */
export function parseSubjectUrl(hash) {
  const match = /^#\/stores\/([^/]+)(?:\/installs\/([^/]+))?$/.exec(hash);
  try {
    return match ? { store: decodeURIComponent(match[1]), install: decodeURIComponent(match[2] ?? "") } : undefined;
  } catch {
    return undefined;
  }
}

/** @param {Subject} subject */
export const formatSubject = ({ store, install }) => `${install ? `install ${install} of ` : ""}store ${store}`;

/** @param {string} store */
export const renderStoreLink = (store) => createElement("a", { href: getSubjectUrl({ store }) }, renderText(store));

/** @type {(store: string, caller: Partial<Caller>) => HTMLElement | null} */
export function renderCaller(store, { install, key_id }) {
  if (install) return createElement("a", { href: getSubjectUrl({ store, install }) }, "install ", renderText(install));
  return key_id ? createElement("span", {}, "merchant key ", renderText(key_id)) : null;
}
