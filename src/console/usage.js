// Each store's usage in a month, and its download.

import { fetchBody } from "./api.js";
import {
  createElement,
  createForm,
  createSelect,
  renderCard,
  renderField,
  renderHeading,
  renderNote,
  renderSubmit,
  renderTable,
} from "./dom.js";
import { formatNumber } from "./format.js";
import { createListLoader } from "./loader.js";
import { renderStoreLink } from "./routes.js";

/** @import { FormValues, MonthlyUsage, View } from "./types.js" */

const PAST_MONTH_COUNT = 13;
const DOWNLOAD_TIMEOUT = 120_000;

/**
 * The current month and the retained ones, latest first.
 * @param {string} now
 */
function listMonths(now) {
  const [year, month] = now.split("-").map(Number);
  return Array.from({ length: PAST_MONTH_COUNT + 1 }, (_, age) =>
    new Date(Date.UTC(year, month - 1 - age)).toISOString().slice(0, 7),
  );
}

/**
 * The file is saved only once it is complete.
 * @param {FormValues} values
 */
async function downloadUsage({ month }) {
  const file = await fetchBody(["usage"], { query: { month, format: "csv" }, timeout: DOWNLOAD_TIMEOUT });
  const href = URL.createObjectURL(file);
  createElement("a", { href, download: `usage-${month}.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_TIMEOUT);
}

/** @param {MonthlyUsage[]} stores */
function renderUsageTable(stores) {
  const rules = [...new Set(stores.flatMap(({ costs }) => Object.keys(costs)))].sort();
  const rows = stores.map(({ id, requests, costs }) => [
    renderStoreLink(id),
    ...[requests, ...rules.map((rule) => costs[rule] ?? 0)].map(formatNumber),
  ]);
  const columns = ["Store", "#Forwarded requests", ...rules.map((rule) => `#Cost: ${rule}`)];
  return [renderTable(columns, rows, "No usage in this month.")];
}

/** @param {View} view */
export function renderUsageView(view) {
  const select = createSelect(
    "month",
    listMonths(view.session.now).map((month) => [month, month]),
  );
  const query = { month: select.value };
  const loader = createListLoader(view, { path: ["usage"], field: "stores", query, render: renderUsageTable });
  select.onchange = () => loader.setQuery({ month: select.value });
  return [
    renderHeading(["Usage"]),
    renderCard(
      "By store",
      renderNote("Up to a minute behind"),
      createForm(downloadUsage, renderField("Month", select), renderSubmit("Download CSV")),
      loader.element,
    ),
  ];
}
