// Keeps a part of the page fresh. It asks again and again: streams would use up the browser's six connections.

import { Refusal } from "./api.js";
import { fill } from "./dom.js";
import { problem } from "./widgets.js";

/** A task rests for this many times as long as it took, so a large answer is asked for seldom. */
const REST_FACTOR = 3;
const LONGEST_REST = 15000;
/** Asking again would get the same answer, and each denial would be added to the audit trail. */
const FINAL = ["denied", "invalid", "signed_out", "full"];

/**
 * Runs `task` now and then every `interval` ms while the tab is visible, until it returns "done" or `signal` fires.
 * A failure is shown in `notice`. The function that is returned starts it afresh.
 * @param {AbortSignal} signal
 * @param {HTMLElement} notice
 * @param {number} interval
 * @param {(signal: AbortSignal) => Promise<unknown>} task
 */
export function poll(signal, notice, interval, task) {
  let current = new AbortController();
  signal.addEventListener("abort", () => current.abort());

  /** @param {AbortSignal} signal */
  async function repeat(signal) {
    while (!signal.aborted) {
      const began = performance.now();
      let rest = interval;
      try {
        const result = await task(signal);
        fill(notice);
        if (result === "done") return;
        rest = Math.min(Math.max(interval, (performance.now() - began) * REST_FACTOR), LONGEST_REST);
      } catch (error) {
        if (signal.aborted) return;
        fill(notice, problem(error));
        if (!(error instanceof Refusal)) throw error;
        if (FINAL.includes(error.kind)) return;
      }
      await new Promise((resume) => setTimeout(resume, rest));
      if (document.hidden) {
        await new Promise((resume) => document.addEventListener("visibilitychange", resume, { once: true }));
      }
    }
  }

  function restart() {
    current.abort();
    current = new AbortController();
    const own = current.signal;
    // Not at once, so that the task may use whatever its caller sets up next.
    if (!signal.aborted) queueMicrotask(() => repeat(own));
  }
  restart();
  return restart;
}

/**
 * Calls `act` once the calls have paused, as when typing stops.
 * @param {() => void} act
 * @param {number} pause
 */
export function debounced(act, pause = 200) {
  let timer = 0;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(act, pause);
  };
}
