// The timeline: each host's attempts as bars on one axis, which begins when the run was submitted.

import { h } from "../dom.js";
import * as words from "../words.js";
import { stepOf } from "./rows.js";

/** Round distances between ticks, in seconds. */
const TICKS = [
  0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200,
];
const MAX_TICKS = 7;
const DAY = 86400;
/** Of the bars that begin in one such slice of the axis, only the first in each state is drawn. */
const SLICES = 400;

/**
 * @param {Run} run
 * @param {Step[]} steps
 * @param {string} chosen The key of the chosen job.
 * @param {(key: string) => void} choose
 * @returns {Column<Lane>}
 */
export function timelineColumn(run, steps, chosen, choose) {
  const [start, end] = [Date.parse(run.submitted_at), run.finished_at ? Date.parse(run.finished_at) : Date.now()];
  const span = Math.max(end - start, 10);
  const least = span / 1000 / MAX_TICKS;
  const tick = 1000 * (TICKS.find((seconds) => seconds >= least) ?? Math.ceil(least / DAY) * DAY);
  const percent = (/** @type {number} */ ms) => `${(Math.max(ms, 0) / span) * 100}%`;
  const names = new Map(steps.map(({ index, id }) => [index, id]));
  const ticks = Array.from({ length: Math.ceil((span * 0.94) / tick) }, (_, index) =>
    h("span", { style: `left: ${percent(index * tick)}` }, index ? words.duration(index * tick) : "0"),
  );

  /** @param {Lane} lane */
  function cell({ host, jobs }) {
    const [bars, taken] = [/** @type {Child[]} */ ([]), new Set()];
    for (const [key, , , attempts, remark] of jobs) {
      for (const [from, to, state] of attempts) {
        const slice = `${Math.floor(((from - start) / span) * SLICES)} ${state}`;
        if (taken.has(slice) && key !== chosen) continue;
        taken.add(slice);
        const [name, took] = [names.get(stepOf(key)) ?? "", (to ?? end) - from];
        const label = `${host} ${name}: ${words.state(state)}, ${words.duration(took)}`;
        const style = `left: ${percent(from - start)}; width: ${percent(took)}`;
        const tone = remark ?? state;
        const marks = { "data-state": tone, "aria-current": key === chosen, role: "img", "aria-label": label };
        bars.push(
          h(
            "span",
            { class: "bar", ...marks, title: label, style, onclick: () => choose(key) },
            took > span / 14 && name,
          ),
        );
      }
    }
    return h("div", { class: "track", style: `background-size: ${percent(tick)} 100%` }, bars);
  }
  return { title: h("div", { class: "axis" }, ticks), width: "minmax(20rem, 1fr)", cell };
}
