// The shape of most pages: a heading with a search, a table, and the details of one row beside it.

import { fill, h } from "../dom.js";
import { poll } from "../live.js";
import { remember } from "../route.js";
import { Table } from "../table.js";
import { empty, searchBox } from "../widgets.js";
import { matcher, number } from "../words.js";

/**
 * Lays the page out. `opened` is called whenever another row's details are wanted.
 * @template T
 * @param {Visit} visit
 * @param {{title: string, columns: Column<T>[], key: (row: T) => string, tools: Child, above?: Child, opened: () => void}} options
 */
export function layOut({ root, params }, { title, columns, key, tools, above, opened }) {
  let [open, revealed] = [params.get("open") ?? "", false];
  const [total, notice, details] = [h("span", { class: "dim" }), h("div"), h("div", { class: "details" })];
  const [heading, close] = [h("h2"), h("button", { type: "button", class: "quiet", "data-key": "Escape" }, "Close")];
  const aside = h("aside", { class: "panel", "aria-label": "Details" }, h("header", {}, heading, close), details);
  /** @param {string} wanted */
  function choose(wanted) {
    [open, aside.hidden] = [wanted, !wanted];
    remember({ open });
    opened();
  }
  const table = new Table({
    label: title,
    columns,
    key,
    open: (row) => choose(key(row)),
    moved: (row) => open && choose(key(row)),
  });
  close.addEventListener("click", () => {
    choose("");
    table.element.focus();
  });
  aside.hidden = !open;
  const bar = h("div", { class: "toolbar" }, h("h1", {}, title), total, h("span", { class: "gap" }), tools);
  root.append(h("div", { class: "stack" }, above, bar, notice, h("div", { class: "split" }, table.element, aside)));
  return {
    table,
    notice,
    open: () => open,
    /**
     * @param {T[]} rows
     * @param {number} all How many there are without the search.
     * @param {Child} blank
     */
    show(rows, all, blank) {
      fill(total, rows.length === all ? number(all) : `${number(rows.length)} of ${number(all)}`);
      table.show(rows, all > 0 ? empty("Nothing matches", "Change the search or the filter.") : blank);
      if (!revealed) table.reveal(open);
      revealed = true;
    },
    /**
     * @param {string} name
     * @param {Child} content
     */
    describe(name, content) {
      fill(heading, name);
      fill(details, content);
    },
  };
}

/**
 * A whole page for a list that one read gives.
 * @template {{name: string}} T
 * @param {Visit} visit
 * @param {object} options
 * @param {string} options.title
 * @param {(signal: AbortSignal) => Promise<T[]>} options.load
 * @param {Column<T>[]} options.columns
 * @param {(row: T) => string} options.key
 * @param {(row: T) => string} options.text What the search looks through.
 * @param {(row: T) => Child} options.details
 * @param {() => Child} options.blank
 */
export function listing(visit, { title, load, columns, key, text, details, blank }) {
  /** @type {T[]} */
  let rows = [];
  let query = visit.params.get("q") ?? "";
  const tools = searchBox(`Search ${title.toLowerCase()}`, query, (typed) => {
    query = typed;
    remember({ q: query });
    page.table.rewind();
    draw();
  });
  const page = layOut(visit, { title, columns, key, tools, opened: draw });
  function draw() {
    const [matches, open] = [matcher(query), rows.find((row) => key(row) === page.open())];
    page.show(
      rows.filter((row) => matches(text(row))),
      rows.length,
      blank(),
    );
    page.describe(open?.name ?? page.open(), open ? details(open) : empty("It is not listed now"));
  }
  poll(visit.signal, page.notice, 2000, async (signal) => {
    rows = await load(signal);
    draw();
  });
}
