// The first view: the gateway's health, the active stores, and the overrides in force.

import { checkHealth } from "./api.js";
import {
  createElement,
  createForm,
  createInput,
  renderCard,
  renderField,
  renderHeading,
  renderNote,
  renderNotice,
  renderSubmit,
  renderTable,
} from "./dom.js";
import { formatNumber, formatTime } from "./format.js";
import { createListLoader, createLoader } from "./loader.js";
import { OVERRIDE_COLUMNS, renderOverrideCells } from "./overrides.js";
import { renderCaller, renderStoreLink } from "./routes.js";

/** @import { Child, Override, Query, StoreSummary, Subject, View } from "./types.js" */

const OVERVIEW_INTERVAL = 15_000;
const SEARCH_DEBOUNCE = 250;

/**
 * It is not polled, since each check calls the origin.
 * @param {View} view
 */
function renderHealth(view) {
  return createLoader(view, {
    load: checkHealth,
    placeholder: "",
    render: ({ problems, warnings }) => [
      ...problems.map((problem) => renderNotice("error", problem)),
      ...warnings.map((warning) => renderNotice("warning", `Warning: ${warning}.`)),
    ],
  }).element;
}

/** @type {(stores: StoreSummary[], query: Query) => Child[]} */
function renderStoreTable(stores, { search }) {
  const rows = stores.map(({ id, admitted, refused, last_seen_at }) => [
    renderStoreLink(id),
    createElement("span", refused ? "badge" : "", formatNumber(refused)),
    formatNumber(admitted),
    createElement("time", {}, formatTime(last_seen_at)),
  ]);
  const emptyText = search ? "No active store matches." : "No store has sent a request in the last day.";
  return [
    renderTable(["Store", "#Rejected", "#Admitted", "#Last request"], rows, emptyText),
    // An idle store is not listed, but it can still be opened.
    search &&
      !stores.some(({ id }) => id === search) &&
      createElement("p", {}, "Open a store by its exact ID: ", renderStoreLink(search)),
  ];
}

/** @param {View} view */
function renderActiveStores(view) {
  const options = { path: ["stores"], field: "stores", interval: OVERVIEW_INTERVAL };
  const loader = createListLoader(view, { ...options, render: renderStoreTable });
  const input = createInput("search", { type: "search" });
  let timer = 0;
  function search() {
    clearTimeout(timer);
    loader.setQuery({ search: input.value.trim() });
  }
  input.oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(search, SEARCH_DEBOUNCE);
  };
  return renderCard(
    "Active stores",
    renderNote("Last day, most rejected first. Up to a minute behind."),
    createForm(search, renderField("Store ID", input), renderSubmit("Search")),
    loader.element,
  );
}

/** @param {View} view */
function renderAllOverrides(view) {
  /** @param {Subject & Override} row */
  const renderCells = (row) => [
    [renderStoreLink(row.store), renderNote(renderCaller(row.store, row))],
    ...renderOverrideCells(view.session, row, row),
  ];
  const loader = createListLoader(view, {
    path: ["overrides"],
    field: "overrides",
    interval: OVERVIEW_INTERVAL,
    pageSize: 100,
    /** @param {(Subject & Override)[]} rows */
    render: (rows) => [renderTable(["Store", ...OVERRIDE_COLUMNS], rows.map(renderCells), "None are in force.")],
  });
  return renderCard("Overrides and blocks", null, loader.element);
}

/** @param {View} view */
export const renderOverview = (view) => [
  renderHeading(["Overview"]),
  renderHealth(view),
  renderActiveStores(view),
  renderAllOverrides(view),
];
