// One runbook: its form, the plan for what was filled in, and the start.

import { change, read } from "../api.js";
import { fill, h } from "../dom.js";
import { poll } from "../live.js";
import { href } from "../route.js";
import { alarm, dim, empty, facts, link, problem } from "../widgets.js";
import { field, hostPicker, inputField, textBox } from "./fields.js";
import { describePlan } from "./plan.js";

/**
 * @param {Visit} visit
 * @param {string} name
 */
export function runbookPage({ root, signal }, name) {
  const notice = h("div");
  const page = h("div", { class: "sheet" }, link("runbooks", {}, "← Runbooks"), notice);
  root.append(page);
  poll(signal, notice, 2000, async (signal) => {
    const runbook = await read("runbook", { name }, signal);
    document.title = `${runbook.name} · Leasehand`;
    page.append(heading(runbook), workbench(runbook, signal), definition(runbook));
    return "done";
  });
}

/** @param {Runbook} runbook */
function heading({ name, version, description, owner, approvers, problem }) {
  return h(
    "header",
    { class: "details" },
    h("div", { class: "toolbar" }, h("h1", {}, name), dim(`version ${version}`)),
    h("p", {}, description),
    facts([
      ["Has the rights of", owner],
      ["Approved by", approvers?.join(", ")],
    ]),
    problem && alarm("It cannot be started", problem),
  );
}

/** @param {Runbook} runbook */
function definition({ definition }) {
  return h("details", { class: "box" }, h("summary", {}, "Definition"), h("pre", {}, definition.join("\n")));
}

/**
 * The form and the plan. Any change to the form takes the plan away, so what starts is what was shown.
 * @param {Runbook} runbook
 * @param {AbortSignal} signal
 */
function workbench(runbook, signal) {
  const inputs = runbook.inputs.map((input) => inputField(input, signal));
  const [hosts, skipOffline] = [textBox(), h("input", { type: "checkbox" })];
  const limit = field("limit", "Limit to", hosts, "Names or a target. Empty means all of the runbook's hosts.");
  limit.append(hostPicker(hosts, "all", true, signal));
  const [notice, result] = [h("div"), h("div", { class: "details" })];
  const form = h(
    "form",
    { class: "box" },
    h("h2", {}, "Inputs"),
    inputs.length > 0 ? inputs.map(({ element }) => element) : h("p", { class: "dim" }, "This runbook asks for none."),
    h("details", {}, h("summary", {}, "Narrow the run"), limit, h("label", {}, skipOffline, " Skip offline machines")),
    notice,
    h("footer", {}, h("button", { type: "submit" }, "Show plan")),
  );
  let edits = 0;
  function forget() {
    edits += 1;
    fill(result, empty("No plan yet", "Fill in the form, and see what would happen before anything does."));
  }
  form.addEventListener("input", forget);
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    forget();
    const given = inputs.map(({ name, value }) => [name, value()]).filter(([, value]) => value !== null);
    const filled = {
      runbook: runbook.name,
      version: runbook.version,
      inputs: Object.fromEntries(given),
      hosts: hosts.value.replace(/[\s,]+$/, "").trim(),
      skip_offline: skipOffline.checked,
    };
    const asked = edits;
    try {
      const plan = await change("plan", {}, filled);
      if (asked !== edits) return;
      fill(notice);
      result.replaceChildren();
      fill(result, describePlan(plan), starter(filled));
      result.scrollIntoView({ block: "nearest" });
    } catch (error) {
      if (asked === edits) fill(notice, problem(error));
    }
  });
  forget();
  const plan = h("section", { class: "box", "aria-label": "Plan" }, h("h2", {}, "Plan"), result);
  return h("div", { class: "columns" }, form, plan);
}

/**
 * One plan has one key, so a second press makes no second run.
 * @param {object} filled
 */
function starter(filled) {
  const [key, notice] = [crypto.randomUUID(), h("div")];
  const onclick = () =>
    change("start", { key }, filled).then(
      ({ run }) => location.assign(href(`runs/${run}`)),
      (error) => fill(notice, problem(error)),
    );
  return [notice, h("footer", {}, h("button", { type: "button", class: "primary", onclick }, "Start"))];
}
