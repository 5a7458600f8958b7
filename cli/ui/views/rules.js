// Rules, and how far behind the events they are.

import { read } from "../api.js";
import { h } from "../dom.js";
import { alarm, badge, dim, empty, facts, link, mono, rightsOf, runLink } from "../widgets.js";
import { duration, number } from "../words.js";
import { listing } from "./listing.js";

/** @param {Visit} visit */
export function rulesPage(visit) {
  listing(visit, {
    title: "Rules",
    load: (signal) => read("rules", {}, signal),
    key: ({ name }) => name,
    text: ({ name, match, target, author }) => `${name} ${match} ${target} ${author}`,
    columns: [
      { title: "Rule", width: "minmax(10rem, 1fr)", cell: ({ name }) => h("b", {}, name) },
      { title: "State", width: "7rem", cell: ({ paused }) => badge(paused ? "paused" : "active") },
      { title: "Matches", width: "minmax(11rem, 2fr)", cell: ({ match }) => mono(match) },
      { title: "Backlog", width: "5.5rem", cell: backlog },
      { title: "Live", width: "4rem", cell: ({ live_runs }) => number(live_runs) },
      { title: "Started", width: "5.5rem", cell: ({ started }) => number(started) },
      { title: "Failed", width: "5.5rem", cell: ({ failed }) => (failed ? badge("failed", number(failed)) : dim("0")) },
      { title: "Last run", width: "8.5rem", cell: ({ last_run }) => runLink(last_run) },
    ],
    details: (rule) => [
      rule.last_error && alarm("Its last failure", rule.last_error),
      facts([
        ["Matches", link("events", { tag: rule.match }, mono(rule.match))],
        ["When", rule.when && mono(rule.when)],
        ["From", rule.from.join(", ")],
        ["Target", rule.target && mono(rule.target)],
        ["Runbook", rule.runbook],
        ["Owner", rightsOf(rule)],
        ["Author", rule.author],
        ["Concurrency", number(rule.concurrency)],
        ["Rate", rule.rate],
        ["Time-out", rule.timeout_ms ? duration(rule.timeout_ms) : "none"],
        ["Backlog", backlog(rule)],
        ["Waits for", rule.waiting_for],
        ["Last run", runLink(rule.last_run)],
        ["History", link("runs", { rule: rule.name }, "All its runs")],
      ]),
    ],
    blank: () =>
      empty("No rules", "A rule starts a run for each event that it matches. Add one with `leasehand rule add FILE`."),
  });
}

/** @param {Rule} rule */
function backlog(rule) {
  return `${number(rule.backlog)}${rule.backlog_capped ? "+" : ""}`;
}
