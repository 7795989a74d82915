// The view of a store, or of one of its installs.

import { callApi, encodeSegment, getSubjectPath, refreshSession } from "./api.js";
import { renderAuditCard } from "./audit.js";
import { openDialog, renderWriteButton } from "./dialog.js";
import {
  createElement,
  createForm,
  createInput,
  patchChildren,
  renderActions,
  renderCard,
  renderField,
  renderHeading,
  renderNote,
  renderNotice,
  renderSubmit,
  renderTable,
  renderText,
} from "./dom.js";
import { formatNumber, formatTime, parseCount } from "./format.js";
import { getRecentRejections, renderGauges, renderLastHour } from "./gauges.js";
import { createLoader } from "./loader.js";
import { openBlockDialog, openRemovalDialog, renderOverrides } from "./overrides.js";
import { renderRecords } from "./records.js";
import { formatSubject, getSubjectUrl, renderCaller, renderStoreLink } from "./routes.js";

/** @import { Child, Session, Subject, Usage, View } from "./types.js" */

const USAGE_INTERVAL = 3000;
/** The budget name of rejections that a block caused. */
const BLOCK_BUDGET = "(blocked)";

/** @param {Usage} usage */
const findOwnBlock = (usage) => usage.override_details.find(({ field, value }) => field === "blocked" && value);

/** @type {(view: View, subject: Subject) => void} */
function openResetDialog(view, subject) {
  const scope = subject.install ? "The store's counts" : "The month and the installs' own budgets";
  openDialog(view, {
    title: `Reset the window of ${formatSubject(subject)}`,
    description: `Its counts in the current window return to 0. ${scope} do not change.`,
    confirmText: "Reset window",
    isDestructive: true,
    async submit({ reason }) {
      await callApi([...getSubjectPath(subject), "window"], { method: "DELETE", query: { reason } });
      return "Reset the window.";
    },
  });
}

/** @type {(view: View, subject: Subject, shownCount: number) => void} */
function openMonthDialog(view, subject, shownCount) {
  const path = getSubjectPath(subject);
  // A busy store's count never stops changing, so a change is reported only once.
  let isChangeReported = false;
  openDialog(view, {
    title: `Correct the month of ${formatSubject(subject)}`,
    description: `This replaces the count of ${formatNumber(shownCount)}, both for the quota and in the usage export.`,
    confirmText: "Correct month",
    isDestructive: true,
    fields: [renderField("Forwarded requests this month", createInput("used", { inputMode: "numeric" }))],
    async submit(values) {
      const used = parseCount(values.used, 0);
      const { month } = await callApi([...path, "usage"]);
      if (month.used !== shownCount && !isChangeReported) {
        isChangeReported = true;
        throw new Error(
          `The count changed to ${formatNumber(month.used)} in the meantime, so nothing was saved. ` +
            "Check your number, and submit again.",
        );
      }
      await callApi([...path, "month"], { method: "PUT", body: { used, reason: values.reason } });
      return `Set the month's count to ${formatNumber(used)}.`;
    },
  });
}

/** @type {(session: Session, subject: Subject, usage: Usage) => Child[]} */
function renderSubjectNotices(session, { store, install }, usage) {
  const kind = install ? "install" : "store";
  const storeRejection = getRecentRejections(session, usage).find(
    ({ budget }) => install && budget !== BLOCK_BUDGET && !usage.budgets.some(({ name }) => name === budget),
  );
  const unknownText = `This ${kind} has never been seen, or has been idle for so long that nothing of it is kept.`;
  return [
    !usage.known && renderNotice("warning", `${unknownText} Check the ID before you change anything.`),
    usage.blocked &&
      renderNotice("error", `This ${findOwnBlock(usage) ? kind : "install's store"} is blocked: requests get 403.`),
    storeRejection &&
      renderNotice(
        "error",
        createElement(
          "span",
          {},
          `This install was recently rejected by "${storeRejection.budget}", a budget or rule of store `,
          renderStoreLink(store),
          ".",
        ),
      ),
  ];
}

