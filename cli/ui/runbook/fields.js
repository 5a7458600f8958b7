// The fields of a runbook's form. They check nothing: the controller does, and its words are shown.

import { read } from "../api.js";
import { fill, h } from "../dom.js";
import { badge, dim, mono } from "../widgets.js";
import { count, matcher } from "../words.js";

const OFFERED_HOSTS = 8;
/** @type {Record<string, string>} */
const EXAMPLES = { list: 'A JSON list, as in ["a", "b"]', map: 'A JSON object, as in {"a": 1}' };

/**
 * `value` gives null while the field holds the default, which is then left to the controller.
 * @param {RunbookInput} input
 * @param {AbortSignal} signal
 */
export function inputField(input, signal) {
  const control = controlFor(input);
  control.value = input.default ?? "";
  const untouched = control.value;
  const rules = [
    input.pattern && ["Matches ", mono(input.pattern), ". "],
    input.min !== null && `At least ${input.min}. `,
    input.max !== null && `At most ${input.max}. `,
    input.within && ["One of ", mono(input.within), "."],
  ];
  const picker = input.kind === "host" && control instanceof HTMLInputElement;
  const element = field(`input-${input.name}`, input.name, control, [h("span", {}, input.description), rules]);
  if (picker) element.append(hostPicker(control, input.within || "all", false, signal));
  if (!input.required) element.querySelector("label")?.after(dim("optional"));
  return { element, name: input.name, value: () => (control.value === untouched ? null : control.value) };
}

/** @param {RunbookInput} input */
function controlFor({ kind, choices, default: given, required }) {
  const options = choices.length === 0 && kind === "boolean" ? ["true", "false"] : choices;
  if (options.length > 0) {
    const none = !options.includes(given ?? "") && new Option(given ?? (required ? "Choose…" : ""), given ?? "");
    const shown = options.map((value) => Object.assign(h("option", {}, value), { value }));
    return h("select", {}, none, shown);
  }
  if (kind in EXAMPLES || given?.includes("\n")) {
    return h("textarea", { rows: 3, spellcheck: false, placeholder: EXAMPLES[kind] });
  }
  return textBox();
}

export function textBox() {
  return h("input", { type: "text", spellcheck: false, autocomplete: "off", autocapitalize: "off" });
}

/**
 * @param {string} id
 * @param {string} label
 * @param {HTMLElement} control
 * @param {Child} help
 */
export function field(id, label, control, help) {
  control.id = id;
  control.setAttribute("aria-describedby", `${id}-help`);
  const title = h("div", { class: "title" }, h("label", { for: id }, label));
  return h("div", { class: "field" }, title, control, h("p", { class: "help", id: `${id}-help` }, help));
}

/**
 * Offers the hosts of `target` that match what is being typed. Without an answer a name can still be typed.
 * @param {HTMLInputElement} control
 * @param {string} target
 * @param {boolean} several Whether a pick is added to a list, separated by commas.
 * @param {AbortSignal} signal
 */
export function hostPicker(control, target, several, signal) {
  const element = h("div", { class: "picker", role: "group", "aria-label": "Matching hosts" });
  /** @type {[name: string, state: string][]} */
  let hosts = [];
  function draw() {
    const typed = (several ? control.value.split(",") : [control.value]).map((name) => name.trim());
    const matches = matcher(typed.pop() ?? "");
    const found = hosts.filter(([name]) => matches(name) && !typed.includes(name));
    const buttons = found.slice(0, OFFERED_HOSTS).map(([name, state]) => {
      function onclick() {
        control.value = several ? [...typed, name, ""].join(",") : name;
        control.dispatchEvent(new Event("input", { bubbles: true }));
      }
      return h("button", { type: "button", onclick }, badge(state, ""), name);
    });
    fill(element, buttons, found.length > OFFERED_HOSTS && dim(`Type to search ${count(found.length, "host")}`));
  }
  control.addEventListener("input", draw);
  read("host-names", { target }, signal).then(
    (names) => {
      hosts = names;
      draw();
    },
    () => {},
  );
  return element;
}
