// The columns of the host-by-step grid.

import { h } from "../dom.js";
import * as words from "../words.js";
import { foremost } from "./rows.js";

/** A workflow may have thousands of steps. The grid shows the page of them that holds the chosen job. */
export const STEPS_A_PAGE = 20;

/**
 * @param {Step[]} steps
 * @param {string} chosen The key of the chosen job.
 * @param {(key: string) => void} choose
 * @returns {Column<Lane>[]}
 */
export function gridColumns(steps, chosen, choose) {
  return steps.map(({ index, id }) => ({
    title: h("span", { title: id }, id || "run"),
    width: "minmax(6.25rem, 14rem)",
    cell: ({ host, cells }) => {
      const jobs = cells.get(index) ?? [];
      const job = foremost(jobs);
      if (!job) return null;
      const [key, , state] = job;
      const attributes = {
        class: "cell",
        "data-state": state,
        "aria-current": jobs.some(([key]) => key === chosen),
        "aria-label": `${host} ${id}: ${words.state(state)}`,
        role: "img",
        title: words.state(state),
        onclick: () => choose(key),
      };
      return h("span", attributes, jobs.length > 1 ? progress(jobs) : summary(job));
    },
  }));
}

/** @param {BriefJob[]} jobs The items of a loop, or one step in several batches. */
function progress(jobs) {
  return `${words.number(jobs.filter((job) => job[2] === "succeeded").length)} of ${words.number(jobs.length)}`;
}

/** @param {BriefJob} job */
function summary([, , state, attempts]) {
  const last = attempts.at(-1);
  const timed = last && (state === "succeeded" || state === "running");
  const text = timed ? words.duration((last[1] ?? Date.now()) - last[0]) : words.state(state);
  return attempts.length > 1 ? `${text} ×${attempts.length}` : text;
}
