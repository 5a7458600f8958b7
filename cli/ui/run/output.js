// Follows one stream of one attempt. It stays at the end, unless the reader has scrolled away.

import { read } from "../api.js";
import { fill, h } from "../dom.js";
import { poll } from "../live.js";
import { Terminal } from "../terminal.js";
import { size } from "../words.js";

/** Of an attempt that has ended, this much of the end is read. The server sends no more at once. */
const TAIL_BYTES = 256 << 10;
/** This close to the end, in pixels, counts as at it. */
const NEAR = 30;

/**
 * @param {object} options
 * @param {HTMLElement} options.screen
 * @param {HTMLElement} options.footer
 * @param {HTMLElement} options.notice
 * @param {() => Attempt} options.attempt The attempt as it was last seen.
 * @param {Stream} options.stream
 * @param {string} options.command What prints the whole stream.
 * @param {AbortSignal} signal
 */
export function followOutput({ screen, footer, notice, attempt, stream, command }, signal) {
  const terminal = new Terminal();
  let offset = Math.max(0, (attempt().sizes?.[stream] ?? 0) - TAIL_BYTES);
  let partial = offset > 0;
  if (partial) terminal.note(`${size(offset)} skipped`);
  screen.replaceChildren(terminal.element);
  fill(footer, "Loading…");
  poll(signal, notice, 400, async (signal) => {
    // Looked at before the read, so that no bytes can come between the last read and the end.
    const { id, finished_at: ended } = attempt();
    const { skipped, pieces, next, more } = await read("output", { attempt: id, stream, offset }, signal);
    const atEnd = screen.scrollHeight - screen.scrollTop - screen.clientHeight < NEAR;
    if (skipped > 0) terminal.note(`${size(skipped)} skipped`);
    for (const { dropped, data } of pieces) {
      if (dropped > 0) terminal.note(`${size(dropped)} dropped, and not stored`);
      terminal.write(Uint8Array.from(atob(data), (character) => character.charCodeAt(0)));
    }
    const done = ended && !more;
    if (done) terminal.flush();
    if (atEnd) screen.scrollTop = screen.scrollHeight;
    offset = next;
    partial ||= skipped > 0 || terminal.trimmed;
    const amount = offset > 0 ? size(offset) : `Nothing on ${stream}${done ? "" : " yet"}`;
    fill(footer, amount, !done && " · following", partial && [" · for all of it: ", h("code", {}, command)]);
    return done && "done";
  });
}
