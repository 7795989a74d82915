// Overrides and blocks: their table cells, and the dialogs that change them.

import { callApi, getSubjectPath, hasStatus, refreshSession } from "./api.js";
import { canWrite, openDialog, renderWriteButton } from "./dialog.js";
import {
  createElement,
  createInput,
  createSelect,
  renderActions,
  renderCard,
  renderField,
  renderNote,
  renderTable,
  renderText,
} from "./dom.js";
import { formatCeilingWarning, formatNumber, formatTime, formatUnit, parseCount } from "./format.js";
import { formatSubject } from "./routes.js";

/** @import { FormValues, Override, Rule, Session, Subject, Usage, View } from "./types.js" */

export const OVERRIDE_COLUMNS = ["Override", "Expires", "Reason"];

/** @type {[seconds: string, label: string][]} */
const EXPIRY_OPTIONS = [
  ["", "Never"],
  ["3600", "In 1 hour"],
  ["86400", "In 1 day"],
  ["604800", "In 7 days"],
  ["2592000", "In 30 days"],
  ["custom", "At a given time"],
];

/** @type {(rule: Rule, subject: Subject) => string | null} */
const getOverrideField = (rule, subject) => (subject.install ? rule.install_field : rule.store_field);

/** @type {(session: Session, subject: Subject, field: string) => Rule | undefined} */
const findOverriddenRule = (session, subject, field) =>
  session.rules.find((rule) => getOverrideField(rule, subject) === field);

/** @type {(session: Session, subject: Subject, override: Pick<Override, "field" | "value">) => string} */
function formatOverride(session, subject, { field, value }) {
  if (field === "blocked") return value ? "Blocked" : "Block suspended";
  const rule = findOverriddenRule(session, subject, field);
  const name = rule?.name ?? field.replace(/^rules\./, "");
  if (typeof value !== "number") return `${name}: suspended`;
  return `${name}: ${formatNumber(value)} ${rule ? formatUnit(rule) : "(not in the policy)"}`;
}

/**
 * The cells of `OVERRIDE_COLUMNS`.
 * @param {Session} session
 * @param {Subject} subject
 * @param {Override} override
 */
export function renderOverrideCells(session, subject, override) {
  const { field, value, expires_at, reverts_to, reason } = override;
  const warning = formatCeilingWarning(session, findOverriddenRule(session, subject, field), value);
  return [
    [
      createElement("span", value === true ? "badge" : "", formatOverride(session, subject, override)),
      warning && createElement("small", "caution", warning),
    ],
    [
      expires_at ? createElement("time", {}, formatTime(expires_at)) : "Never",
      reverts_to ? renderNote(`then ${formatOverride(session, subject, { field, value: reverts_to })}`) : null,
    ],
    reason && renderText(reason),
  ];
}

/** @param {string} [label] */
function createExpiryFields(label = "Expires") {
  const [select, input] = [createSelect("expiry", EXPIRY_OPTIONS), createInput("time", { type: "datetime-local" })];
  const timeField = renderField("Time, in UTC", input);
  /**
   * Preselects `expiresAt`, so that changing a value does not drop its expiry.
   * @param {string | null} [expiresAt]
   */
  function setExpiry(expiresAt) {
    select.value = expiresAt ? "custom" : "";
    input.value = expiresAt?.slice(0, 19) ?? "";
    timeField.hidden = !expiresAt;
  }
  select.onchange = () => {
    timeField.hidden = select.value !== "custom";
  };
  setExpiry();
  return { fields: [renderField(label, select), timeField], setExpiry };
}

/** @type {(view: View, values: FormValues) => Promise<string | undefined>} */
async function parseExpiry(view, { expiry, time }) {
  if (!expiry) return undefined;
  const now = Date.parse((await refreshSession(view)).now);
  const expiresAt = expiry === "custom" ? Date.parse(`${time}Z`) : now + Number(expiry) * 1000;
  if (!(expiresAt > now)) throw new Error("Enter a complete date and time in the future. Nothing was changed.");
  return new Date(expiresAt).toISOString();
}

/**
 * Returns a function that changes one field, if the overrides are still those of `usage`. After a conflict it
 * reports the current overrides and adopts their ETag, so a second submission is an informed one.
 * @param {View} view
 * @param {Subject} subject
 * @param {Usage} usage as it was when the dialog opened
 */
function createOverrideWriter(view, subject, { etag }) {
  const path = getSubjectPath(subject);
  /** @type {(field: string, value: Override["value"], values: FormValues) => Promise<void>} */
  return async (field, value, values) => {
    const change = field.startsWith("rules.")
      ? { rules: { [field.slice("rules.".length)]: value } }
      : { [field]: value };
    const body = { ...change, expires_at: await parseExpiry(view, values), reason: values.reason };
    try {
      await callApi([...path, "limits"], { method: "PATCH", body, etag });
    } catch (error) {
      if (!hasStatus(error, 412)) throw error;
      /** @type {Usage} */
      const current = await callApi([...path, "usage"]);
      etag = current.etag;
      const overrides = current.override_details.map((override) => formatOverride(view.session, subject, override));
      throw new Error(
        "The overrides changed in the meantime, so nothing was saved. " +
          `They are now: ${overrides.join("; ") || "none"}. Submit again to apply your change.`,
      );
    }
  };
}

