// Shows a job's bytes as text, and keeps only their end.
//
// Colours are shown, and a carriage return starts its line again, as progress bars expect. Cursor movements are
// dropped. Every other control character is spelled out.

import { ESC, numbers, Pen, SEQUENCE, UNFINISHED_SEQUENCE } from "./ansi.js";
import { h } from "./dom.js";

const MAX_LINES = 5000;
/** What the lines may weigh together: a character counts 1, and a piece in its own style 25. */
const MAX_WEIGHT = 500000;
const PIECE_WEIGHT = 25;
/** A heavier line is continued on the next. */
const MAX_LINE_WEIGHT = 10000;

/** A control sequence, a choice of character set, a line's end, or a run of anything else. */
const TOKEN = new RegExp(`${SEQUENCE}|\\r|\\n|[^${ESC}\\r\\n]{1,2000}|${ESC}`, "gu");
const UNFINISHED = new RegExp(`${UNFINISHED_SEQUENCE}$`);

/** @typedef {{element: HTMLElement, weight: number}} Line */

export class Terminal {
  element = h("div", { class: "lines" });
  /** Whether lines have been let go. */
  trimmed = false;
  #decoder = new TextDecoder();
  #held = "";
  #pen = new Pen();
  #returned = false;
  /** @type {Line[]} */
  #lines = [];
  /** @type {Line | null} */
  #open = null;

  /** @param {Uint8Array} bytes They may be cut anywhere. */
  write(bytes) {
    const text = this.#held + this.#decoder.decode(bytes, { stream: true });
    this.#held = UNFINISHED.exec(text.slice(-80))?.[0] ?? "";
    const whole = text.slice(0, text.length - this.#held.length);
    for (const [token, params = "", command] of whole.matchAll(TOKEN)) {
      if (command === "m") this.#pen.restyle(numbers(params));
      else if (token === "\r") this.#returned = true;
      else if (token === "\n") this.#endLine();
      else if (token === ESC || !token.startsWith(ESC)) this.#print(token);
    }
    this.#commit();
  }

  /** Shows what was waiting for further bytes. */
  flush() {
    const rest = this.#held + this.#decoder.decode();
    this.#held = "";
    if (rest) this.#print(rest);
    this.#commit();
  }

  /**
   * Adds a line that is the dashboard's, and not the job's.
   * @param {string} text
   */
  note(text) {
    this.flush();
    this.#open = null;
    this.#lines.push({ element: h("div", { class: "note" }, text), weight: text.length });
    this.#commit();
  }

  /** @param {string} text */
  #print(text) {
    if (this.#open && this.#returned) {
      this.#open.element.replaceChildren();
      this.#open.weight = 0;
    }
    this.#returned = false;
    if (!this.#open || this.#open.weight > MAX_LINE_WEIGHT) this.#open = this.#newLine();
    this.#open.element.append(h("span", { class: this.#pen.classes || null }, text));
    this.#open.weight += text.length + PIECE_WEIGHT;
  }

  #endLine() {
    if (!this.#open) this.#newLine();
    [this.#open, this.#returned] = [null, false];
  }

  #newLine() {
    const line = { element: h("div"), weight: 0 };
    this.#lines.push(line);
    return line;
  }

  /** Lets the oldest lines go, and puts the new ones on the page. */
  #commit() {
    let weight = 0;
    const last = this.#lines.findLastIndex((line, index) => {
      weight += line.weight;
      return weight > MAX_WEIGHT || this.#lines.length - index > MAX_LINES;
    });
    for (const { element } of this.#lines.splice(0, last + 1)) element.remove();
    this.trimmed ||= last >= 0;
    this.element.append(...this.#lines.map(({ element }) => element).filter((element) => !element.parentNode));
  }
}
