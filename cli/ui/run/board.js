// A run's jobs as a grid or a timeline, beside the panel of the one that is chosen.

import { fill, h } from "../dom.js";
import { debounced } from "../live.js";
import { remember } from "../route.js";
import { Table } from "../table.js";
import { badge, choiceGroup, choices, dim, empty, searchBox, tally } from "../widgets.js";
import { matcher } from "../words.js";
import { gridColumns, STEPS_A_PAGE } from "./grid.js";
import { JobPanel } from "./job.js";
import { foremost, lanesOf, stepOf } from "./rows.js";
import { timelineColumn } from "./timeline.js";

/** @type {Column<Lane>} */
const HOST = {
  title: "Host",
  width: "minmax(8rem, 11rem)",
  cell: ({ host }) => (host ? h("b", { title: host }, host) : dim("no host")),
};
/** @type {Record<string, number>} */
const SIDEWAYS = { ArrowLeft: -1, h: -1, ArrowRight: 1, l: 1 };

/** @param {Visit} visit */
export function board(visit) {
  const given = (/** @type {string} */ name) => visit.params.get(name) ?? "";
  const shown = { view: given("view"), state: given("state"), q: given("q") };
  let chosen = given("job");
  /** The one stage whose jobs are shown, or empty for all. */
  let stage = given("stage");
  /** @type {{run: Run, grid: Grid, steps: Step[], jobs: BriefJob[], lanes: Lane[]} | null} */
  let known = null;
  /** Whether the click that is under way fell on a job, and not just on its row. */
  let clicked = false;
  const [views, states, pager] = [
    choiceGroup("View"),
    choiceGroup("Hosts with a job that is"),
    h("span", { class: "toolbar" }),
  ];
  const panel = new JobPanel(visit, choose);
  /** @type {Table<Lane>} */
  const table = new Table({ label: "Jobs", columns: [HOST], key: ({ host }) => host, moved: enter, open });
  const search = searchBox("Search hosts", shown.q, (q) => change({ q }));
  const watchSoon = debounced(() => {
    if (visit.signal.aborted || !known) return;
    remember({ job: chosen, attempt: "" });
    panel.number = "";
    panel.watch(known.run.id, chosen);
  }, 60);

  table.element.addEventListener("keydown", (event) => {
    const [move, jobs] = [SIDEWAYS[event.key], chosenLane()?.cells];
    if (!move || !jobs || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const steps = [...jobs.keys()].sort((a, b) => a - b);
    chooseAmong(jobs.get(steps[steps.indexOf(stepOf(chosen)) + move] ?? -1) ?? []);
    revealCell();
  });
  table.element.addEventListener("keydown", ({ key }) => key === "Enter" && panel.screen.focus());

  function revealCell() {
    table.element.querySelector("[aria-current=true]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  function chosenLane() {
    return known?.lanes.find(({ jobs }) => jobs.some(([key]) => key === chosen));
  }

  /** @param {Lane} lane */
  function open(lane) {
    if (!clicked && lane !== chosenLane()) enter(lane);
    clicked = false;
  }

  /** @param {Lane} lane */
  function enter(lane) {
    chooseAmong(lane.cells.get(stepOf(chosen)) ?? lane.jobs);
  }

  /** @param {BriefJob[]} jobs */
  function chooseAmong(jobs) {
    const job = foremost(jobs);
    if (job) choose(job[0]);
  }

  /** @param {string} key */
  function choose(key) {
    if (key === chosen) return;
    chosen = key;
    watchSoon();
    drawColumns();
    table.draw();
  }

  /** @param {string} key */
  function click(key) {
    clicked = true;
    choose(key);
  }

  /** @param {Partial<typeof shown>} changes */
  function change(changes) {
    remember(Object.assign(shown, changes));
    if (changes.view === undefined) table.rewind();
    draw();
  }

  function drawColumns() {
    if (!known) return;
    const { run, steps, lanes } = known;
    const place = Math.max(
      0,
      steps.findIndex(({ index }) => index === stepOf(chosen)),
    );
    const first = place - (place % STEPS_A_PAGE);
    const page = steps.slice(first, first + STEPS_A_PAGE);
    const timeline = shown.view === "timeline";
    table.setColumns([
      HOST,
      ...(timeline ? [timelineColumn(run, steps, chosen, click)] : gridColumns(page, chosen, click)),
    ]);
    /** @type {(label: string, step: Step | undefined) => Child} */
    const turn = (label, step) => {
      const onclick = () => chooseAmong(lanes.flatMap(({ cells }) => cells.get(step?.index ?? -1) ?? []));
      return h("button", { type: "button", disabled: step ? null : true, onclick }, label);
    };
    const range = dim(`steps ${first + 1} to ${first + page.length} of ${steps.length}`);
    const paged = !timeline && steps.length > STEPS_A_PAGE;
    fill(
      pager,
      paged && [turn("Earlier", steps[first - STEPS_A_PAGE]), range, turn("Later", steps[first + STEPS_A_PAGE])],
    );
    panel.offer(chosenLane()?.cells.get(stepOf(chosen)) ?? [], chosen);
  }

  function draw() {
    const buttons = choices(
      [
        ["", "Grid"],
        ["timeline", "Timeline"],
      ],
      shown.view,
      (view) => change({ view }),
    );
    buttons[shown.view ? 0 : 1]?.setAttribute("data-key", "v");
    fill(views, buttons);
    if (!known) return;
    // The chosen state keeps its button when its last job moves on.
    const kept = shown.state ? { [shown.state]: 0 } : {};
    const counts = tally({ ...kept, ...(stage ? countsOf(known.jobs) : known.run.counts) }).map(
      ([state, count]) => /** @type {[string, Child, number]} */ ([state, badge(state), count]),
    );
    fill(
      states,
      choices([["", "All"], ...counts], shown.state, (state) => change({ state })),
    );
    const matches = matcher(shown.q);
    const lanes = known.lanes.filter(
      ({ host, jobs }) => matches(host) && (!shown.state || jobs.some((job) => job[2] === shown.state)),
    );
    drawColumns();
    table.show(
      lanes,
      known.lanes.length > 0
        ? empty("No host matches", "Change the search or the filter.")
        : empty(`This ${stage ? "stage" : "run"} has no jobs`),
    );
  }

  /**
   * @param {Run} run
   * @param {Grid} grid
   */
  function take(run, grid) {
    const steps = stage ? grid.steps.filter((step) => step.stage === stage) : grid.steps;
    const indexes = new Set(steps.map(({ index }) => index));
    const jobs = stage ? grid.jobs.filter(([key]) => indexes.has(stepOf(key))) : grid.jobs;
    known = { run, grid, steps, jobs, lanes: lanesOf(jobs) };
    return jobs;
  }

  draw();
  return {
    elements: [
      h("div", { class: "toolbar" }, views, states, pager, h("span", { class: "gap" }), search),
      h("div", { class: "split board" }, table.element, panel.element),
    ],
    /**
     * @param {Run} run
     * @param {Grid} grid
     */
    show(run, grid) {
      const [first, before] = [!known, chosen];
      const jobs = take(run, grid);
      if (!chosen) chosen = foremost(jobs)?.[0] ?? "";
      draw();
      if (first) {
        table.reveal(chosenLane()?.host ?? "");
        revealCell();
      }
      if (chosen && (first || !before)) panel.watch(run.id, chosen);
    },
    /** @param {string} id A stage, or empty for all. */
    narrow(id) {
      stage = id;
      if (!known) return;
      const jobs = take(known.run, known.grid);
      if (!chosenLane()) chooseAmong(jobs);
      table.rewind();
      draw();
    },
  };
}

/** @param {BriefJob[]} jobs */
function countsOf(jobs) {
  /** @type {Record<string, number>} */
  const counts = {};
  for (const [, , state] of jobs) counts[state] = (counts[state] ?? 0) + 1;
  return counts;
}
