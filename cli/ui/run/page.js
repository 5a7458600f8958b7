// One run: where it stands, why its jobs wait, and its board.

import { Refusal, read } from "../api.js";
import { fill, h, visible } from "../dom.js";
import { poll } from "../live.js";
import { href } from "../route.js";
import { needs } from "../views/approvals.js";
import { origin } from "../views/runs.js";
import { badge, dim, facts, hostLinks, link, meter, mono, runLink, tally, when } from "../widgets.js";
import { count, elapsed, number } from "../words.js";
import { actions } from "./actions.js";
import { board } from "./board.js";
import { player } from "./player.js";
import { rollbackOf, stageGraph } from "./stages.js";
import { why } from "./why.js";

const SHOWN_CHILDREN = 5;

/**
 * @param {Visit} visit
 * @param {string} named An id, a prefix of one, or `last`.
 */
export function runPage(visit, named) {
  const [summary, waits, jobs] = [h("div", { class: "summary" }), h("div"), board(visit)];
  const [notice, whyNotice, gridNotice, childNotice] = [h("div"), h("div"), h("div"), h("div")];
  const stages = stageGraph(visit, jobs.narrow);
  // Waits come and go, so they stand below the board, where they move nothing that is about to be clicked.
  const body = h("div", { class: "stack", hidden: true }, stages.element, jobs.elements, waits);
  visit.root.append(h("div", { class: "stack" }, summary, notice, whyNotice, gridNotice, childNotice, body));
  /** @type {Run | null} */
  let run = null;
  /** @type {Run[]} */
  let children = [];
  const offers = { canPause: visit.me?.rights?.role !== "viewer", canRollBack: false };

  const refresh = poll(visit.signal, notice, 1000, async (signal) => {
    const before = run;
    run = await read("run", { run: run?.id ?? named }, signal);
    drawSummary();
    if (!before) begin(run);
    stages.show(run.stages);
    if (before && !before.finished_at && run.finished_at) redraw();
    return run.finished_at && "done";
  });

  function drawSummary() {
    if (run) fill(summary, describe(run, children, actions(run, offers, refresh)));
  }

  let redraw = () => {};
  /** @param {Run} first */
  function begin(first) {
    const { id } = first;
    body.hidden = false;
    document.title = `${visible(first.name)} · Leasehand`;
    // `last` may soon mean another run.
    history.replaceState(null, "", href(`runs/${id}`, Object.fromEntries(visit.params)));
    if (first.recorded) body.prepend(player(visit, id, () => Boolean(run?.finished_at)));
    // Without an answer the button is not offered, and the page's other reads show why.
    read("undo", { run: id }, visit.signal).then(
      ({ steps, stages }) => {
        offers.canRollBack = !first.rolls_back && (steps || stages.length > 0);
        drawSummary();
      },
      () => {},
    );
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
    poll(visit.signal, childNotice, 3000, async (signal) => {
      const ended = run?.finished_at;
      children = await childrenOf(first, signal);
      drawSummary();
      return ended && children.every(({ finished_at }) => finished_at) && "done";
    });
  }
}

/**
 * The newest runs that a run's jobs have submitted, with one more than are shown.
 * @param {Run} run
 * @param {AbortSignal} signal
 */
async function childrenOf({ id, submitted_at }, signal) {
  try {
    return await read("runs", { parent: id, since: Date.parse(submitted_at), limit: SHOWN_CHILDREN + 1 }, signal);
  } catch (error) {
    // A cluster with older controllers knows of no parents, and refuses the question.
    if (error instanceof Refusal && ["invalid", "conflict"].includes(error.kind)) return [];
    throw error;
  }
}

/**
 * @param {Run} run
 * @param {Run[]} children
 * @param {Child} buttons
 */
function describe(run, children, buttons) {
  const paused = run.paused && !run.finished_at && badge("paused");
  const title = [h("h1", { title: run.name }, run.name), badge(run.state), paused, h("span", { class: "gap" })];
  const pending = run.approvals.filter(({ state }) => state === "pending");
  const shown = children.slice(0, SHOWN_CHILDREN).map(({ id, state }) => [badge(state, ""), runLink(id), " "]);
  const rest = children.length > SHOWN_CHILDREN && link("runs", { parent: run.id }, "and more");
  return [
    h("div", { class: "toolbar" }, title, link("events", { tag: `*/${run.id}/**` }, "Events"), buttons),
    facts([
      ["Run", mono(run.id)],
      ["Target", [mono(run.target), ` (${count(run.hosts, "host")})`]],
      ["Left out", run.left_out_count > 0 && [hostLinks(run.left_out, run.left_out_count), dim(" (offline)")]],
      ["Batches", run.stages.length === 0 && run.batches > 1 && number(run.batches)],
      ["By", origin(run)],
      [
        "Runbook",
        run.runbook && [link(`runbooks/${run.runbook}`, {}, run.runbook), dim(` (version ${run.runbook_version})`)],
      ],
      ["Owner", run.owner],
      ["Parent", runLink(run.parent)],
      ["Children", shown.length > 0 && [shown, rest]],
      ["Resumes", runLink(run.resumes)],
      ["Rolls back", runLink(run.rolls_back)],
      ["Submitted", when(run.submitted_at)],
      [run.finished_at ? "Took" : "Running for", elapsed(run.started_at, run.finished_at)],
      [run.finished_at ? "Stopped" : "Stopping", run.reason],
      ["Rollback", rollbackOf(run.rollback)],
    ]),
    pending.map((approval) => request(run.id, approval)),
    meter(tally(run.counts)),
  ];
}

/**
 * @param {string} run
 * @param {Approval} approval
 */
function request(run, approval) {
  const review = link(`approvals/${run}`, {}, "Review");
  return h("p", { class: "approval" }, badge("waiting", "awaiting approval"), " ", needs(approval), " ", review);
}
