// The runtime behaviour that the gateway needs, which `compatibility_date` and `compatibility_flags` select.

/** No earlier date is supported, whatever the flags. Before it, `fetch` rejects the `cache` option. */
const OLDEST_DATE = "2024-11-11";

/** In order of date. Each is enabled from its `date`, or by its `enableFlag`. */
const REQUIRED_FEATURES = [
  { date: "2024-04-03", enableFlag: "rpc", disableFlag: "no_rpc" },
  { date: "2024-04-29", enableFlag: "brotli_content_encoding", disableFlag: "no_brotli_content_encoding" },
  { date: OLDEST_DATE, enableFlag: "cache_option_enabled", disableFlag: "cache_option_disabled" },
  // Without `FinalizationRegistry`, the wasm memory of an evicted object is never freed.
  { date: "2025-05-05", enableFlag: "enable_weak_ref", disableFlag: "disable_weak_ref" },
  // Without it, `deleteAll` keeps the alarm and its table, so an idle object keeps billable storage.
  { date: "2026-02-24", enableFlag: "delete_all_deletes_alarm", disableFlag: "delete_all_preserves_alarm" },
];
const MINIMUM_DATE = REQUIRED_FEATURES[REQUIRED_FEATURES.length - 1].date;

/**
 * @param {{ compatibility_date?: unknown, compatibility_flags?: string[] }} environment
 * @returns {Generator<string>} the message of each error
 */
export function* findCompatibilityErrors({ compatibility_date: date, compatibility_flags: flags = [] }) {
  for (const { disableFlag } of REQUIRED_FEATURES.filter(({ disableFlag }) => flags.includes(disableFlag))) {
    yield `compatibility_flags: ${disableFlag} disables a feature that the gateway needs; remove it`;
  }
  if (date === undefined) return yield `compatibility_date: is not set; use ${MINIMUM_DATE} or later`;
  // `Date` accepts other formats, and rolls February 30 over into March.
  if (typeof date !== "string" || new Date(date).toJSON()?.slice(0, 10) !== date) {
    return yield `compatibility_date: ${JSON.stringify(date)} is not a valid date; write it as "YYYY-MM-DD"`;
  }
  const message = `compatibility_date: ${date} is too old for the gateway`;
  if (date < OLDEST_DATE) return yield `${message}; use ${MINIMUM_DATE} or later`;
  const missing = REQUIRED_FEATURES.filter((feature) => date < feature.date && !flags.includes(feature.enableFlag));
  if (missing.length === 0) return;
  const missingFlags = missing.map(({ enableFlag }) => enableFlag).join(" and ");
  yield `${message}; use ${missing.at(-1)?.date} or later, or add ${missingFlags} to compatibility_flags`;
}
