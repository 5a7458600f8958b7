// The catalogue of runbooks.

import { read } from "../api.js";
import { fill, h } from "../dom.js";
import { poll } from "../live.js";
import { remember } from "../route.js";
import { badge, dim, empty, link, searchBox } from "../widgets.js";
import { matcher, number } from "../words.js";

const SHOWN_RUNBOOKS = 300;
const SHOWN_INPUTS = 5;

/** @param {Visit} visit */
export function runbooksPage({ root, params, signal }) {
  /** @type {BriefRunbook[]} */
  let runbooks = [];
  let query = params.get("q") ?? "";
  const [total, notice, list] = [dim(""), h("div"), h("div", { class: "catalogue" }, empty("Loading…"))];
  const search = searchBox("Search runbooks", query, (typed) => {
    query = typed;
    remember({ q: query });
    draw();
  });
  const bar = h("div", { class: "toolbar" }, h("h1", {}, "Runbooks"), total, h("span", { class: "gap" }), search);
  root.append(h("div", { class: "stack" }, bar, notice, list));

  function draw() {
    const matches = matcher(query);
    const shown = runbooks
      .filter(({ name, description }) => matches(`${name} ${description}`))
      .slice(0, SHOWN_RUNBOOKS);
    fill(total, shown.length < runbooks.length && `${number(shown.length)} of `, number(runbooks.length));
    const blank =
      runbooks.length > 0
        ? empty("Nothing matches", "Change the search.")
        : empty("No runbooks for you yet", "An operator adds one with `leasehand runbook add FILE`.");
    fill(list, shown.length > 0 ? shown.map(card) : blank);
  }

  poll(signal, notice, 5000, async (signal) => {
    runbooks = await read("runbooks", {}, signal);
    draw();
  });
}

/** @param {BriefRunbook} runbook */
function card({ name, description, version, approvers, problem, input_names }) {
  const inputs = input_names.slice(0, SHOWN_INPUTS).map((input) => h("code", {}, input));
  const more = input_names.length > SHOWN_INPUTS && dim(`and ${number(input_names.length - SHOWN_INPUTS)} more`);
  const state = problem ? badge("problem", "cannot start") : approvers && badge("waiting", "needs approval");
  return h(
    "article",
    { class: "entry" },
    h("div", { class: "line" }, h("h2", {}, link(`runbooks/${name}`, {}, name)), dim(`v${version}`)),
    h("p", { class: "dim" }, description),
    h("footer", {}, inputs, more, h("span", { class: "gap" }), state),
  );
}
