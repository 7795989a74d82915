// Numbers, times and limits, to and from text.

/** @import { Rule, Session } from "./types.js" */

/** @type {Record<string, number>} By the first letter of a window's unit. */
const UNIT_SECONDS = { s: 1, m: 60, h: 3600, d: 86_400 };

/** @param {number} value */
export const formatNumber = (value) => value.toLocaleString("en");

/**
 * In UTC. The date is omitted if it is the date of `now`.
 * @param {string} instant
 * @param {string} [now]
 */
export function formatTime(instant, now) {
  const [date, time] = [instant.slice(0, 10), instant.slice(11, 19)];
  return now?.startsWith(date) ? time : `${date} ${time}`;
}

/**
 * A month counts as 31 days.
 * @param {string} window such as "minute" or "15m"
 */
export function getWindowSeconds(window) {
  const [, count, unit] = /^(\d*)(.)/.exec(window === "month" ? "31d" : window) ?? [];
  return Number(count || 1) * UNIT_SECONDS[unit];
}

/**
 * Reads ASCII, Arabic-Indic, Persian and full-width digits. Throws on any other character.
 * @param {string} text
 * @param {number} minimum
 */
export function parseCount(text, minimum) {
  // In each of these ranges, the low four bits of a code point are its digit's value.
  const digits = text.replace(/[\u0660-\u0669\u06f0-\u06f9\uff10-\uff19]/g, (digit) => `${digit.charCodeAt(0) % 16}`);
  const count = Number(digits);
  if (!/^\d+$/.test(digits) || count < minimum) {
    throw new Error(`Enter a whole number of ${minimum} or more, in digits only, such as 1500. Nothing was changed.`);
  }
  if (!Number.isSafeInteger(count)) throw new Error("This number is too large. Nothing was changed.");
  return count;
}

/** @param {Rule} rule */
export const formatUnit = (rule) => (rule.window ? `per ${rule.window}` : "concurrent");

/**
 * Returns "" unless `limit` is above the ceiling.
 * @param {Session} session
 * @param {Rule | undefined} rule
 * @param {unknown} limit
 */
export function formatCeilingWarning({ ceiling, window }, rule, limit) {
  const isAbove = ceiling !== null && rule?.window === window && Number(limit) > ceiling;
  return isAbove ? `Above the ceiling of ${formatNumber(ceiling)} per ${window}, which still applies.` : "";
}
