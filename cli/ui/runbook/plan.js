// What a start would do.

import { h } from "../dom.js";
import { needs } from "../views/approvals.js";
import { badge, dim, facts, prose } from "../widgets.js";
import { count, number } from "../words.js";

/** @param {Plan} plan */
export function describePlan(plan) {
  /** @param {string} stage */
  const steps = (stage) => h("ol", {}, plan.steps.filter((step) => step.stage === stage).map(describeStep));
  const stages = plan.stages.map(({ id, needs, hosts, batches, is_some, when }) => [
    h("h3", {}, `Stage ${id}`),
    facts([
      [is_some ? "Some of" : "Hosts", names(hosts)],
      ["Batches", batches > 1 && number(batches)],
      ["After", needs.join(", ")],
      ["When", when],
    ]),
    steps(id),
  ]);
  const loose = plan.steps.filter((step) => !plan.stages.some(({ id }) => id === step.stage));
  return [
    facts([
      [count(plan.hosts.count, "host"), names(plan.hosts)],
      ["Batches", stages.length === 0 && plan.batches > 1 && number(plan.batches)],
      ["Offline", names(plan.offline)],
      ["Draining", names(plan.draining)],
      ["Left out", names(plan.left_out)],
    ]),
    plan.approvals.map((approval) =>
      h("p", {}, badge("waiting", "will wait:"), " ", needs({ ...approval, expires_at: null })),
    ),
    stages,
    loose.length > 0 && [h("h3", {}, "Steps"), h("ol", {}, loose.map(describeStep))],
  ];
}

/** @param {Plan["steps"][number]} step */
function describeStep({ id, command, notes }) {
  const remarks = notes.map((note) => h("p", { class: "dim" }, prose(note)));
  return h("li", {}, h("b", {}, id), command && h("pre", {}, command), remarks);
}

/** @param {SomeHosts} hosts */
function names({ names, count }) {
  return count > 0 && [names.join(", "), count > names.length && dim(` and ${number(count - names.length)} more`)];
}
