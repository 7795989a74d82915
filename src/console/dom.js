// Element construction. Text enters the page only as text nodes and attribute values.

/** @import { Child, FormValues } from "./types.js" */

/** @param {Child[]} children */
const toNodes = (children) =>
  children.flatMap((child) => (child ? [typeof child === "string" ? new Text(child) : child] : []));

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]> | string} [properties] a string is the class name
 * @param {Child[]} children
 */
export function createElement(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, typeof properties === "string" ? { className: properties } : properties);
  element.append(...toNodes(children));
  return element;
}

/** @param {Element} element */
const serializeTag = (element) =>
  JSON.stringify([element.tagName, ...[...element.attributes].map(({ name, value }) => [name, value])]);

/**
 * Makes `parent` contain `children`. Unchanged nodes are kept, so a refresh keeps the focus and the selection.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function patchChildren(parent, children) {
  const nodes = toNodes(children);
  for (const [index, node] of nodes.entries()) {
    const current = parent.childNodes[index];
    if (!current) {
      parent.append(node);
    } else if (current instanceof HTMLElement && node instanceof HTMLElement) {
      if (serializeTag(current) !== serializeTag(node)) {
        current.replaceWith(node);
        continue;
      }
      current.onclick = node.onclick;
      patchChildren(current, [...node.childNodes]);
    } else if (!current.isEqualNode(node)) {
      current.replaceWith(node);
    }
  }
  for (const surplus of [...parent.childNodes].slice(nodes.length)) surplus.remove();
}

/**
 * Isolates user text, so that right-to-left text cannot reorder its neighbours.
 * @param {string} text
 */
export const renderText = (text) => createElement("bdi", {}, text);

/** @param {Child[]} children */
export const renderNote = (...children) => createElement("small", {}, ...children);

/** @type {(kind: "error" | "warning", ...children: Child[]) => HTMLElement} */
export const renderNotice = (kind, ...children) => createElement("p", `notice ${kind}`, ...children);

/** @param {Child[]} children */
export const renderActions = (...children) => createElement("div", "actions", ...children);

/** @type {(text: string, onclick: () => unknown, properties?: Partial<HTMLButtonElement>) => HTMLElement} */
export const renderButton = (text, onclick, properties) =>
  createElement("button", { type: "button", onclick, ...properties }, text);

/** @type {(title: string, aside: Child, ...children: Child[]) => HTMLElement} */
export const renderCard = (title, aside, ...children) =>
  createElement(
    "section",
    { ariaLabel: title },
    createElement("div", "spread", createElement("h2", {}, title), aside),
    ...children,
  );

/** @type {(title: Child[], ...aside: Child[]) => HTMLElement} */
export const renderHeading = (title, ...aside) =>
  createElement("div", "spread", createElement("h1", { tabIndex: -1 }, ...title), ...aside);

/**
 * @param {string[]} columns a leading "#" marks a numeric column
 * @param {(Child | Child[])[][]} rows
 * @param {string} emptyText replaces a table without rows
 */
export function renderTable(columns, rows, emptyText) {
  if (rows.length === 0) return createElement("p", "empty", emptyText);
  const labels = columns.map((column) => column.replace(/^#/, ""));
  const classNames = columns.map((column) => (column.startsWith("#") ? "number" : ""));
  const headers = labels.map((label, index) => createElement("th", classNames[index], label));
  /** @type {(content: Child | Child[], index: number) => HTMLElement} */
  const renderCell = (content, index) => {
    const cell = createElement("td", classNames[index], createElement("div", {}, ...[content].flat()));
    cell.dataset.label = labels[index];
    return cell;
  };
  return createElement(
    "table",
    {},
    createElement("thead", {}, createElement("tr", {}, ...headers)),
    createElement("tbody", {}, ...rows.map((cells) => createElement("tr", {}, ...cells.map(renderCell)))),
  );
}

/** @type {(label: string, control: HTMLElement) => HTMLElement} */
export const renderField = (label, control) => createElement("label", {}, createElement("span", {}, label), control);

/** @type {(name: string, properties?: Partial<HTMLInputElement>) => HTMLInputElement} */
export const createInput = (name, properties) =>
  createElement("input", { name, autocomplete: "off", autocapitalize: "none", spellcheck: false, ...properties });

/** @type {(name: string, options: [value: string, label: string][]) => HTMLSelectElement} */
export const createSelect = (name, options) =>
  createElement("select", { name }, ...options.map(([value, label]) => new Option(label, value)));

/**
 * A form that shows what `submit` throws, keeps its input, and ignores a submission while one is pending.
 * @param {(values: FormValues) => unknown} submit gets the trimmed values
 * @param {Child[]} children
 */
export function createForm(submit, ...children) {
  const alert = createElement("p", { className: "notice error", role: "alert" });
  const form = createElement("form", { noValidate: true }, ...children, alert);
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (form.ariaBusy) return;
    form.ariaBusy = "true";
    alert.textContent = "";
    try {
      await submit(Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, String(value).trim()])));
    } catch (error) {
      alert.textContent = /** @type {Error} */ (error).message;
    }
    form.ariaBusy = null;
  };
  return form;
}

/** @type {(text: string, className?: string) => HTMLElement} */
export const renderSubmit = (text, className = "primary") => createElement("button", className, text);