/** @type {(view: View, subject: Subject, usage: Usage, initialField?: string) => void} */
function openOverrideDialog(view, subject, usage, initialField) {
  const { session } = view;
  const rules = session.rules.filter((rule) => getOverrideField(rule, subject));
  const select = createSelect(
    "field",
    rules.map((rule) => [`${getOverrideField(rule, subject)}`, `${rule.name}, ${formatUnit(rule)}`]),
  );
  const limit = createInput("limit", { inputMode: "numeric", autofocus: Boolean(initialField) });
  const [hint, expiry] = [createElement("small", { className: "caution", role: "status" }), createExpiryFields()];
  const writeOverride = createOverrideWriter(view, subject, usage);
  /** @param {number} value */
  const getWarning = (value) => formatCeilingWarning(session, rules[select.selectedIndex], value);

  function updateHint() {
    try {
      hint.textContent = getWarning(parseCount(limit.value.trim(), 1));
    } catch {
      // Invalid input is reported on submission.
      hint.textContent = "";
    }
  }
  limit.oninput = select.onchange = updateHint;

  const existing = usage.override_details.find(({ field }) => field === initialField);
  if (existing) {
    select.value = existing.field;
    limit.value = `${existing.value ?? ""}`;
    expiry.setExpiry(existing.expires_at);
    updateHint();
  }
  openDialog(view, {
    title: `Override a limit of ${formatSubject(subject)}`,
    description: "Only this limit changes. When the override expires, the previous value returns.",
    confirmText: "Save override",
    fields: [renderField("Budget or rule", select), renderField("Limit", limit), hint, ...expiry.fields],
    reason: existing?.reason,
    async submit(values) {
      const [field, value] = [values.field, parseCount(values.limit, 1)];
      await writeOverride(field, value, values);
      return `Saved ${formatOverride(session, subject, { field, value })}. ${getWarning(value)}`;
    },
  });
}

/** @type {(view: View, subject: Subject, usage: Usage, override: Override) => void} */
export function openRemovalDialog(view, subject, usage, override) {
  const { field, reverts_to } = override;
  const [writeOverride, isBlock] = [createOverrideWriter(view, subject, usage), field === "blocked"];
  const underlying = reverts_to && formatOverride(view.session, subject, { field, value: reverts_to });
  const effect = isBlock
    ? "Its requests are admitted again."
    : `This removes "${formatOverride(view.session, subject, override)}", and the policy's limit applies again.`;
  openDialog(view, {
    title: `${isBlock ? "Unblock" : "Remove an override of"} ${formatSubject(subject)}`,
    description: underlying ? `${effect} It also removes "${underlying}", which was due to return.` : effect,
    confirmText: isBlock ? "Unblock" : "Remove override",
    isDestructive: true,
    fields: createExpiryFields("Restore it").fields,
    async submit(values) {
      await writeOverride(field, null, values);
      return isBlock ? "Unblocked." : "Removed the override.";
    },
  });
}

/** @type {(view: View, subject: Subject, usage: Usage) => void} */
export function openBlockDialog(view, subject, usage) {
  const writeOverride = createOverrideWriter(view, subject, usage);
  openDialog(view, {
    title: `Block ${formatSubject(subject)}`,
    description: "Each of its requests is rejected with 403 until the block expires or is removed.",
    confirmText: "Block",
    isDestructive: true,
    fields: createExpiryFields().fields,
    async submit(values) {
      await writeOverride("blocked", true, values);
      return "Blocked.";
    },
  });
}

/** @type {(view: View, subject: Subject, usage: Usage) => HTMLElement} */
export function renderOverrides(view, subject, usage) {
  const rows = usage.override_details.map((override) => {
    const cells = renderOverrideCells(view.session, subject, override);
    if (!canWrite(view)) return cells;
    const label = formatOverride(view.session, subject, override);
    const edit = () => openOverrideDialog(view, subject, usage, override.field);
    const remove = () => openRemovalDialog(view, subject, usage, override);
    const actions = renderActions(
      findOverriddenRule(view.session, subject, override.field) &&
        renderWriteButton(view, "Edit", edit, { ariaLabel: `Edit ${label}` }),
      renderWriteButton(view, "Remove", remove, { ariaLabel: `Remove ${label}`, className: "danger" }),
    );
    return [...cells, actions];
  });
  return renderCard(
    "Overrides",
    renderWriteButton(view, "Add override", () => openOverrideDialog(view, subject, usage)),
    renderTable([...OVERRIDE_COLUMNS, ...(canWrite(view) ? [""] : [])], rows, "None. The policy's limits apply."),
  );
}
