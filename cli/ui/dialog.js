// Modal dialogs. The browser keeps the focus inside one, and gives it back afterwards.

import { fill, h } from "./dom.js";
import { problem } from "./widgets.js";

/**
 * Each action is a button. The dialog closes when one succeeds, and shows why if it fails. The focus begins on the
 * button that changes nothing.
 * @param {string} title
 * @param {Child} body
 * @param {string} dismiss
 * @param {{label: string, style: string, act: () => Promise<void>}[]} actions
 */
export function openDialog(title, body, dismiss, actions = []) {
  const notice = h("div");
  let busy = false;
  const buttons = actions.map(({ label, style, act }) => {
    async function onclick() {
      if (busy) return;
      busy = true;
      dialog.ariaBusy = "true";
      try {
        await act();
        dialog.close();
      } catch (error) {
        fill(notice, problem(error));
        // If it was dismissed while it waited, the failure must still be seen.
        if (!dialog.open) openDialog(title, problem(error), "Close");
      }
      [busy, dialog.ariaBusy] = [false, null];
    }
    return h("button", { type: "button", class: style, onclick }, label);
  });
  const leave = h("button", { type: "button", autofocus: true, onclick: () => dialog.close() }, dismiss);
  const parts = [h("h2", {}, title), body, notice, h("footer", {}, leave, buttons)];
  /** @type {HTMLDialogElement} */
  const dialog = h("dialog", { "aria-label": title }, parts);
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
}
