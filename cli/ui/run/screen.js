// A terminal's screen, for playing a recorded session: text, colours, and the movements that shells and editors use.
//
// Other sequences, such as those for the title or the clipboard, are dropped.

import { ESC, numbers, Pen, SEQUENCE, UNFINISHED_SEQUENCE } from "../ansi.js";
import { h } from "../dom.js";

const [MAX_COLUMNS, MAX_ROWS, MAX_SCROLLBACK, MAX_COMMAND] = [500, 200, 500, 2000];
const BELL = "\x07";
const COMMAND = `${ESC}\\][^${BELL}${ESC}\\n]{0,${MAX_COMMAND}}`;
const TOKEN = new RegExp(`${SEQUENCE}|${COMMAND}(?:${BELL}|${ESC}\\\\)|${ESC}[0-~]|[^]`, "gu");
const UNFINISHED = new RegExp(`(${COMMAND}${ESC}?|${UNFINISHED_SEQUENCE})$`);

/** @typedef {[character: string, classes: string]} Cell */

export class Screen {
  /** @type {Cell[][]} */
  #rows = [];
  /** The rows that have left the top. @type {Cell[][]} */
  #scrollback = [];
  /** The main screen, while a full-screen program has the other. @type {Cell[][] | null} */
  #main = null;
  #pen = new Pen();
  #held = "";
  #width = 80;
  #x = 0;
  #y = 0;
  #saved = { x: 0, y: 0 };
  #region = { top: 0, bottom: 0 };

  /**
   * @param {number} width
   * @param {number} height
   */
  constructor(width, height) {
    this.resize(width, height);
  }

  /**
   * @param {number} width
   * @param {number} height
   */
  resize(width, height) {
    const rows = within(height || 24, 1, MAX_ROWS);
    this.#width = within(width || 80, 1, MAX_COLUMNS);
    for (; this.#y >= rows; this.#y -= 1) this.#scroll(0, 1);
    this.#rows = Array.from({ length: rows }, (_, index) => this.#rows[index] ?? []);
    this.#region = { top: 0, bottom: rows - 1 };
  }

  /** @param {string} piece It may be cut anywhere. */
  write(piece) {
    const text = this.#held + piece;
    this.#held = UNFINISHED.exec(text.slice(-MAX_COMMAND))?.[0] ?? "";
    for (const [token, params = "", command] of text.slice(0, text.length - this.#held.length).matchAll(TOKEN)) {
      if (command) this.#obey(command, params);
      else if (token === "\r") this.#x = 0;
      else if (token === "\n") this.#feed();
      else if (token === "\b") this.#move(Math.min(this.#x, this.#width - 1) - 1, this.#y);
      else if (token === "\t") this.#move(this.#x + 8 - (this.#x % 8), this.#y);
      else if (token === `${ESC}M` && this.#y === this.#region.top) this.#scroll(this.#y, -1);
      else if (token === `${ESC}M`) this.#move(this.#x, this.#y - 1);
      else if (token === `${ESC}7`) this.#obey("s", "");
      else if (token === `${ESC}8`) this.#obey("u", "");
      else if (token >= " ") this.#print(token);
    }
  }

  lines() {
    return [...this.#scrollback, ...this.#rows].map((row) => {
      /** @type {Cell[]} */
      const runs = [];
      for (const [character, classes] of Array.from(row, (cell) => cell ?? [" ", ""])) {
        const last = runs.at(-1);
        if (last?.[1] === classes) last[0] += character;
        else runs.push([character, classes]);
      }
      return h("div", {}, runs.length > 0 ? runs.map(([text, classes]) => h("span", { class: classes }, text)) : " ");
    });
  }

  get #row() {
    return this.#rows[this.#y] ?? [];
  }

  /** @param {string} character */
  #print(character) {
    if (this.#x >= this.#width) {
      this.#x = 0;
      this.#feed();
    }
    this.#row[this.#x++] = [character, this.#pen.classes];
  }

