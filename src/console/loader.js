// The parts of a view that load data. Each one fails independently of the others.

import { callApi } from "./api.js";
import { createElement, patchChildren, renderButton, renderNotice } from "./dom.js";

/** @import { Child, Query, View } from "./types.js" */

const ROWS_PER_PAGE = 25;

/**
 * Shows `render(await load())`. After a failure, the last result stays and is marked as stale.
 * @template Result
 * @param {View} view
 * @param {object} options
 * @param {(signal: AbortSignal) => Promise<Result>} options.load
 * @param {(result: Result) => Child[]} options.render
 * @param {number} [options.interval] milliseconds between loads while the tab is visible
 * @param {string} [options.placeholder] shown until the first result
 */
export function createLoader(view, { load, render, interval, placeholder = "Loading…" }) {
  const [status, content] = [createElement("div", { role: "alert" }), createElement("div", "stack")];
  let controller = new AbortController();
  let [loadedAt, timer] = [0, 0];

  /** @param {string} message */
  function showFailure(message) {
    const time = new Date(loadedAt).toISOString().slice(11, 19);
    const prefix = loadedAt ? `These figures are stale: they were loaded at ${time} UTC. ` : "";
    patchChildren(status, [renderNotice("error", prefix + message, renderButton("Retry", refresh))]);
    content.classList.toggle("stale", loadedAt > 0);
    if (!loadedAt) content.replaceChildren();
  }

  /** Aborts a load in progress, so that an older result never replaces a newer one. */
  async function refresh() {
    controller.abort();
    controller = new AbortController();
    clearTimeout(timer);
    const signal = AbortSignal.any([view.signal, controller.signal]);
    try {
      const result = await load(signal);
      signal.throwIfAborted();
      patchChildren(content, render(result));
      loadedAt = Date.now();
      content.classList.remove("stale");
      status.replaceChildren();
    } catch (error) {
      if (signal.aborted) return;
      showFailure(/** @type {Error} */ (error).message);
    }
    if (interval) timer = setTimeout(refreshIfVisible, interval);
  }

  function refreshIfVisible() {
    if (!document.hidden && !view.signal.aborted) refresh();
  }

  /** Discards the last result first, for when the query has changed. */
  function restart() {
    loadedAt = 0;
    status.replaceChildren();
    patchChildren(content, [placeholder && createElement("p", "empty", placeholder)]);
    return refresh();
  }

  if (interval) document.addEventListener("visibilitychange", refreshIfVisible, { signal: view.signal });
  view.refreshers.push(refresh);
  restart();
  return { element: createElement("div", "stack", status, content), refresh, restart };
}

/**
 * A loader for a paginated list.
 * @template Row
 * @param {View} view
 * @param {object} options
 * @param {string[]} options.path
 * @param {string} options.field the response's array
 * @param {Query} [options.query]
 * @param {(rows: Row[], query: Query) => Child[]} options.render
 * @param {number} [options.interval]
 * @param {number} [options.pageSize]
 */
export function createListLoader(view, { path, field, query = {}, render, interval, pageSize = ROWS_PER_PAGE }) {
  let rowCount = pageSize;

  /**
   * A page may be empty and still have a cursor.
   * @param {AbortSignal} signal
   */
  async function load(signal) {
    /** @type {Row[]} */
    const rows = [];
    let cursor = "";
    do {
      const page = await callApi(path, { query: { ...query, cursor }, signal });
      rows.push(...page[field]);
      cursor = page.cursor;
    } while (cursor && rows.length < rowCount);
    return { rows: rows.slice(0, rowCount), hasMore: Boolean(cursor) || rows.length > rowCount };
  }

  function showMore() {
    rowCount *= 2;
    return loader.refresh();
  }

  const loader = createLoader(view, {
    load,
    interval,
    render: ({ rows, hasMore }) => [...render(rows, query), hasMore && renderButton("Show more", showMore)],
  });

  /** @param {Query} newQuery */
  function setQuery(newQuery) {
    [query, rowCount] = [newQuery, pageSize];
    loader.restart();
  }
  return { element: loader.element, setQuery };
}
