// Follows the results of a playbook's attempt, as a grid of hosts by tasks.

import { read } from "../api.js";
import { fill, h } from "../dom.js";
import { poll } from "../live.js";
import { dim, searchBox } from "../widgets.js";
import * as words from "../words.js";

/** The grid shows the hosts that fared worst, and the latest tasks. */
const SHOWN_HOSTS = 100;
const SHOWN_TASKS = 100;
/** The characters of messages that are kept for one cell, and for all. Past the second only failures keep theirs. */
const CELL_CHARACTERS = 64000;
const ALL_CHARACTERS = 16000000;
const MAX_CELLS = 1000000;
/** @type {Record<string, string>} */
const TONES = { ok: "succeeded" };
const BAD = ["failed", "unreachable"];

/** @typedef {{state: string, text: string}} Cell */
/** @typedef {{cells: Map<number, Cell>, isBad: boolean}} HostResults */

class Results {
  /** @type {Map<number, string>} */
  tasks = new Map();
  /** @type {Map<string, HostResults>} */
  hosts = new Map();
  isPartial = false;
  #characters = 0;
  #cells = 0;

  /** @param {TaskEvent} event */
  add({ number, name, host, state, message }) {
    const row = this.hosts.get(host) ?? { cells: new Map(), isBad: false };
    const isBad = BAD.includes(state);
    if (!row.cells.has(number) && ++this.#cells > MAX_CELLS && !isBad) {
      this.isPartial = true;
      return;
    }
    let text = row.cells.get(number)?.text ?? "";
    if (message && (isBad || this.#characters < ALL_CHARACTERS)) {
      this.#characters += message.length;
      text = `${text}${message}\n`.slice(-CELL_CHARACTERS);
    }
    row.cells.set(number, { state, text });
    row.isBad ||= isBad;
    this.hosts.set(host, row);
    this.tasks.set(number, name);
  }
}

/**
 * @param {object} options
 * @param {HTMLElement} options.sheet
 * @param {HTMLElement} options.footer
 * @param {HTMLElement} options.notice
 * @param {() => Attempt} options.attempt The attempt as it was last seen.
 * @param {AbortSignal} signal
 */
export function followResults({ sheet, footer, notice, attempt }, signal) {
  const [results, grid, detail] = [new Results(), h("table", { "aria-label": "Results by host and task" }), h("div")];
  let [offset, search, chosen, done] = [0, "", { host: "", task: 0 }, false];
  const box = searchBox("Filter hosts", "", (text) => {
    search = text.toLowerCase();
    draw();
  });
  sheet.replaceChildren(box, h("div", { class: "scroller" }, grid), detail);
  fill(footer, "Loading…");

  /**
   * @param {string} host
   * @param {[number, string]} task
   * @param {Cell | undefined} cell
   */
  function square(host, [task, name], cell) {
    if (!cell) return h("td");
    const state = cell.state === "running" && done ? "cancelled" : cell.state;
    const label = `${host} ${name}: ${state === "cancelled" ? "no result" : state}`;
    const choose = () => {
      chosen = { host, task };
      draw();
    };
    const isChosen = chosen.host === host && chosen.task === task;
    const attributes = { class: "cell", type: "button", "data-state": TONES[state] ?? state, "aria-current": isChosen };
    return h("td", {}, h("button", { ...attributes, "aria-label": label, title: label, onclick: choose }));
  }

  function draw() {
    const tasks = [...results.tasks].slice(-SHOWN_TASKS);
    const found = [...results.hosts].filter(([host]) => host.includes(search));
    found.sort(([one, { isBad }], [other, rival]) => Number(rival.isBad) - Number(isBad) || (one < other ? -1 : 1));
    const heads = tasks.map(([number, name]) => h("th", { scope: "col", title: name }, number));
    const rows = found
      .slice(0, SHOWN_HOSTS)
      .map(([host, { cells }]) =>
        h("tr", {}, h("th", { scope: "row" }, host), ...tasks.map((task) => square(host, task, cells.get(task[0])))),
      );
    fill(grid, h("thead", {}, h("tr", {}, h("td"), heads)), h("tbody", {}, rows));

    const cell = results.hosts.get(chosen.host)?.cells.get(chosen.task);
    const heading = cell && h("h3", {}, results.tasks.get(chosen.task), " ", dim(`${chosen.host}: ${cell.state}`));
    fill(detail, heading, cell?.text && h("pre", { tabindex: 0, role: "region", "aria-label": "Result" }, cell.text));
    const isCut = results.isPartial || found.length > SHOWN_HOSTS || results.tasks.size > SHOWN_TASKS;
    const size = `${words.number(results.hosts.size)} hosts, ${words.number(results.tasks.size)} tasks`;
    const advice = results.hosts.size === 0 && done ? " · stderr may say why" : "";
    fill(footer, size, !done && " · following", advice, isCut && " · only a part is shown; stdout has all");
  }

  poll(signal, notice, 400, async (signal) => {
    // Looked at before the read, so that no result can come between the last read and the end.
    const { id, finished_at: ended } = attempt();
    for (let more = true; more; ) {
      const answer = await read("results", { attempt: id, offset }, signal);
      for (const event of answer.events.filter(({ event }) => event === "task")) {
        results.add(event);
        if (BAD.includes(event.state) && !chosen.host) chosen = { host: event.host, task: event.number };
      }
      results.isPartial ||= answer.gap;
      [more, offset] = [answer.more && answer.next > offset, answer.next];
    }
    done = Boolean(ended);
    draw();
    return done && "done";
  });
}
