// Notifiers: whether each one delivers, and its latest deliveries.

import { read } from "../api.js";
import { h } from "../dom.js";
import { alarm, badge, dim, empty, facts, mono, when } from "../widgets.js";
import * as words from "../words.js";
import { listing } from "./listing.js";

/** The state whose colour and shape each takes. @type {Record<string, string>} */
const LOOKS = { active: "active", failing: "failed", delivered: "succeeded", failed: "failed", given_up: "lost" };

/** @param {Visit} visit */
export function notifiersPage(visit) {
  listing(visit, {
    title: "Notifiers",
    load: (signal) => read("notifiers", {}, signal),
    key: ({ name }) => name,
    text: ({ name, state, receiver, match }) => [name, state, receiver, ...match].join(" "),
    columns: [
      { title: "Notifier", width: "minmax(10rem, 1fr)", cell: ({ name }) => h("b", {}, name) },
      { title: "State", width: "7rem", cell: ({ state }) => look(state) },
      { title: "Receiver", width: "7rem", cell: ({ receiver }) => receiver },
      { title: "Match", width: "minmax(10rem, 2fr)", cell: ({ match }) => mono(match.join(" ")) },
      { title: "Backlog", width: "6rem", cell: backlog },
      { title: "Delivered", width: "6rem", cell: ({ delivered }) => words.number(delivered) },
      { title: "Last", width: "7rem", cell: ({ last_delivered_at: time }) => (time ? when(time) : dim("never")) },
    ],
    details: (notifier) => [
      notifier.state === "failing" && alarm("It is failing", notifier.last_error ?? ""),
      notifier.warnings.map((warning) => alarm("Warning", warning)),
      facts([
        ["Receiver", notifier.receiver],
        ["Match", mono(notifier.match.join(" "))],
        ["When", notifier.when && mono(notifier.when)],
        ["Author", notifier.author],
        ["Backlog", backlog(notifier)],
        ["Next attempt", notifier.retry_at && when(notifier.retry_at)],
        ["Delivered", words.number(notifier.delivered)],
        ["Given up", words.number(notifier.given_up)],
      ]),
      h("h3", {}, "Deliveries"),
      notifier.deliveries.length > 0 ? notifier.deliveries.map(delivery) : dim("None yet."),
    ],
    blank: () => empty("No notifiers", "Add one with `leasehand notifier add FILE`."),
  });
}

/** @param {Notifier["deliveries"][number]} delivery */
function delivery({ time, state, events, attempts, detail }) {
  const what = ` ${words.count(events, "event")}, ${words.count(attempts, "attempt")}`;
  const line = h("p", { class: "line" }, h("span", {}, look(state), what), dim(when(time)));
  return h("div", {}, line, h("p", { class: "dim" }, detail));
}

/** @param {string} state */
function look(state) {
  return badge(LOOKS[state] ?? state, words.state(state));
}

/** @param {Notifier} notifier */
function backlog({ backlog, backlog_capped }) {
  return `${words.number(backlog)}${backlog_capped ? "+" : ""}`;
}