/** @type {(session: Session, subject: Subject, usage: Usage) => HTMLElement} */
function renderRejections({ now }, { store }, usage) {
  const rows = usage.rejections.map((rejection) => [
    renderCaller(store, rejection),
    rejection.budget === BLOCK_BUDGET ? "a block" : renderText(rejection.budget),
    createElement("span", "badge", formatNumber(rejection.count)),
    ...[rejection.first_at, rejection.last_at].map((instant) => createElement("time", {}, formatTime(instant, now))),
  ]);
  return renderCard(
    "Rejections",
    renderNote("Last day, latest first"),
    renderTable(["Caller", "Rejected by", "#Count", "#First", "#Last"], rows, "No request was rejected."),
  );
}

/**
 * Rejected installs come first, even if others have displaced them from the recent ones.
 * @type {(store: string, usage: Usage) => Child[]}
 */
function renderInstallLinks(store, { rejections, installs = [] }) {
  const rejectedIds = new Set(rejections.flatMap(({ install }) => install ?? []));
  const items = [...new Set([...rejectedIds, ...installs.map(({ id }) => id)])].map((install) =>
    createElement(
      "li",
      {},
      renderCaller(store, { install }),
      rejectedIds.has(install) && createElement("small", "rejected", " rejected"),
    ),
  );
  return [items.length > 0 ? createElement("ul", "links", ...items) : createElement("p", "empty", "None.")];
}

/** @type {(view: View, subject: Subject, usage: Usage) => Child[]} */
function renderUsageCards(view, subject, usage) {
  const { session } = view;
  const { month, last_hour } = usage;
  const actions = renderActions(
    renderWriteButton(view, "Reset window", () => openResetDialog(view, subject)),
    month && renderWriteButton(view, "Correct month", () => openMonthDialog(view, subject, month.used)),
  );
  return [
    createElement("div", "stack", ...renderSubjectNotices(session, subject, usage)),
    renderRejections(session, subject, usage),
    createElement(
      "div",
      "columns",
      renderCard("Budgets", actions, renderGauges(session, usage)),
      last_hour && renderLastHour(last_hour),
    ),
    renderOverrides(view, subject, usage),
  ];
}

/** @type {(view: View, subject: Subject, usage: Usage) => Child[]} */
function renderSubjectActions(view, subject, usage) {
  const [block, { now }] = [findOwnBlock(usage), view.session];
  return [
    usage.last_seen_at && renderNote(`Last request at ${formatTime(usage.last_seen_at, now)}`),
    block
      ? renderWriteButton(view, "Unblock", () => openRemovalDialog(view, subject, usage, block))
      : renderWriteButton(view, "Block", () => openBlockDialog(view, subject, usage), { className: "danger" }),
  ];
}

/** @type {(store: string, links: HTMLElement) => HTMLElement} */
function renderInstalls(store, links) {
  const form = createForm(
    ({ install }) => {
      encodeSegment(install);
      location.hash = getSubjectUrl({ store, install });
    },
    renderField("Install ID", createInput("install")),
    renderSubmit("Open", ""),
  );
  return renderCard("Installs", renderNote("Rejected in the last day, or active in the last hour"), links, form);
}

/** @type {(view: View, subject: Subject) => Child[]} */
export function renderSubjectView(view, subject) {
  const { store, install } = subject;
  const path = getSubjectPath(subject);
  const title = install
    ? ["Install ", renderText(install), " of store ", renderStoreLink(store)]
    : ["Store ", renderText(store)];
  try {
    path.forEach(encodeSegment);
  } catch (error) {
    return [renderHeading(title), renderNotice("error", /** @type {Error} */ (error).message)];
  }

  const [actions, installLinks] = [renderActions(), createElement("div")];
  const loader = createLoader(view, {
    interval: USAGE_INTERVAL,
    /** @returns {Promise<Usage>} */
    load: async (signal) => (await Promise.all([callApi([...path, "usage"], { signal }), refreshSession(view)]))[0],
    render(usage) {
      patchChildren(actions, renderSubjectActions(view, subject, usage));
      patchChildren(installLinks, renderInstallLinks(store, usage));
      return renderUsageCards(view, subject, usage);
    },
  });
  const hasInstalls = view.session.rules.some(({ per }) => per.includes("install"));
  return [
    renderHeading(title, actions),
    loader.element,
    !install && hasInstalls && renderInstalls(store, installLinks),
    renderRecords(view, subject),
    !install && renderAuditCard(view, store),
  ];
}
