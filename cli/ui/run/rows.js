// Sorts a run's jobs into a row for each host, with a cell for each step.

import { JOB_STATES } from "../widgets.js";
import { state } from "../words.js";

/**
 * A job's key is BATCH.STEP.LANE.ITEM.
 * @param {string} key
 */
export function stepOf(key) {
  return Number(key.split(".")[1]);
}

/**
 * The rows stand in the order in which batches take their hosts, below that of the jobs with no host.
 * @param {BriefJob[]} jobs
 */
export function lanesOf(jobs) {
  /** @type {Map<string, Lane>} */
  const lanes = new Map();
  for (const job of jobs) {
    const [host, step] = [job[1], stepOf(job[0])];
    /** @type {Lane} */
    const lane = lanes.get(host) ?? { host, jobs: [], cells: new Map() };
    const cell = lane.cells.get(step) ?? [];
    lanes.set(host, lane);
    lane.cells.set(step, cell);
    lane.jobs.push(job);
    cell.push(job);
  }
  return [...lanes.values()].sort((a, b) => Number(a.host !== "") - Number(b.host !== ""));
}

/**
 * What a step belongs to, such as `web`, `web · rollback` or `always`. It is empty for a plain workflow's own steps.
 * @param {{stage: string | null, phase: string}} step
 */
export function groupOf({ stage, phase }) {
  return [stage, phase !== "steps" && state(phase)].filter(Boolean).join(" · ");
}

/**
 * The job that most needs attention.
 * @param {BriefJob[]} jobs
 */
export function foremost(jobs) {
  const rank = (/** @type {BriefJob} */ [, , state, , remark]) =>
    JOB_STATES.indexOf(remark ? { ignored: "succeeded", waiting: "running" }[remark] : state);
  return jobs.reduce((best, job) => (best && rank(best) <= rank(job) ? best : job), jobs[0]);
}
