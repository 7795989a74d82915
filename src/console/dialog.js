// The dialog in which every change is confirmed.

import {
  createElement,
  createForm,
  createInput,
  renderActions,
  renderButton,
  renderField,
  renderSubmit,
} from "./dom.js";

/** @import { Child, FormValues, View } from "./types.js" */

/** @param {View} view */
export const canWrite = (view) => view.session.access === "write";

/**
 * A button that opens a dialog. A read-only token gets none.
 * @type {(view: View, text: string, open: () => void, properties?: Partial<HTMLButtonElement>) => Child}
 */
export const renderWriteButton = (view, text, open, properties) =>
  canWrite(view) && renderButton(text, open, properties);

/**
 * Asks for `fields` and a reason. If `submit` throws, the dialog stays open with the error and the input.
 * @param {View} view
 * @param {object} options
 * @param {string} options.title
 * @param {string} options.description
 * @param {string} options.confirmText
 * @param {boolean} [options.isDestructive]
 * @param {Child[]} [options.fields]
 * @param {string | null} [options.reason] the initial text
 * @param {(values: FormValues) => Promise<string>} options.submit returns the message of success
 */
export function openDialog(view, { title, description, confirmText, isDestructive, fields = [], reason, submit }) {
  /** @param {FormValues} values */
  async function submitAndClose(values) {
    try {
      const message = await submit(values);
      dialog.close();
      view.notify(message);
    } catch (error) {
      if (dialog.open) throw error;
      view.notify(`${title}: ${/** @type {Error} */ (error).message}`, true);
    } finally {
      // After a failure too, since the change may have been made.
      Promise.all(view.refreshers.map((refresh) => refresh())).then(restoreFocus);
    }
  }

  const form = createForm(
    submitAndClose,
    createElement("h2", {}, title),
    createElement("p", {}, description),
    ...fields,
    renderField("Reason, for the audit log", createInput("reason", { value: reason ?? "" })),
    renderActions(
      renderButton("Cancel", () => dialog.close()),
      renderSubmit(confirmText, isDestructive ? "primary danger" : "primary"),
    ),
  );
  const dialog = createElement("dialog", { ariaLabel: title, onclose: () => dialog.remove() }, form);
  view.signal.addEventListener("abort", () => dialog.close());
  document.body.append(dialog);
  dialog.showModal();
}

/** The button that opened a dialog may have been removed with its row. */
function restoreFocus() {
  if (document.activeElement === document.body) document.querySelector("h1")?.focus({ preventScroll: true });
}
