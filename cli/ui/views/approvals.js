// The inbox: the runs that wait for the user's approval.

import { read } from "../api.js";
import { fill, h } from "../dom.js";
import { poll } from "../live.js";
import { dim, empty, link, mono, when } from "../widgets.js";
import { count, number } from "../words.js";

/** @param {Visit} visit */
export function approvalsPage({ root, signal }) {
  const [total, notice, list] = [dim(""), h("div"), h("div", { class: "inbox" }, empty("Loading…"))];
  root.append(
    h("div", { class: "sheet" }, h("div", { class: "toolbar" }, h("h1", {}, "Approvals"), total), notice, list),
  );
  poll(signal, notice, 3000, async (signal) => {
    const { runs, count } = await read("approvals", {}, signal);
    fill(total, runs.length < count && `${number(runs.length)} of `, number(count));
    fill(list, count > 0 ? runs.map(card) : empty("Nothing waits for you", "Runs that you may approve appear here."));
  });
}

/**
 * Who must approve, who has, and until when the rest can.
 * @param {Approval} approval
 */
export function needs({ kind, name, by, count: needed, approved_by, expires_at }) {
  const given = approved_by.length > 0 && `; ${approved_by.join(", ")} approved`;
  const until = expires_at && dim([" (expires ", when(expires_at), ")"]);
  return [`${kind} ${name} needs ${number(needed)} of ${by.join(", ")}`, given, until];
}

/** @param {Run} run */
function card({ id, name, user, target, hosts, submitted_at, approvals }) {
  return h(
    "article",
    { class: "entry" },
    h("div", { class: "line" }, h("h2", {}, link(`approvals/${id}`, {}, name)), dim(when(submitted_at))),
    h("p", {}, h("b", {}, user), " asks to run it on ", mono(target), ` (${count(hosts, "host")})`),
    approvals.filter(({ state }) => state === "pending").map((approval) => h("p", { class: "dim" }, needs(approval))),
  );
}
