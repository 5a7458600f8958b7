// Schedules, and when they tick.

import { read } from "../api.js";
import { h } from "../dom.js";
import { badge, dim, empty, facts, link, mono, runLink, when } from "../widgets.js";
import { clock, duration, number, relative } from "../words.js";
import { listing } from "./listing.js";

/** @param {Visit} visit */
export function schedulesPage(visit) {
  listing(visit, {
    title: "Schedules",
    load: (signal) => read("schedules", {}, signal),
    key: ({ name }) => name,
    text: ({ name, target, author }) => `${name} ${target} ${author}`,
    columns: [
      { title: "Schedule", width: "minmax(10rem, 1fr)", cell: ({ name }) => h("b", {}, name) },
      { title: "State", width: "7rem", cell: ({ paused }) => badge(paused ? "paused" : "active") },
      { title: "Ticks", width: "minmax(12rem, 1fr)", cell: cadence },
      { title: "Target", width: "minmax(8rem, 1fr)", cell: ({ target }) => mono(target) },
      { title: "Next", width: "6rem", cell: ({ paused, next: [next] }) => !paused && next && when(next) },
      { title: "Live", width: "4rem", cell: ({ live_runs }) => number(live_runs) },
      { title: "Last run", width: "8.5rem", cell: ({ last_run }) => runLink(last_run) },
    ],
    details: (schedule) => [
      facts([
        ["Ticks", cadence(schedule)],
        ["Target", mono(schedule.target)],
        ["Author", schedule.author],
        ["Overlap", schedule.overlap],
        ["Time-out", schedule.timeout_ms ? duration(schedule.timeout_ms) : "none"],
        ["Skipped ticks", number(schedule.skipped)],
        ["Missed ticks", number(schedule.missed)],
        ["Last run", runLink(schedule.last_run)],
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
function cadence({ cron, timezone, every_ms }) {
  return cron ? [mono(cron), " ", dim(timezone)] : `every ${duration(every_ms ?? 0)}`;
}
