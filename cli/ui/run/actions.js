// Cancelling and retrying a run, each after a question.

import { change } from "../api.js";
import { openDialog } from "../dialog.js";
import { h } from "../dom.js";
import { href } from "../route.js";
import { mono } from "../widgets.js";
import { count } from "../words.js";

/**
 * @param {Run} run
 * @param {() => void} changed
 */
export function actions(run, changed) {
  if (!run.finished_at) {
    return h("button", { type: "button", "data-key": "c", onclick: () => askToCancel(run, changed) }, "Cancel run");
  }
  return (
    run.state !== "succeeded" &&
    h("button", { type: "button", "data-key": "r", onclick: () => askToRetry(run) }, "Retry")
  );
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
    act: () => change("cancel-after-batch", run.id).then(changed),
  };
  const now = { label: "Cancel run", style: "danger", act: () => change("cancel", run.id).then(changed) };
  openDialog("Cancel this run?", body, "Keep it", run.batches > 1 || run.stages.length > 1 ? [gently, now] : [now]);
}

/** @param {Run} run */
function askToRetry(run) {
  const from = run.stages.length > 0 ? "their stage's first step, and finished stages are kept" : "the first step";
  const effect = `This starts a new run, as you, on the hosts that failed or were not reached. They begin again at ${from}.`;
  const doubt = Boolean(run.counts.lost) && h("p", {}, "A lost job may have done its work, or may still be running.");
  const act = async () => location.assign(href(`runs/${(await change("retry", run.id)).run}`));
  openDialog("Retry this run?", [subject(run), h("p", {}, effect), doubt], "Not now", [
    { label: "Retry", style: "primary", act },
  ]);
}

/** @param {Run} run */
function subject({ id, name, target }) {
  return h("p", {}, mono(id), " ", h("b", {}, name), " on ", mono(target));
}
