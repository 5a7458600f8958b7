// Runs, newest first.

import { read } from "../api.js";
import { fill, h } from "../dom.js";
import { poll } from "../live.js";
import { href, remember } from "../route.js";
import { Table } from "../table.js";
import {
  badge,
  choiceGroup,
  choices,
  dim,
  empty,
  link,
  meter,
  mono,
  prose,
  runLink,
  searchBox,
  tally,
  when,
} from "../widgets.js";
import { elapsed, matcher, number } from "../words.js";

const STATES = ["pending", "running", "succeeded", "failed", "cancelled"];
const FIRST_RUNS = 200;
const MAX_RUNS = 5000;

/** @type {Column<Run>[]} */
const COLUMNS = [
  { title: "Run", width: "8.5rem", cell: ({ id }) => runLink(id) },
  { title: "State", width: "8rem", cell: (run) => badge(run.paused && !run.finished_at ? "paused" : run.state) },
  {
    title: "Name",
    width: "minmax(12rem, 3fr)",
    cell: ({ name, parent, waiting_for }) => [
      h("b", {}, name),
      parent && dim([" child of ", runLink(parent)]),
      waiting_for && dim([" waits for ", prose(waiting_for.text)]),
    ],
  },
  { title: "Target", width: "minmax(7rem, 1fr)", cell: ({ target }) => mono(target) },
  { title: "Hosts", width: "5rem", cell: ({ hosts }) => number(hosts) },
  { title: "Jobs", width: "8rem", cell: (run) => meter(tally(run.counts)) },
  { title: "By", width: "minmax(9rem, 2fr)", cell: origin },
  { title: "Submitted", width: "6.5rem", cell: ({ submitted_at }) => dim(when(submitted_at)) },
  { title: "Took", width: "6rem", cell: ({ started_at, finished_at }) => elapsed(started_at, finished_at) },
];

/**
 * Who or what started a run.
 * @param {Run} run
 */
export function origin({ user, schedule, rule }) {
  if (schedule) return [dim("schedule "), link("schedules", { open: schedule }, schedule)];
  return rule ? [dim("rule "), link("rules", { open: rule }, rule)] : link("runs", { user }, user);
}

/** @param {Visit} visit */
export function runsPage({ root, params, signal }) {
  /** @type {Run[]} */
  let runs = [];
  let [query, state, limit] = [params.get("q") ?? "", params.get("state") ?? "", FIRST_RUNS];
  const scope = [...params].filter(([name]) => ["schedule", "rule", "user", "parent", "host"].includes(name));
  const [states, total, notice] = [choiceGroup("State"), h("span", { class: "dim" }), h("div")];
  /** @type {Table<Run>} */
  const table = new Table({
    label: "Runs",
    columns: COLUMNS,
    key: ({ id }) => id,
    open: ({ id }) => location.assign(href(`runs/${id}`)),
  });
  const search = searchBox("Search these runs", query, (typed) => {
    query = typed;
    remember({ q: query });
    table.rewind();
    draw();
  });
  const older = h("button", { type: "button", disabled: true, onclick: loadOlder }, "Older");
  const scoped = scope.length > 0 && [h("code", {}, scope.flat().join(" ")), link("runs", {}, "Show all")];
  const bar = h(
    "div",
    { class: "toolbar" },
    h("h1", {}, "Runs"),
    total,
    scoped,
    h("span", { class: "gap" }),
    states,
    search,
    older,
  );
  root.append(h("div", { class: "stack" }, bar, notice, h("div", { class: "split" }, table.element)));

  function loadOlder() {
    limit = Math.min(limit * 5, MAX_RUNS);
    refresh();
  }

  function drawStates() {
    const options = STATES.map((name) => /** @type {[string, Child]} */ ([name, badge(name)]));
    fill(
      states,
      choices([["", "All"], ...options], state, (chosen) => {
        state = chosen;
        remember({ state });
        table.rewind();
        drawStates();
        refresh();
      }),
    );
  }

  function draw() {
    const matches = matcher(query);
    const found = runs.filter((run) =>
      matches([run.id, run.name, run.target, run.user, run.schedule, run.rule].join(" ")),
    );
    const all = `${runs.length >= limit ? "the newest " : ""}${number(runs.length)}`;
    fill(total, query ? `${number(found.length)} of ${all}` : all);
    older.disabled = runs.length < limit || limit === MAX_RUNS;
    const filtered = query || state || scope.length > 0;
    table.show(
      found,
      filtered
        ? empty("No run matches", "Change the search or the filter.")
        : empty("No runs yet", "Try `leasehand run all -- uname -a` in a terminal."),
    );
  }

  drawStates();
  const refresh = poll(signal, notice, 1500, async (signal) => {
    runs = await read("runs", { ...Object.fromEntries(scope), state, limit }, signal);
    draw();
  });
}
