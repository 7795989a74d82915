// Finds, releases and deletes idempotency records.

import { callApi, getSubjectPath } from "./api.js";
import { canWrite, openDialog, renderWriteButton } from "./dialog.js";
import {
  createElement,
  createForm,
  createInput,
  createSelect,
  renderActions,
  renderCard,
  renderField,
  renderNote,
  renderSubmit,
  renderTable,
  renderText,
} from "./dom.js";
import { formatTime } from "./format.js";
import { createListLoader } from "./loader.js";
import { formatSubject, renderCaller } from "./routes.js";

/** @import { FormValues, IdempotencyRecord, Query, Subject, View } from "./types.js" */

/** @type {Record<string, string>} */
const STATE_LABELS = { outcome_unknown: "Outcome unknown", running: "Running", answered: "Completed" };

/** @type {(store: string, record: IdempotencyRecord) => string[]} */
function getRecordPath(store, { install, key_id, key }) {
  return [...getSubjectPath({ store, install }), "keys", key_id, "records", key];
}

/** @type {(view: View, store: string, record: IdempotencyRecord) => void} */
function openReleaseDialog(view, store, record) {
  openDialog(view, {
    title: `Release ${record.key}`,
    description: `Its next request runs. First check at the origin that ${record.method} ${record.path} had no effect.`,
    confirmText: "Release",
    isDestructive: true,
    async submit({ reason }) {
      await assertRecordUnchanged(store, record);
      const query = { scope: record.scope, reason };
      await callApi([...getRecordPath(store, record), "release"], { method: "POST", query });
      return `Released ${record.key}.`;
    },
  });
}

/** @type {(view: View, store: string, record: IdempotencyRecord) => void} */
function openDeletionDialog(view, store, record) {
  openDialog(view, {
    title: `Delete the record of ${record.key}`,
    description: `The next request with this key runs ${record.method} ${record.path} again. This cannot be undone.`,
    confirmText: "Delete record",
    isDestructive: true,
    async submit({ reason }) {
      await assertRecordUnchanged(store, record);
      await callApi(getRecordPath(store, record), { method: "DELETE", query: { scope: record.scope, reason } });
      return `Deleted the record of ${record.key}.`;
    },
  });
}

/**
 * The client may have retried since the search.
 * @type {(store: string, record: IdempotencyRecord) => Promise<void>}
 */
async function assertRecordUnchanged(store, record) {
  const current = await callApi(getRecordPath(store, record), { query: { scope: record.scope } });
  if (current.request_id !== record.request_id || current.state !== record.state) {
    throw new Error("This record changed after it was listed, so it was kept. Cancel, and check its current state.");
  }
}

/**
 * Erases an install's records or, on a store's page, a merchant key's.
 * @type {(view: View, subject: Subject) => void}
 */
function openErasureDialog(view, subject) {
  openDialog(view, {
    title: `Erase all records of ${subject.install ? "" : "a merchant key of "}${formatSubject(subject)}`,
    description: "Its stored responses are deleted, and each of its keys can run again. This cannot be undone.",
    confirmText: "Erase records",
    isDestructive: true,
    fields: [!subject.install && renderField("Merchant key ID", createInput("keyId"))],
    async submit({ keyId, reason }) {
      const path = [...getSubjectPath(subject), ...(subject.install ? [] : ["keys", keyId]), "records"];
      await callApi(path, { method: "DELETE", query: { reason } });
      return "Erased the records.";
    },
  });
}

/** @type {(view: View, store: string, record: IdempotencyRecord) => Parameters<typeof renderTable>[1][number]} */
function renderRecordCells(view, store, record) {
  const { key, state, status, install } = record;
  const isUnknown = state === "outcome_unknown";
  const cells = [
    [renderText(key), record.scope && renderNote(`scope ${record.scope.slice(0, 8)}`)],
    [renderCaller(store, record), install && renderNote("credential ", renderText(record.key_id))],
    [renderText(`${record.method} ${record.path}`), renderNote(`request ${record.request_id}`)],
    createElement("span", isUnknown ? "badge" : "", `${STATE_LABELS[state]}${status ? `: ${status}` : ""}`),
    createElement("time", {}, formatTime(record.expires_at)),
  ];
  const actions = renderActions(
    isUnknown &&
      renderWriteButton(view, "Release", () => openReleaseDialog(view, store, record), { ariaLabel: `Release ${key}` }),
    renderWriteButton(view, "Delete", () => openDeletionDialog(view, store, record), {
      ariaLabel: `Delete ${key}`,
      className: "danger",
    }),
  );
  return canWrite(view) ? [...cells, actions] : cells;
}

/**
 * A search calls each caller's object, so none runs until the operator asks.
 * @type {(view: View, subject: Subject) => HTMLElement}
 */
export function renderRecords(view, subject) {
  const { store, install } = subject;
  const results = createElement("div");
  /** @type {((query: Query) => void) | undefined} */
  let setQuery;

  /** @type {(records: IdempotencyRecord[], query: Query) => HTMLElement[]} */
  const render = (records, { key, state }) => [
    renderTable(
      ["Key", "Caller", "Request", "State", "Expires", ...(canWrite(view) ? [""] : [])],
      records.map((record) => renderRecordCells(view, store, record)),
      key && !state
        ? `No record has the key "${key}" in ${formatSubject(subject)}. It is unused, unrecorded or expired.`
        : "No record matches.",
    ),
  ];

  /** @param {FormValues} values */
  function search({ key, state }) {
    if (!key && !state) throw new Error("Enter a key or select a state.");
    const query = { key, state, install };
    if (setQuery) return setQuery(query);
    const loader = createListLoader(view, { path: ["stores", store, "records"], field: "records", query, render });
    results.append(loader.element);
    setQuery = loader.setQuery;
  }

  return renderCard(
    "Records",
    renderWriteButton(view, "Erase records", () => openErasureDialog(view, subject), { className: "danger" }),
    createForm(
      search,
      renderField("Idempotency key", createInput("key")),
      renderField("State", createSelect("state", [["", "Any"], ...Object.entries(STATE_LABELS)])),
      renderSubmit("Find"),
    ),
    results,
  );
}
