// A run's stages as a graph. Choosing one narrows the board to its jobs.

import { fill, h } from "../dom.js";
import { remember } from "../route.js";
import { badge, facts, hostLinks, meter, prose, tally } from "../widgets.js";
import * as words from "../words.js";
import { arrange, corner, GAP, route } from "./layout.js";

const SVG = "http://www.w3.org/2000/svg";
/** With more stages than this, each has only its name and its marks. */
const MAX_DETAILED = 12;

/**
 * @param {Visit} visit
 * @param {(id: string) => void} narrow Gets the chosen stage, or empty text for none.
 */
export function stageGraph({ params }, narrow) {
  let chosen = params.get("stage") ?? "";
  /** @type {Stage[]} */
  let stages = [];
  const [edges, nodes, about] = [document.createElementNS(SVG, "svg"), h("div"), h("div", { class: "chosen" })];
  const canvas = h("div", { class: "canvas" }, edges, nodes);
  const graph = h("div", { class: "graph" }, canvas);
  const element = h("section", { class: "stages", "aria-label": "Stages", hidden: true }, graph, about);
  edges.setAttribute("aria-hidden", "true");
  graph.addEventListener("keydown", (event) => {
    const move = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 }[event.key];
    const buttons = [...nodes.querySelectorAll("button")];
    const place = buttons.indexOf(/** @type {HTMLButtonElement} */ (event.target));
    if (!move || place < 0 || event.altKey) return;
    event.preventDefault();
    buttons[place + move]?.focus();
  });

  /** @param {string} id */
  function choose(id) {
    chosen = id === chosen ? "" : id;
    remember({ stage: chosen });
    narrow(chosen);
    draw();
  }

  function draw() {
    const [spots, detailed] = [arrange(stages), stages.length <= MAX_DETAILED];
    const tall = stages.some(({ rollback }) => rollback);
    const size = detailed ? { width: 196, height: tall ? 84 : 66 } : { width: 156, height: 32 };
    const corners = [...spots.values()].map((spot) => corner(spot, size));
    canvas.style.width = `${Math.max(...corners.map(({ x }) => x)) + size.width}px`;
    canvas.style.height = `${Math.max(...corners.map(({ y }) => y)) + size.height + GAP.y}px`;
    // The graph is one stop for Tab, however many stages it has.
    const stop = focal(stages, chosen);
    fill(
      nodes,
      stages.map((stage, index) => {
        const { id, state, needs, reason } = stage;
        const style = `left: ${corners[index]?.x}px; top: ${corners[index]?.y}px; width: ${size.width}px; height: ${size.height}px`;
        const label = `${id}: ${state}${needs.length > 0 ? `, after ${needs.join(", ")}` : ""}`;
        const marks = { "data-state": state, "aria-label": label, "aria-pressed": id === chosen };
        const attributes = { type: "button", class: "stage", style, tabindex: stage === stop ? 0 : -1, ...marks };
        const title = reason ? `${label} (${reason})` : label;
        return h("button", { ...attributes, title, onclick: () => choose(id) }, (detailed ? full : brief)(stage));
      }),
    );
    const paths = stages.flatMap(({ id, needs }) =>
      needs.flatMap((need) => {
        const [from, to, path] = [spots.get(need), spots.get(id), document.createElementNS(SVG, "path")];
        if (!from || !to) return [];
        path.setAttribute("d", route(from, to, size));
        path.classList.toggle("near", chosen === id || chosen === need);
        return path;
      }),
    );
    edges.replaceChildren(...paths);
    const stage = stages.find(({ id }) => id === chosen);
    const all = h("button", { type: "button", class: "quiet", onclick: () => choose("") }, "Show all stages");
    fill(about, stage && [describe(stage), all]);
  }

  return {
    element,
    /** @param {Stage[]} latest */
    show(latest) {
      const first = stages.length === 0;
      stages = latest;
      if (chosen && !stages.some(({ id }) => id === chosen)) choose(chosen);
      element.hidden = stages.length === 0;
      if (element.hidden) return;
      draw();
      if (first) nodes.querySelector("[tabindex='0']")?.scrollIntoView({ block: "nearest", inline: "center" });
    },
  };
}

/**
 * How far a rollback has come, with the hosts that it did not reach.
 * @param {Rollback | null} rollback
 */
export function rollbackOf(rollback) {
  if (!rollback) return null;
  const { not_rolled_back: missed, not_rolled_back_hosts: hosts } = rollback;
  return [rollbackMark(rollback), missed > 0 && [": ", hostLinks(hosts, missed)]];
}

/** @param {Rollback} rollback */
function rollbackMark({ running, rolled_back, not_rolled_back }, worded = true) {
  const done = `${words.number(rolled_back)} ${running ? "so far" : "rolled back"}`;
  const missed = not_rolled_back > 0 ? `, ${words.number(not_rolled_back)} not` : "";
  const text = `${running ? "rolling back, " : ""}${done}${missed}`;
  const state = missed ? "failed" : running ? "running" : "cancelled";
  return h("span", { class: "badge rollback", "data-state": state, title: text }, worded && text);
}

/**
 * The chosen stage, or else the one that most needs attention.
 * @param {Stage[]} stages
 * @param {string} chosen
 */
function focal(stages, chosen) {
  const inState = (/** @type {string} */ wanted) => stages.find(({ state }) => state === wanted);
  return stages.find(({ id }) => id === chosen) ?? inState("failed") ?? inState("running") ?? stages[0];
}

/** @param {Stage} stage */
function full({ id, state, hosts, jobs, started_at, finished_at, rollback }) {
  const total = Object.values(jobs).reduce((sum, count) => sum + count, 0);
  const done = total > 0 && `${words.number(jobs.succeeded ?? 0)}/${words.count(total, "job")}`;
  const figures = [hosts > 0 && words.count(hosts, "host"), done, words.elapsed(started_at, finished_at)];
  return [
    h("span", { class: "line" }, h("b", {}, id), badge(state)),
    h("span", { class: "dim" }, figures.filter(Boolean).join(" · ")),
    rollback && rollbackMark(rollback),
    meter(tally(jobs)),
  ];
}

/** @param {Stage} stage */
function brief({ id, state, jobs, rollback }) {
  const name = h("b", {}, badge(state, ""), id);
  return [h("span", { class: "line" }, name, rollback && rollbackMark(rollback, false)), meter(tally(jobs))];
}

/** @param {Stage} stage */
function describe({ id, state, needs, reason, hosts, batches, started_at, finished_at, rollback }) {
  return facts([
    ["Stage", h("b", {}, id)],
    ["State", badge(state)],
    ["After", needs.join(", ")],
    ["Hosts", hosts > 0 && words.number(hosts)],
    ["Batches", batches > 1 && words.number(batches)],
    [finished_at ? "Took" : "Running for", words.elapsed(started_at, finished_at)],
    ["Why", reason && prose(reason)],
    ["Rollback", rollbackOf(rollback)],
  ]);
}
