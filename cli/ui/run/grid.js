// The columns of the host-by-step grid.

import { h } from "../dom.js";
import * as words from "../words.js";
import { foremost, groupOf } from "./rows.js";

/** A workflow may have thousands of steps. The grid shows the page of them that holds the chosen job. */
export const STEPS_A_PAGE = 20;

/**
 * @param {Step[]} steps
 * @param {string} chosen The key of the chosen job.
 * @param {(key: string) => void} choose
 * @returns {Column<Lane>[]}
 */
export function gridColumns(steps, chosen, choose) {
  const isGrouped = steps.some(groupOf);
  return steps.map(({ index, id, ...group }, place) => ({
    title: isGrouped ? grouped(id, group, steps[place - 1]) : name(id),
    width: "minmax(6.25rem, 14rem)",
    cell: ({ host, cells }) => {
      const jobs = cells.get(index) ?? [];
      const job = foremost(jobs);
      if (!job) return null;
      const [key, , state, , remark] = job;
      const said = remark === "ignored" ? `${words.state(state)}, ignored` : words.state(remark ?? state);
      const attributes = {
        class: "cell",
        "data-state": remark ?? state,
        "aria-current": jobs.some(([key]) => key === chosen),
        "aria-label": `${host || "no host"} ${id}: ${said}`,
        role: "img",
        title: said,
        onclick: () => choose(key),
      };
      return h("span", attributes, jobs.length > 1 ? progress(jobs) : summary(job));
    },
  }));
}

/** @param {string} id */
function name(id) {
  return h("span", { title: id }, id || "run");
}

/**
 * A step's name, below its stage or its list where that is not the one of the column before.
 * @param {string} id
 * @param {Pick<Step, "stage" | "phase">} group
 * @param {Step | undefined} before
 */
function grouped(id, group, before) {
  const isFirst = !before || groupOf(before) !== groupOf(group);
  const label = groupOf(before?.stage === group.stage ? { ...group, stage: null } : group);
  const above = h("b", { title: groupOf(group) }, isFirst && label);
  return h("div", { class: isFirst ? "grouped first" : "grouped" }, above, name(id));
}

/** @param {BriefJob[]} jobs The items of a loop, or one step in several batches. */
function progress(jobs) {
  return `${words.number(jobs.filter((job) => job[2] === "succeeded").length)} of ${words.number(jobs.length)}`;
}

/** @param {BriefJob} job */
function summary([, host, state, attempts, remark]) {
  if (!host && state === "succeeded") return "waited";
  const last = attempts.at(-1);
  const timed = last && (state === "succeeded" || state === "running");
  const text = timed ? words.duration((last[1] ?? Date.now()) - last[0]) : words.state(remark ?? state);
  return attempts.length > 1 ? `${text} ×${attempts.length}` : text;
}
