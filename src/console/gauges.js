// The gauges of a store or an install, and the chart of a store's last hour.

import { createElement, renderCard, renderNote, renderText } from "./dom.js";
import { formatCeilingWarning, formatNumber, formatTime, formatUnit, getWindowSeconds } from "./format.js";

/** @import { Gauge, Minute, Session, Usage } from "./types.js" */

const MIN_RECENT_SECONDS = 300;

/**
 * The rejections within one window of their rule, or within 5 minutes, latest first.
 * @type {(session: Session, usage: Usage) => Usage["rejections"]}
 */
export const getRecentRejections = (session, usage) =>
  usage.rejections.filter(({ budget, last_at }) => {
    const window = session.rules.find(({ name }) => name === budget)?.window;
    const seconds = Math.max(window ? getWindowSeconds(window) : 0, MIN_RECENT_SECONDS);
    return Date.parse(session.now) - Date.parse(last_at) <= seconds * 1000;
  });

/**
 * One counter can have a limit for each plan, so a recent rejection marks a gauge whatever its numbers are.
 * @param {Session} session
 * @param {Usage} usage
 * @param {Gauge} gauge
 * @param {string} [detail]
 */
function renderGauge(session, usage, { name, used, limit, shadow }, detail) {
  const rule = session.rules.find((candidate) => candidate.name === name);
  const rejection = getRecentRejections(session, usage).find(({ budget }) => budget === name);
  const isFull = limit !== null && used >= limit;
  const amount = `${formatNumber(used)}${limit === null ? ", no limit" : ` of ${formatNumber(limit)}`}`;
  const notes = [rule && formatUnit(rule), detail, shadow && "shadow mode"].filter(Boolean).join(" · ");
  const warning = formatCeilingWarning(session, rule, limit);
  return createElement(
    "li",
    isFull || rejection ? "limited" : "",
    createElement(
      "div",
      "spread",
      createElement("span", {}, renderText(name), " ", renderNote(notes)),
      createElement("span", {}, isFull ? `Full: ${amount}` : amount),
    ),
    limit !== null && createElement("progress", { max: limit || 1, value: limit ? used : 1, ariaLabel: name }),
    rejection && createElement("small", "rejected", `Last rejection at ${formatTime(rejection.last_at, session.now)}`),
    warning && createElement("small", "caution", warning),
  );
}

/** @type {(session: Session, usage: Usage) => HTMLElement} */
export function renderGauges(session, usage) {
  const { budgets, slots = [], month } = usage;
  const gauges = budgets.map((budget) => {
    const slot = slots.find(({ name }) => name === budget.name);
    const detail = slot && `${slot.used}${slot.limit === null ? "" : ` of ${slot.limit}`} concurrent`;
    return renderGauge(session, usage, budget, detail);
  });
  for (const slot of slots) {
    if (!budgets.some(({ name }) => name === slot.name)) gauges.push(renderGauge(session, usage, slot));
  }
  if (month) {
    const gauge = { name: "month", used: month.used, limit: month.quota };
    gauges.push(renderGauge(session, usage, gauge, month.resets_at ? `until ${month.resets_at.slice(0, 10)}` : ""));
  }
  return createElement("ul", "gauges", ...gauges);
}

/** @param {Minute[]} minutes */
export function renderLastHour(minutes) {
  const peak = Math.max(...minutes.map(({ admitted, refused }) => admitted + refused));
  /** @type {(className: string, count: number) => HTMLElement | false} */
  const renderBar = (className, count) => {
    const bar = createElement("i", className);
    bar.style.height = `${(100 * count) / (peak || 1)}%`;
    return count > 0 && bar;
  };
  const columns = minutes.map(({ at, admitted, refused }) =>
    createElement(
      "div",
      { title: `${at.slice(11, 16)}: ${admitted} admitted, ${refused} rejected` },
      renderBar("admitted", admitted),
      renderBar("rejected", refused),
    ),
  );
  /** @param {"admitted" | "refused"} field */
  const formatTotal = (field) => formatNumber(minutes.reduce((sum, minute) => sum + minute[field], 0));
  const [admitted, rejected] = [`${formatTotal("admitted")} admitted`, `${formatTotal("refused")} rejected`];
  return renderCard(
    "Last hour",
    createElement(
      "small",
      "legend",
      createElement("span", "admitted", admitted),
      createElement("span", "rejected", rejected),
    ),
    createElement("div", { className: "chart", role: "img", ariaLabel: `${admitted}, ${rejected}` }, ...columns),
    createElement(
      "div",
      "spread",
      renderNote("An hour ago"),
      renderNote(`Busiest minute: ${formatNumber(peak)}`),
      renderNote("Now"),
    ),
  );
}