  #feed() {
    if (this.#y === this.#region.bottom) this.#scroll(this.#region.top, 1);
    else this.#y = Math.min(this.#y + 1, this.#rows.length - 1);
  }

  /**
   * @param {number} x
   * @param {number} y
   */
  #move(x, y) {
    [this.#x, this.#y] = [within(x, 0, this.#width - 1), within(y, 0, this.#rows.length - 1)];
  }

  /**
   * Moves the rows from `top` to the region's bottom up, or down if `by` is negative.
   * @param {number} top
   * @param {number} by
   */
  #scroll(top, by) {
    const { bottom } = this.#region;
    for (let left = Math.min(Math.abs(by), bottom - top + 1); left > 0; left -= 1) {
      const gone = this.#rows.splice(by > 0 ? top : bottom, 1);
      this.#rows.splice(by > 0 ? bottom : top, 0, []);
      if (by > 0 && top === 0 && !this.#main) this.#scrollback.push(...gone);
    }
    this.#scrollback.splice(0, this.#scrollback.length - MAX_SCROLLBACK);
  }

  /**
   * @param {string} command
   * @param {string} params
   */
  #obey(command, params) {
    if (/^\?(47|1047|1049)$/.test(params) && "hl".includes(command)) return this.#switch(command === "h");
    if (/^[<-?]/.test(params)) return;
    const [first = 0, second = 0] = numbers(params).map((number) => within(number || 0, 0, MAX_COLUMNS));
    const [count, x, y, last] = [first || 1, this.#x, this.#y, this.#rows.length - 1];
    if (command === "m") this.#pen.restyle(numbers(params));
    else if (command === "A" || command === "B") this.#move(x, command === "A" ? y - count : y + count);
    else if (command === "C" || command === "D") this.#move(command === "C" ? x + count : x - count, y);
    else if (command === "G") this.#move(count - 1, y);
    else if (command === "d") this.#move(x, count - 1);
    else if (command === "H" || command === "f") this.#move(second - 1, first - 1);
    else if (command === "K" || command === "J") this.#erase(first, command === "J");
    else if (command === "X") this.#row.fill([" ", ""], x, x + count);
    else if (command === "P") this.#row.splice(x, count);
    else if (command === "@") this.#insert(count);
    else if (command === "L" || command === "M") this.#scroll(y, command === "M" ? count : -count);
    else if (command === "S" || command === "T") this.#scroll(this.#region.top, command === "S" ? count : -count);
    else if (command === "s") this.#saved = { x, y };
    else if (command === "u") this.#move(this.#saved.x, this.#saved.y);
    else if (command === "r") {
      const top = within(first - 1, 0, last);
      this.#region = { top, bottom: second ? within(second - 1, top, last) : last };
      this.#move(0, 0);
    }
  }

  /** @param {number} count */
  #insert(count) {
    this.#row.splice(this.#x, 0, ...Array(count).fill([" ", ""]));
    this.#row.splice(this.#width);
  }

  /**
   * @param {number} part 0 is from the cursor on, 1 is up to it, and 2 is all.
   * @param {boolean} isScreen Otherwise only the cursor's row is meant.
   */
  #erase(part, isScreen) {
    if (part > 2) return;
    if (part === 1) this.#row.fill([" ", ""], 0, this.#x + 1);
    else this.#row.splice(part === 0 ? this.#x : 0);
    const isErased = (/** @type {number} */ y) => (y > this.#y && part !== 1) || (y < this.#y && part !== 0);
    if (isScreen) this.#rows = this.#rows.map((row, y) => (isErased(y) ? [] : row));
  }

  /** @param {boolean} toOther */
  #switch(toOther) {
    if (toOther === Boolean(this.#main)) return;
    const main = this.#main;
    this.#main = toOther ? this.#rows : null;
    this.#rows = this.#rows.map((_, index) => main?.[index] ?? []);
    this.#obey(toOther ? "s" : "u", "");
  }
}

/**
 * @param {number} value
 * @param {number} least
 * @param {number} most
 */
function within(value, least, most) {
  return Math.max(least, Math.min(value, most));
}
