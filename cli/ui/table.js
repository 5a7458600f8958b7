// A table of any length. Only the rows in view exist as elements, and one cursor moves through them all.

import { fill, h } from "./dom.js";
import { empty } from "./widgets.js";

/** In pixels, as in the style sheet. */
const ROW_HEIGHT = 36;
const SPARE_ROWS = 6;

/** @template T */
export class Table {
  /** @type {T[]} */
  rows = [];
  /** @type {Column<T>[]} */
  #columns = [];
  #cursor = 0;
  #head = h("div", { class: "row head", role: "row", "aria-rowindex": 1 });
  #body = h("div", { class: "rows", role: "rowgroup" });
  #blank = h("div", { class: "blank" }, empty("Loading…"));

  /**
   * @param {object} options
   * @param {string} options.label
   * @param {Column<T>[]} options.columns
   * @param {(row: T) => string} options.key What keeps the cursor on its row when the rows change.
   * @param {(row: T) => void} options.open For a click, or Enter.
   * @param {(row: T) => void} [options.moved] For a move of the cursor by keyboard.
   */
  constructor(options) {
    this.options = options;
    const attributes = { class: "table", role: "grid", tabindex: 0, "aria-label": options.label };
    this.element = h("div", attributes, this.#head, this.#body, this.#blank);
    this.element.addEventListener("scroll", () => this.draw());
    this.element.addEventListener("keydown", (event) => this.#press(event));
    this.#body.addEventListener("click", (event) => this.#click(event));
    new ResizeObserver(() => this.draw()).observe(this.element);
    this.setColumns(options.columns);
  }

  /** @param {Column<T>[]} columns */
  setColumns(columns) {
    this.#columns = columns;
    this.element.style.setProperty("--columns", columns.map(({ width }) => width).join(" "));
    fill(
      this.#head,
      columns.map(({ title }) => h("div", { role: "columnheader" }, title)),
    );
  }

  /**
   * @param {T[]} rows
   * @param {Child} blank What stands in place of no rows.
   */
  show(rows, blank) {
    const [held, before] = [this.rows[this.#cursor], this.#cursor];
    const resting = before === 0 && document.activeElement !== this.element;
    const found = held === undefined || resting ? -1 : this.#find(rows, this.options.key(held));
    [this.rows, this.#cursor] = [rows, Math.max(found, 0)];
    this.#body.style.height = `${rows.length * ROW_HEIGHT}px`;
    this.element.setAttribute("aria-rowcount", String(rows.length + 1));
    // Rows that arrive above do not push away those that are being read.
    if (found >= 0 && this.element.scrollTop > 0) this.element.scrollTop += (found - before) * ROW_HEIGHT;
    fill(this.#blank, rows.length === 0 && blank);
    this.draw();
  }

  /** Goes back to the first row, as a new search should. */
  rewind() {
    [this.rows, this.#cursor, this.element.scrollTop] = [[], 0, 0];
  }

  /** @param {string} key */
  reveal(key) {
    const index = this.#find(this.rows, key);
    if (index >= 0) this.#moveTo(index);
  }

  draw() {
    const { scrollTop, clientHeight } = this.element;
    const first = Math.max(0, Math.floor(scrollTop / ROW_HEIGHT) - SPARE_ROWS);
    const shown = this.rows.slice(first, Math.ceil((scrollTop + clientHeight) / ROW_HEIGHT) + SPARE_ROWS);
    const rows = shown.map((row, offset) => {
      const [index, cells] = [
        first + offset,
        this.#columns.map(({ cell }) => h("div", { role: "gridcell" }, cell(row))),
      ];
      const place = { id: `row-${index}`, "aria-rowindex": index + 2, "aria-selected": index === this.#cursor };
      const element = h("div", { class: "row", role: "row", ...place }, cells);
      // The table is one stop for Tab. What its links lead to is also in whatever Enter opens.
      for (const link of element.querySelectorAll("a")) link.tabIndex = -1;
      return element;
    });
    this.#body.style.paddingTop = `${first * ROW_HEIGHT}px`;
    fill(this.#body, rows);
    this.element.setAttribute("aria-activedescendant", `row-${this.#cursor}`);
  }

  /**
   * @param {T[]} rows
   * @param {string} key
   */
  #find(rows, key) {
    return rows.findIndex((row) => this.options.key(row) === key);
  }

  /** @param {number} index */
  #moveTo(index) {
    this.#cursor = Math.max(0, Math.min(index, this.rows.length - 1));
    const [top, { scrollTop, clientHeight }] = [this.#cursor * ROW_HEIGHT, this.element];
    this.element.scrollTop = Math.min(top, Math.max(scrollTop, top + 2 * ROW_HEIGHT - clientHeight));
    this.draw();
  }

  /** @param {KeyboardEvent} event */
  #press(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const [page, all] = [Math.floor(this.element.clientHeight / ROW_HEIGHT) - 2, this.rows.length];
    /** @type {Record<string, number>} */
    const moves = { ArrowDown: 1, j: 1, ArrowUp: -1, k: -1, PageDown: page, PageUp: -page, End: all, Home: -all };
    const move = moves[event.key];
    if (move === undefined && event.key !== "Enter") return;
    event.preventDefault();
    this.#moveTo(this.#cursor + (move ?? 0));
    const row = this.rows[this.#cursor];
    if (row !== undefined) (move === undefined ? this.options.open : this.options.moved)?.(row);
  }

  /** @param {MouseEvent} event */
  #click({ target }) {
    if (!(target instanceof Element) || target.closest("a") || getSelection()?.type === "Range") return;
    const index = Number(target.closest(".row")?.getAttribute("aria-rowindex")) - 2;
    const row = this.rows[index];
    if (row === undefined) return;
    this.#moveTo(index);
    this.options.open(row);
  }
}
