// Sorts a run's jobs into a row for each host, with a cell for each step.

import { JOB_STATES } from "../widgets.js";

/**
 * A job's key is BATCH.STEP.LANE.ITEM.
 * @param {string} key
 */
export function stepOf(key) {
  return Number(key.split(".")[1]);
}

/**
 * The rows stand in the order in which batches take their hosts.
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
  return [...lanes.values()];
}

/**
 * The job that most needs attention.
 * @param {BriefJob[]} jobs
 */
export function foremost(jobs) {
  const rank = (/** @type {BriefJob} */ job) => JOB_STATES.indexOf(job[2]);
  return jobs.reduce((best, job) => (best && rank(best) <= rank(job) ? best : job), jobs[0]);
}
