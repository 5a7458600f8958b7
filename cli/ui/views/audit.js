// The audit trail, newest first.

import { read } from "../api.js";
import { fill, h } from "../dom.js";
import { debounced, poll } from "../live.js";
import { remember } from "../route.js";
import { badge, choiceGroup, choices, dim, empty, facts, mono, runLink, searchBox, when } from "../widgets.js";
import { clock, matcher } from "../words.js";
import { layOut } from "./listing.js";

/** @type {Column<AuditEntry>[]} */
const COLUMNS = [
  { title: "When", width: "6.5rem", cell: ({ time }) => dim(when(time)) },
  { title: "Who", width: "minmax(8rem, 1fr)", cell: ({ who }) => h("b", {}, who) },
  { title: "Action", width: "minmax(9rem, 1fr)", cell: action },
  { title: "Where", width: "minmax(8rem, 1fr)", cell: ({ where }) => mono(where) },
  { title: "Detail", width: "minmax(12rem, 3fr)", cell: ({ detail }) => detail },
];

/** @type {[string, Child][]} */
const OUTCOMES = [
  ["", "All"],
  ["1", "Denied"],
];

/** @param {Visit} visit */
export function auditPage(visit) {
  const filter = { user: visit.params.get("user") ?? "", denied: visit.params.get("denied") ?? "" };
  let query = visit.params.get("q") ?? "";
  /** @type {AuditEntry[]} */
  let entries = [];
  const [outcomes, earlier, entryNotice] = [choiceGroup("Outcome"), h("div", { class: "dim" }), h("div")];
  const user = searchBox("User", filter.user, (typed) => {
    filter.user = typed;
    remember(filter);
    refreshSoon();
  });
  user.classList.add("short");
  const search = searchBox("Search these entries", query, (typed) => {
    query = typed;
    remember({ q: query });
    page.table.rewind();
    draw();
  });
  const tools = [outcomes, search, user];
  const key = (/** @type {AuditEntry} */ { seq }) => String(seq);
  const page = layOut(visit, { title: "Audit trail", columns: COLUMNS, key, tools, opened: () => describe() });
  page.notice.after(entryNotice, earlier);

  function drawOutcomes() {
    fill(
      outcomes,
      choices(OUTCOMES, filter.denied, (chosen) => {
        filter.denied = chosen;
        remember(filter);
        drawOutcomes();
        refresh();
      }),
    );
  }

  function draw() {
    const matches = matcher(query);
    const found = entries.filter(({ who, action, where, detail }) => matches([who, action, where, detail].join(" ")));
    page.show(found, entries.length, empty("No entries"));
  }

  drawOutcomes();
  const refresh = poll(visit.signal, page.notice, 5000, async (signal) => {
    const answer = await read("audit", filter, signal);
    entries = answer.entries;
    fill(
      earlier,
      answer.has_earlier && ["These are the latest. ", h("code", {}, "leasehand audit"), " reads further back."],
    );
    draw();
  });
  const refreshSoon = debounced(refresh, 500);
  const describe = poll(visit.signal, entryNotice, 3000, async (signal) => {
    const seq = page.open();
    page.describe(`Entry ${seq}`, null);
    if (seq) page.describe(`Entry ${seq}`, details(await read("audit-entry", { seq }, signal)));
    return "done";
  });
}

/** @param {AuditEntry} entry */
function action({ action, denied }) {
  return denied ? badge("failed", action) : action;
}

/** @param {Answers["audit-entry"]} entry */
function details(entry) {
  return [
    facts([
      ["When", clock(entry.time)],
      ["Who", entry.who],
      ["Action", action(entry)],
      ["Where", entry.where && mono(entry.where)],
      ["Run", runLink(entry.run)],
      ["Detail", entry.detail],
    ]),
    entry.definition && [h("h3", {}, "Definition"), h("pre", {}, entry.definition)],
    entry.data && [h("h3", {}, "Data"), h("pre", {}, entry.data)],
  ];
}
