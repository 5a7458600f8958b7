// What can be done to a run. All but pausing and resuming ask first.

import { change } from "../api.js";
import { openDialog } from "../dialog.js";
import { h } from "../dom.js";
import { href } from "../route.js";
import { mono, problem, prose } from "../widgets.js";
import { count } from "../words.js";

/**
 * @param {Run} run
 * @param {{canPause: boolean, canRollBack: boolean}} offers
 * @param {() => void} changed
 */
export function actions(run, { canPause, canRollBack }, changed) {
  /** @type {(label: string, key: string | null, onclick: () => void) => Child} */
  const button = (label, key, onclick) => h("button", { type: "button", "data-key": key, onclick }, label);
  if (run.finished_at) {
    return [
      canRollBack && button("Roll back…", null, () => askToRollBack(run)),
      run.state !== "succeeded" && button("Retry", "r", () => askToRetry(run)),
    ];
  }
  const label = run.paused ? "Resume" : "Pause";
  const toggle = () =>
    change(run.paused ? "resume" : "pause", { run: run.id }).then(changed, (error) =>
      openDialog(label, problem(error), "Close"),
    );
  return [canPause && button(label, null, toggle), button("Cancel run", "c", () => askToCancel(run, changed))];
}

/** @param {Run} run */
function askToRollBack(run) {
  const effect = "This starts a new run, as you, of the workflow's rollback steps, on the hosts that this run reached.";
  async function act() {
    const { run: id, warnings } = await change("rollback", { run: run.id });
    const go = () => location.assign(href(`runs/${id}`));
    if (warnings.length === 0) return go();
    const body = warnings.map((warning) => h("p", {}, prose(warning)));
    openDialog("The rollback has started", body, "Close", [
      { label: "Open it", style: "primary", act: async () => go() },
    ]);
  }
  openDialog("Roll this run back?", [subject(run), h("p", {}, effect)], "Not now", [
    { label: "Roll back", style: "danger", act },
  ]);
}

/**
 * @param {Run} run
 * @param {() => void} changed
 */
function askToCancel(run, changed) {
  const effect = `It covers ${count(run.hosts, "host")}. Cancelling kills its running jobs, and starts no more.`;
  const body = [
    subject(run),
    h("p", {}, effect, " Its rollback and clean-up steps still run, unless it is cancelled a second time."),
  ];
  const gently = {
    label: "Stop after this batch",
    style: "",
    act: () => change("cancel-after-batch", { run: run.id }).then(changed),
  };
  const now = { label: "Cancel run", style: "danger", act: () => change("cancel", { run: run.id }).then(changed) };
  openDialog("Cancel this run?", body, "Keep it", run.batches > 1 || run.stages.length > 1 ? [gently, now] : [now]);
}

/** @param {Run} run */
function askToRetry(run) {
  const from = run.stages.length > 0 ? "their stage's first step, and finished stages are kept" : "the first step";
  const effect = `This starts a new run, as you, on the hosts that failed or were not reached. They begin again at ${from}.`;
  const doubt = Boolean(run.counts.lost) && h("p", {}, "A lost job may have done its work, or may still be running.");
  const act = async () => location.assign(href(`runs/${(await change("retry", { run: run.id })).run}`));
  openDialog("Retry this run?", [subject(run), h("p", {}, effect), doubt], "Not now", [
    { label: "Retry", style: "primary", act },
  ]);
}

/** @param {Run} run */
function subject({ id, name, target }) {
  return h("p", {}, mono(id), " ", h("b", {}, name), " on ", mono(target));
}
