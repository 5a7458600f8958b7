// The small parts that several pages share.

import { Refusal } from "./api.js";
import { h } from "./dom.js";
import { href } from "./route.js";
import * as words from "./words.js";

/** The states of jobs, those that most need attention first. */
export const JOB_STATES = [
  "failed",
  "timed_out",
  "lost",
  "unreachable",
  "running",
  "cancelled",
  "pending",
  "succeeded",
  "skipped",
];

const SHOWN_HOSTS = 8;

/** The failures that every part of a page meets at once. */
const SHARED = ["denied", "unavailable", "disconnected", "gone"];
/** @type {Record<string, string>} */
const HEADLINES = {
  denied: "Not allowed",
  invalid: "That cannot be used",
  not_found: "Not found",
  conflict: "That cannot be done",
  full: "Over a limit",
  unavailable: "The cluster does not answer",
  disconnected: "The cluster does not answer",
  in_doubt: "It may or may not have happened",
  gone: "The dashboard has stopped",
};

/**
 * A state has a shape as well as a colour; both come from the style sheet.
 * @param {string} state
 * @param {string} text
 */
export function badge(state, text = words.state(state)) {
  return h("span", { class: "badge", "data-state": state, title: text ? null : words.state(state) }, text);
}

/**
 * @param {string} path
 * @param {Record<string, string>} params
 * @param {Child} text
 */
export function link(path, params, text) {
  return h("a", { href: href(path, params) }, text);
}

/** @param {string | null} id */
export function runLink(id) {
  return id && h("a", { class: "mono", href: href(`runs/${id}`) }, id);
}

/** @param {string} name */
export function hostLink(name) {
  return link("fleet", { open: name }, name);
}

/**
 * The first few of `total` hosts.
 * @param {string[]} names
 * @param {number} total
 */
export function hostLinks(names, total) {
  const shown = names.slice(0, SHOWN_HOSTS).map((name, index) => [index > 0 && ", ", hostLink(name)]);
  return [shown, total > shown.length && ` and ${words.number(total - shown.length)} more`];
}

/** @param {Time} time */
export function when(time) {
  return h("time", { datetime: time, title: words.clock(time) }, words.relative(time));
}

/** @param {Child} text */
export function dim(text) {
  return h("span", { class: "dim" }, text);
}

/** @param {Child} text */
export function mono(text) {
  return h("span", { class: "mono" }, text);
}

/**
 * A message, with what stands between backticks as code.
 * @param {string} text
 */
export function prose(text) {
  return text.split("`").map((piece, index) => (index % 2 ? h("code", {}, piece) : piece));
}

/** @param {unknown} error */
export function problem(error) {
  const headline = (error instanceof Refusal && HEADLINES[error.kind]) || "Something went wrong";
  const element = alarm(headline, error instanceof Error ? error.message : String(error));
  element.toggleAttribute("data-shared", error instanceof Refusal && SHARED.includes(error.kind));
  return element;
}

/**
 * @param {string} headline
 * @param {string} text
 */
export function alarm(headline, text) {
  return h("p", { class: "problem", role: "alert" }, h("strong", {}, headline), h("span", {}, prose(text)));
}

/**
 * @param {string} headline
 * @param {string} advice
 */
export function empty(headline, advice = "") {
  return h("div", { class: "empty" }, h("strong", {}, headline), h("p", {}, prose(advice)));
}

/**
 * Names and values. Those with no value are left out.
 * @param {[string, Child][]} pairs
 */
export function facts(pairs) {
  const given = pairs.filter(([, value]) => value || value === 0);
  return h(
    "dl",
    { class: "facts" },
    given.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))),
  );
}

/**
 * A bar that is divided as the counts are.
 * @param {[string, number][]} counts
 */
export function meter(counts) {
  const label = counts.map(([state, count]) => `${words.number(count)} ${words.state(state)}`).join(", ");
  const parts = counts.map(([state, count]) => h("i", { "data-state": state, style: `flex-grow: ${count}` }));
  return h("span", { class: "meter", role: "img", "aria-label": label, title: label }, parts);
}

/**
 * @param {Run["counts"]} counts
 * @returns {[string, number][]}
 */
export function tally(counts) {
  const order = ["succeeded", "skipped", ...JOB_STATES];
  return Object.entries(counts).sort(([a], [b]) => order.indexOf(a) - order.indexOf(b));
}

/**
 * Buttons of which one is pressed.
 * @param {[value: string, label: Child, count?: number][]} options
 * @param {string} chosen
 * @param {(value: string) => void} choose
 */
export function choices(options, chosen, choose) {
  return options.map(([value, label, count]) => {
    const attributes = { type: "button", "aria-pressed": value === chosen, onclick: () => choose(value) };
    return h("button", attributes, label, count !== undefined && [" ", dim(words.number(count))]);
  });
}

/** @param {string} label */
export function choiceGroup(label) {
  return h("div", { class: "choices", role: "group", "aria-label": label });
}

/**
 * @param {string} label
 * @param {string} value
 * @param {(text: string) => void} changed
 */
export function searchBox(label, value, changed) {
  const input = h("input", { type: "search", placeholder: label, "aria-label": label, spellcheck: false });
  input.value = value;
  input.addEventListener("input", () => changed(input.value.trim()));
  return input;
}

/** @param {Claimant} claimant */
export function claimant({ run, host, since }) {
  return ["run ", runLink(run), host && [" on ", hostLink(host)], dim([", since ", when(since)])];
}

/**
 * The user whose rights a schedule or rule has, and for how long.
 * @param {Trigger} trigger
 */
export function rightsOf({ owner, expires_at }) {
  if (!expires_at) return owner;
  return [owner, dim([Date.parse(expires_at) > Date.now() ? ", expires " : ", expired ", when(expires_at)])];
}
