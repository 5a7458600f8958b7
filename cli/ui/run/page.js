// One run: where it stands, why its jobs wait, and its board.

import { read } from "../api.js";
import { fill, h, visible } from "../dom.js";
import { poll } from "../live.js";
import { href } from "../route.js";
import { origin } from "../views/runs.js";
import { badge, facts, link, meter, mono, tally, when } from "../widgets.js";
import { count, elapsed, number } from "../words.js";
import { actions } from "./actions.js";
import { board } from "./board.js";
import { why } from "./why.js";

/**
 * @param {Visit} visit
 * @param {string} named An id, a prefix of one, or `last`.
 */
export function runPage(visit, named) {
  const [summary, waits, jobs] = [h("div", { class: "summary" }), h("div"), board(visit)];
  const [notice, whyNotice, gridNotice] = [h("div"), h("div"), h("div")];
  // Waits come and go, so they stand below the board, where they move nothing that is about to be clicked.
  const body = h("div", { class: "stack", hidden: true }, jobs.elements, waits);
  visit.root.append(h("div", { class: "stack" }, summary, notice, whyNotice, gridNotice, body));
  /** @type {Run | null} */
  let run = null;

  const refresh = poll(visit.signal, notice, 1000, async (signal) => {
    const before = run;
    run = await read("run", { run: run?.id ?? named }, signal);
    fill(
      summary,
      describe(run, () => refresh()),
    );
    if (!before) begin(run);
    if (before && !before.finished_at && run.finished_at) redraw();
    return run.finished_at && "done";
  });

  let redraw = () => {};
  /** @param {Run} first */
  function begin(first) {
    const { id } = first;
    body.hidden = false;
    document.title = `${visible(first.name)} · Leasehand`;
    // `last` may soon mean another run.
    history.replaceState(null, "", href(`runs/${id}`, Object.fromEntries(visit.params)));
    redraw = poll(visit.signal, gridNotice, 1000, async (signal) => {
      const grid = await read("grid", { run: id }, signal);
      jobs.show(run ?? first, grid);
      return grid.settled && "done";
    });
    poll(visit.signal, whyNotice, 1500, async (signal) => {
      const waiting = run?.counts.pending || run?.state === "pending";
      fill(waits, why(id, waiting ? await read("why", { run: id }, signal) : []));
      return !waiting && run?.finished_at && "done";
    });
  }
}

/**
 * @param {Run} run
 * @param {() => void} changed
 */
function describe(run, changed) {
  const title = [h("h1", { title: run.name }, run.name), badge(run.state), h("span", { class: "gap" })];
  return [
    h("div", { class: "toolbar" }, title, link("events", { tag: `*/${run.id}/**` }, "Events"), actions(run, changed)),
    facts([
      ["Run", mono(run.id)],
      ["Target", [mono(run.target), ` (${count(run.hosts, "host")})`]],
      ["Batches", run.batches > 1 && number(run.batches)],
      ["By", origin(run)],
      ["Submitted", when(run.submitted_at)],
      [run.finished_at ? "Took" : "Running for", elapsed(run.started_at, run.finished_at)],
      [run.finished_at ? "Stopped" : "Stopping", run.reason],
    ]),
    meter(tally(run.counts)),
  ];
}
