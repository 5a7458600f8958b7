// What an approver must read of one run, and their answer.
//
// The page is read once, and never changes under the reader. An approval names the digests of what it showed.

import { change, Refusal, read } from "../api.js";
import { openDialog } from "../dialog.js";
import { fill, h } from "../dom.js";
import { poll } from "../live.js";
import { href } from "../route.js";
import { field, textBox } from "../runbook/fields.js";
import { alarm, badge, empty, facts, link, problem, runLink } from "../widgets.js";
import { count } from "../words.js";

/** @type {Record<string, string>} */
const DIFF = { "+": "added", "-": "removed", "@": "dim" };

/**
 * @param {Visit} visit
 * @param {string} named
 */
export function reviewPage({ root, signal }, named) {
  const [notice, body] = [h("div"), h("div", { class: "sheet" })];
  root.append(h("div", { class: "sheet narrow" }, link("approvals", {}, "← Approvals"), notice, body));
  poll(signal, notice, 2000, async (signal) => {
    try {
      fill(body, describe(await read("review", { run: named }, signal)));
    } catch (error) {
      if (!(error instanceof Refusal && error.kind === "conflict")) throw error;
      fill(body, h("div", {}, empty("Nothing to approve", error.message), link(`runs/${named}`, {}, "Open the run")));
    }
    return "done";
  });
}

/** @param {Review} review */
function describe({ run, head, sections, withheld, changes }) {
  const tooLarge = `${count(withheld, "script or file")}. Read all with \`leasehand approve ${run.id} --max-size\`.`;
  const summary = head.filter(([label]) => label !== "run" && label !== "name");
  const changed = changes && [
    h("h2", {}, "Changes"),
    h("p", { class: "dim" }, "Since ", runLink(changes.since), ", the last run that was approved."),
    changes.parts.every(({ lines }) => lines.length === 0) && h("p", { class: "dim" }, "There are none."),
    changes.parts.map((part) => section(part, (line) => DIFF[line.charAt(0)])),
  ];
  return [
    h("div", { class: "toolbar" }, h("h1", {}, run.name), badge("waiting", "awaiting approval"), runLink(run.id)),
    h("section", { class: "box details" }, facts(summary)),
    withheld > 0 && alarm("Too large to be shown", tooLarge),
    changed && h("section", { class: "box" }, changed),
    h(
      "section",
      { class: "box" },
      h("h2", {}, "What will run"),
      sections.map((part) => section(part, () => undefined)),
    ),
    verdict(run),
  ];
}

/**
 * @param {Titled} part
 * @param {(line: string) => string | undefined} style
 */
function section({ title, lines }, style) {
  const shown = lines.map((line) => h("span", { class: style(line) }, `${line}\n`));
  const text = h("pre");
  // One at a time, since there may be more lines than a call can have arguments.
  for (const line of shown) text.append(line);
  return lines.length > 0 && [h("h3", {}, title), text];
}

/** @param {Run} run */
function verdict({ id, approvals }) {
  const notice = h("div");
  const openRun = () => location.assign(href(`runs/${id}`));
  const digests = approvals.map(({ digest }) => digest).join(",");
  const approve = () => change("approve", { run: id, digests }).then(openRun, (error) => fill(notice, problem(error)));
  function askToReject() {
    const reason = textBox();
    const act = () => change("reject", { run: id, reason: reason.value }).then(openRun);
    const body = field("reason", "Reason", reason, "Whoever started the run will see it.");
    openDialog("Reject this run?", body, "Not now", [{ label: "Reject run", style: "danger", act }]);
  }
  return h(
    "footer",
    { class: "verdict" },
    notice,
    h("button", { type: "button", onclick: askToReject }, "Reject"),
    h("button", { type: "button", class: "primary", onclick: approve }, "Approve"),
  );
}
