// Schedules: when they tick, how their runs have ended, and whether the next can start.

import { read } from "../api.js";
import { h } from "../dom.js";
import { alarm, badge, dim, empty, facts, link, mono, rightsOf, runLink, when } from "../widgets.js";
import { clock, duration, number, relative } from "../words.js";
import { listing } from "./listing.js";

/** @param {Visit} visit */
export function schedulesPage(visit) {
  listing(visit, {
    title: "Schedules",
    load: (signal) => read("schedules", {}, signal),
    key: ({ name }) => name,
    text: (schedule) =>
      [
        schedule.name,
        stateOf(schedule),
        schedule.last_state,
        schedule.target,
        schedule.runbook,
        schedule.author,
        schedule.owner,
      ].join(" "),
    columns: [
      { title: "Schedule", width: "minmax(10rem, 1fr)", cell: ({ name }) => h("b", {}, name) },
      { title: "State", width: "7rem", cell: (schedule) => badge(stateOf(schedule)) },
      { title: "Ticks", width: "minmax(12rem, 1fr)", cell: cadence },
      {
        title: "Target",
        width: "minmax(8rem, 1fr)",
        cell: ({ target, runbook }) => (runbook ? [dim("runbook "), runbook] : mono(target)),
      },
      { title: "Next", width: "6rem", cell: ({ paused, next: [next] }) => !paused && next && when(next) },
      { title: "Live", width: "4rem", cell: ({ live_runs }) => number(live_runs) },
      { title: "Last run", width: "8.5rem", cell: ({ last_run }) => runLink(last_run) },
      { title: "Result", width: "7.5rem", cell: ({ last_state }) => last_state && badge(last_state) },
      { title: "Last success", width: "7rem", cell: lastSuccess },
    ],
    details: (schedule) => [
      schedule.problem && alarm("Its next tick cannot run", schedule.problem),
      facts([
        ["Ticks", cadence(schedule)],
        ["Target", schedule.target && mono(schedule.target)],
        ["Runbook", schedule.runbook],
        ["Owner", rightsOf(schedule)],
        ["Author", schedule.author],
        ["Overlap", schedule.overlap],
        ["Time-out", schedule.timeout_ms ? duration(schedule.timeout_ms) : "none"],
        ["Skipped ticks", number(schedule.skipped)],
        ["Missed ticks", number(schedule.missed)],
        ["Last run", runLink(schedule.last_run)],
        ["Result", schedule.last_state && badge(schedule.last_state)],
        ["Last success", lastSuccess(schedule)],
        ["History", link("runs", { schedule: schedule.name }, "All its runs")],
      ]),
      !schedule.paused && [
        h("h3", {}, "Next ticks, in your time"),
        h(
          "ol",
          {},
          schedule.next.map((time) => h("li", {}, clock(time), " ", dim(relative(time)))),
        ),
      ],
    ],
    blank: () => empty("No schedules", "Add one with `leasehand schedule add FILE`."),
  });
}

/** @param {Schedule} schedule */
function stateOf({ paused, problem }) {
  if (paused) return "paused";
  return problem ? "problem" : "active";
}

/**
 * The first release kept no results, so nothing is known of a schedule whose last run it made.
 * @param {Schedule} schedule
 */
function lastSuccess({ last_success_at, last_state, last_run }) {
  return last_success_at ? when(last_success_at) : (last_state || !last_run) && dim("never");
}

/** @param {Schedule} schedule */
function cadence({ cron, timezone, every_ms }) {
  return cron ? [mono(cron), " ", dim(timezone)] : `every ${duration(every_ms ?? 0)}`;
}
