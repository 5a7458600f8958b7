// Keyboard shortcuts. A key presses whichever element names it in `data-key`, so it works where that is shown.

import { openDialog } from "./dialog.js";
import { h } from "./dom.js";

/** @type {[string[], string][]} */
const SHORTCUTS = [
  [["1", "…", "8"], "Fleet, Runs, Locks, Schedules, Rules, Events, Notifiers, Audit"],
  [["b", "a"], "Runbooks, Approvals"],
  [["/"], "Search"],
  [["j", "k", "↓", "↑"], "Next and previous row"],
  [["Home", "End", "PgUp", "PgDn"], "Move further"],
  [["h", "l", "←", "→"], "Previous and next step of a run"],
  [["Enter"], "Open the row, or go to a job's output"],
  [["Esc"], "Back to the table, then close the details"],
  [["v"], "Grid or timeline"],
  [["o"], "Standard output or standard error"],
  [["c", "r"], "Cancel or retry the run, after asking"],
  [["t"], "Theme"],
  [["?"], "This list"],
];

export function showShortcuts() {
  const rows = SHORTCUTS.map(([keys, meaning]) => [
    h(
      "dt",
      {},
      keys.map((key) => (key === "…" ? key : h("kbd", {}, key))),
    ),
    h("dd", {}, meaning),
  ]);
  openDialog("Keyboard shortcuts", h("dl", { class: "shortcuts" }, rows), "Close");
}

/** @param {KeyboardEvent} event */
export function press(event) {
  const { key, target } = event;
  if (event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (find("dialog[open]") || (target instanceof HTMLSelectElement && key !== "Escape")) return;
  if (target instanceof Element && target.closest("form")) return;
  const table = find(".table");
  if (target instanceof HTMLInputElement && !["Escape", "Enter", "ArrowDown"].includes(key)) return;
  if (target instanceof HTMLInputElement || (key === "Escape" && target !== table)) {
    table?.focus();
  } else if (key === "/") {
    const search = find("input[type=search]");
    search?.focus();
    if (search instanceof HTMLInputElement) search.select();
  } else if (key === "j" || key === "k") {
    table?.focus();
  } else {
    const owner = find(`[data-key="${CSS.escape(key)}"]`);
    if (!owner) return;
    owner.click();
  }
  event.preventDefault();
}

/**
 * @param {string} selector
 * @returns {HTMLElement | null}
 */
function find(selector) {
  return document.querySelector(selector);
}
