// Plays a recorded session. The recording is read a window at a time, so its size does not matter.

import { read } from "../api.js";
import { fill, h } from "../dom.js";
import { choiceGroup, choices, dim, problem } from "../widgets.js";
import { duration } from "../words.js";
import { Screen } from "./screen.js";

/** A longer pause, in ms, is cut to this. */
const LONGEST_PAUSE = 2000;
/** The screen is drawn no more often, in ms. */
const FRAME = 40;
/** The marker with which a controller closes a recording. */
const END = "end of the recording";
const CUT_SHORT = "The recording was cut short, so the session may have shown more.";
/** @type {[string, Child][]} */
const SPEEDS = [
  ["1", "1×"],
  ["4", "4×"],
  ["16", "16×"],
];

/**
 * @param {Visit} visit
 * @param {string} run
 * @param {() => boolean} hasEnded
 */
export function player({ signal }, run, hasEnded) {
  const [time, notice, speeds] = [dim(""), h("div"), choiceGroup("Speed")];
  const view = h("div", { class: "screen recording", tabindex: 0, hidden: true, "aria-label": "Recorded screen" });
  const button = h("button", { type: "button", class: "primary", onclick: toggle }, "Play");
  let [speed, begun] = ["1", false];
  /** @type {PromiseWithResolvers<void> | null} */
  let held = null;

  function toggle() {
    if (!begun) {
      [begun, view.hidden] = [true, false];
      fill(notice);
      play()
        .catch((error) => fill(notice, problem(error)))
        .finally(() => {
          [begun, held] = [false, null];
          fill(button, "Play");
        });
    } else {
      held?.resolve();
      held = held ? null : Promise.withResolvers();
    }
    fill(button, held ? "Play" : "Hold");
  }

  async function play() {
    let screen = new Screen(0, 0);
    let [position, owed, drawn] = [0, 0, performance.now()];
    // Only a run that had ended before the first read must have its marker.
    let lacksEnd = hasEnded();
    function draw() {
      fill(view, screen.lines());
      fill(time, duration(Math.round(position * 1000)));
      view.scrollTop = view.scrollHeight;
    }
    for await (const event of events(run, signal)) {
      if (!Array.isArray(event)) {
        screen = new Screen(event.width, event.height);
        continue;
      }
      const [at, kind, data] = event;
      owed += Math.min((at - position) * 1000, LONGEST_PAUSE) / Number(speed);
      if (owed >= FRAME || performance.now() - drawn >= FRAME) {
        draw();
        await new Promise((resume) => setTimeout(resume, owed));
        await held?.promise;
        if (signal.aborted) return;
        [owed, drawn] = [0, performance.now()];
      }
      position = at;
      if (kind === "o") screen.write(data);
      else if (kind === "r") screen.resize(Number.parseInt(data, 10), Number(data.split("x")[1]));
      else if (kind === "m" && data === END) lacksEnd = false;
      else if (kind === "m") fill(notice, dim(data));
    }
    if (lacksEnd) fill(notice, dim(CUT_SHORT));
    draw();
  }

  /** @param {string} chosen */
  function choose(chosen) {
    speed = chosen;
    fill(speeds, choices(SPEEDS, speed, choose));
  }
  choose(speed);
  const bar = h(
    "div",
    { class: "toolbar" },
    h("h2", {}, "Recording"),
    time,
    h("span", { class: "gap" }),
    speeds,
    button,
  );
  return h("section", { class: "box", "aria-label": "Recording" }, bar, view, notice);
}

/**
 * The lines of an asciicast: its header, and then its events.
 * @param {string} run
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<{width: number, height: number} | [seconds: number, kind: string, data: string]>}
 */
async function* events(run, signal) {
  for (let offset = 0; ; ) {
    const { lines, next } = await read("recording", { run, offset }, signal);
    if (next === offset) return;
    for (const line of lines.split("\n")) if (line) yield JSON.parse(line);
    offset = next;
  }
}
