// The audit log: of all stores as a view, and of one store as a card.

import { createElement, renderCard, renderHeading, renderNote, renderTable, renderText } from "./dom.js";
import { formatNumber, formatTime } from "./format.js";
import { createListLoader } from "./loader.js";
import { renderCaller, renderStoreLink } from "./routes.js";

/** @import { AuditEntry, View } from "./types.js" */

/** @type {Record<string, string>} */
const ACTION_LABELS = {
  change_limits: "Changed overrides",
  reset_window: "Reset the window",
  correct_month: "Corrected the month",
  release_record: "Released a record",
  delete_record: "Deleted a record",
  erase_records: "Erased all records",
};

/**
 * Lifts `rules` to the top level. The reason has its own column.
 * @param {AuditEntry["old"]} values
 */
function flattenValues(values) {
  const { rules, reason: _, ...fields } = values ?? {};
  return new Map([...Object.entries(fields), ...Object.entries(rules ?? {})]);
}

/** @type {(name: string, value: unknown) => string} */
function formatAuditValue(name, value) {
  if (typeof value === "number") return formatNumber(value);
  if (name === "blocked") return value ? "yes" : "no";
  return name === "expires_at" && value ? formatTime(`${value}`) : `${value ?? "none"}`;
}

/**
 * One line for each value that changed.
 * @param {AuditEntry} entry
 */
function renderChanges(entry) {
  const [before, after] = [flattenValues(entry.old), flattenValues(entry.new)];
  return [...new Set([...before.keys(), ...after.keys()])].map((name) => {
    const [oldText, newText] = [before, after].map((values) => formatAuditValue(name, values.get(name)));
    return oldText !== newText && renderNote(`${name}: ${oldText} → ${newText}`);
  });
}

/** @type {(view: View, store?: string) => HTMLElement} */
export function renderAuditCard(view, store) {
  /** @param {AuditEntry} entry */
  const renderCells = (entry) => [
    createElement("time", {}, formatTime(entry.at)),
    renderText(entry.actor),
    store
      ? (renderCaller(store, entry) ?? "store")
      : [renderStoreLink(entry.store), renderNote(renderCaller(entry.store, entry))],
    [
      ACTION_LABELS[entry.action] ?? entry.action,
      entry.record && renderNote("key: ", renderText(entry.record.key)),
      ...renderChanges(entry),
    ],
    entry.reason && renderText(entry.reason),
  ];
  const columns = ["Time", "Token", store ? "Target" : "Store", "Change", "Reason"];
  const loader = createListLoader(view, {
    path: ["audit"],
    field: "entries",
    query: { store },
    pageSize: store ? 5 : undefined,
    interval: 30_000,
    /** @param {AuditEntry[]} entries */
    render: (entries) => [renderTable(columns, entries.map(renderCells), "No changes in the last 90 days.")],
  });
  return renderCard(store ? "Audit log" : "Changes", renderNote("Last 90 days, latest first"), loader.element);
}

/** @param {View} view */
export const renderAuditView = (view) => [renderHeading(["Audit log"]), renderAuditCard(view)];
