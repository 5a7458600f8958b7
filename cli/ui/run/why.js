// Why a run's jobs wait: each chain of causes, and the commands that would clear it.

import { h } from "../dom.js";
import { dim, hostLink, prose, runLink, when } from "../widgets.js";
import { count } from "../words.js";

/** The cluster names at most this many of the hosts. */
const SAMPLE_HOSTS = 5;
const SHOWN_REASONS = 20;

/**
 * @param {string} run
 * @param {Explanation[]} explanations
 */
export function why(run, explanations) {
  if (explanations.length === 0) return null;
  const attributes = { class: "why", tabindex: 0, "aria-label": "Why jobs wait" };
  const rest =
    explanations.length > SHOWN_REASONS &&
    h("div", {}, dim("For further reasons: "), h("code", { class: "command" }, `leasehand why ${run}`));
  return h(
    "section",
    attributes,
    h("h2", {}, "Why jobs wait"),
    h("div", {}, explanations.slice(0, SHOWN_REASONS).map(explain), rest),
  );
}

/** @param {Explanation} explanation */
function explain(explanation) {
  const { jobs, chain } = explanation;
  const links = chain.map(({ text, until }, depth) => {
    const lead = depth > 0 ? "which waits" : [who(explanation), jobs === 1 ? " waits" : " wait"];
    const end = until && dim([" (ends ", when(until), ")"]);
    return h("p", { class: depth > 0 ? "cause" : null }, lead, " for ", prose(text), end);
  });
  const remedies = [...new Set(chain.map(({ remedy }) => remedy).reverse())].filter(Boolean);
  const advice = remedies.map((remedy, index) => [
    dim(index ? " or " : "To clear it: "),
    h("code", { class: "command" }, remedy),
  ]);
  return h(
    "div",
    {},
    links,
    h("p", { class: "cause aids" }, chain.map(blockers), advice.length > 0 && h("span", {}, advice)),
  );
}

/**
 * A host may have several of the jobs, so how many hosts there are beyond the sample is not known.
 * @param {Explanation} explanation
 */
function who({ jobs, hosts }) {
  if (hosts.length === jobs) return h("b", {}, hosts.join(", "));
  const sample = hosts.length < SAMPLE_HOSTS ? hosts.join(", ") : `hosts such as ${hosts.slice(0, 2).join(" and ")}`;
  return [h("b", {}, count(jobs, "job")), sample && ` on ${sample}`];
}

/**
 * Links to what stands in the way, and its last output unless the wait's text quotes that.
 * @param {Wait} wait
 */
function blockers({ text, blockers: [first] }) {
  if (!first) return null;
  const { run, host, last_output } = first;
  return [
    h("span", {}, dim("Behind "), runLink(run), host && [dim(" on "), hostLink(host)]),
    last_output && !text.includes(last_output) && h("span", {}, dim("Last output: "), h("code", {}, last_output)),
  ];
}
