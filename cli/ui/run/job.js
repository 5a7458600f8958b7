// The panel of one job: where it stands, its attempts, and their output.

import { read } from "../api.js";
import { fill, h } from "../dom.js";
import { poll } from "../live.js";
import { remember } from "../route.js";
import { badge, choiceGroup, choices, dim, facts, hostLink, mono, prose, when } from "../widgets.js";
import * as words from "../words.js";
import { followOutput } from "./output.js";
import { followResults } from "./results.js";
import { groupOf } from "./rows.js";

export class JobPanel {
  screen = h("div", { class: "screen", tabindex: 0, role: "region", "aria-label": "Output" });
  #sheet = h("div", { class: "results", hidden: true });
  #title = h("header");
  #about = h("div", { class: "about" });
  #notice = h("div");
  #outputNotice = h("div");
  #streams = choiceGroup("Stream");
  #attempts = h("select", { "aria-label": "Attempt", hidden: true });
  #siblings = h("select", { "aria-label": "Job of this step", hidden: true });
  #footer = h("footer", { class: "dim" });
  #watching = new AbortController();
  #reading = new AbortController();
  /** The attempt and stream on the screen. */
  #shown = "";
  #run = "";
  /** @type {Job | null} */
  #job = null;

  /**
   * @param {Visit} visit
   * @param {(key: string) => void} choose
   */
  constructor({ params, signal }, choose) {
    /** @type {Stream} */
    this.stream = params.get("stream") === "stderr" ? "stderr" : "stdout";
    /** A playbook's job shows its results, until the user picks a stream. */
    this.wantsResults = !["stdout", "stderr"].includes(params.get("stream") ?? "");
    /** The attempt that the user picked; without one, the latest is shown. */
    this.number = params.get("attempt") ?? "";
    this.signal = signal;
    const tools = h(
      "div",
      { class: "toolbar" },
      this.#streams,
      h("span", { class: "gap" }),
      this.#siblings,
      this.#attempts,
    );
    const output = [this.#outputNotice, this.screen, this.#sheet, this.#footer];
    const parts = [this.#title, this.#notice, this.#about, tools, output];
    this.element = h("aside", { class: "panel job", "aria-label": "Job" }, parts);
    this.#siblings.addEventListener("change", () => choose(this.#siblings.value));
    this.#attempts.addEventListener("change", () => {
      this.number = this.#attempts.value;
      remember({ attempt: this.number });
      this.#draw();
    });
    signal.addEventListener("abort", () => this.#stop());
  }

  /**
   * @param {string} run
   * @param {string} key
   */
  watch(run, key) {
    this.#stop();
    if (this.signal.aborted) return;
    [this.#watching, this.#run, this.#shown, this.#job] = [new AbortController(), run, "", null];
    poll(this.#watching.signal, this.#notice, 1000, async (signal) => {
      this.#job = await read("job", { run, job: key }, signal);
      this.#draw();
      // A lost job's host may yet report.
      return !["pending", "running", "lost"].includes(this.#job.state) && "done";
    });
  }

  /**
   * @param {BriefJob[]} jobs Those that share the chosen job's cell.
   * @param {string} chosen
   */
  offer(jobs, chosen) {
    const options = jobs.map(([key, , state], index) =>
      h("option", { value: key }, `${index + 1} of ${jobs.length}: ${words.state(state)}`),
    );
    fill(this.#siblings, options);
    [this.#siblings.value, this.#siblings.hidden] = [chosen, jobs.length < 2];
  }

  #stop() {
    this.#watching.abort();
    this.#reading.abort();
  }

  #draw() {
    const job = this.#job;
    if (!job) return;
    const attempt = job.attempts.find(({ number }) => String(number) === this.number) ?? job.attempts.at(-1);
    const { state, detail } = attempt && attempt !== job.attempts.at(-1) ? attempt : job;
    const host = job.host === "any" ? "any host" : job.host && hostLink(job.host);
    fill(
      this.#title,
      h("h2", {}, host ? [host, " ", dim(job.step)] : job.step),
      job.ignored ? badge("ignored", `${words.state(state)}, ignored`) : badge(state),
    );
    const pairs = facts([
      ["In", groupOf(job)],
      ["Started", attempt && when(attempt.started_at)],
      [
        attempt?.finished_at ? "Took" : "Running for",
        attempt && words.elapsed(attempt.started_at, attempt.finished_at),
      ],
      ["Exit code", attempt?.exit_code],
      ["Ran on", attempt && attempt.host !== job.host && hostLink(attempt.host)],
      ["Item", job.item !== null && mono(JSON.stringify(job.item))],
      ...Object.entries(job.outputs ?? {}),
    ]);
    fill(this.#about, detail && detail !== `exit code ${attempt?.exit_code}` && h("p", {}, prose(detail)), pairs);
    fill(
      this.#attempts,
      job.attempts.map(({ number, state }) =>
        h("option", { value: number }, `Attempt ${number}: ${words.state(state)}`),
      ),
    );
    [this.#attempts.value, this.#attempts.hidden] = [String(attempt?.number), job.attempts.length < 2];
    const showsResults = job.playbook && this.wantsResults;
    [this.#sheet.hidden, this.screen.hidden] = [!showsResults, showsResults];
    this.#drawStreams(job, attempt);
    this.#read(job, attempt);
  }

  /**
   * @param {Job} job
   * @param {Attempt | undefined} attempt
   */
  #drawStreams(job, attempt) {
    /** @type {(stream: Stream) => [string, Child]} */
    const option = (stream) => [
      stream,
      [stream, attempt?.sizes?.[stream] ? [" ", dim(words.size(attempt.sizes[stream]))] : null],
    ];
    const options = [option("stdout"), option("stderr")];
    if (job.playbook) options.unshift(["results", "results"]);
    const shown = this.#sheet.hidden ? this.stream : "results";
    const buttons = choices(options, shown, (stream) => {
      this.wantsResults = stream === "results";
      this.stream = stream === "stderr" ? "stderr" : "stdout";
      remember({ stream });
      this.#draw();
    });
    buttons[(options.findIndex(([value]) => value === shown) + 1) % buttons.length]?.setAttribute("data-key", "o");
    fill(this.#streams, buttons);
  }

  /**
   * @param {Job} job
   * @param {Attempt | undefined} attempt
   */
  #read(job, attempt) {
    const view = this.#sheet.hidden ? this.stream : "results";
    const wanted = `${attempt?.id ?? job.state} ${view} ${attempt?.state === "lost" && attempt.detail}`;
    if (wanted === this.#shown) return;
    this.#reading.abort();
    [this.#shown, this.#reading] = [wanted, new AbortController()];
    if (!attempt) {
      this.screen.replaceChildren();
      this.#sheet.replaceChildren();
      fill(this.#outputNotice);
      const unstarted = job.state === "pending" ? "It has not started yet" : "It never started";
      fill(this.#footer, job.host ? unstarted : "No host has had it, so it has no output");
      return;
    }
    const step = job.step && ` --step ${job.step.split("[")[0]}`;
    const command = `leasehand logs ${this.#run} --host ${job.host}${step} --attempt ${attempt.number}${this.stream === "stderr" ? " --stderr" : ""}`;
    const latest = () => this.#job?.attempts.find(({ id }) => id === attempt.id) ?? attempt;
    const parts = { screen: this.screen, footer: this.#footer, notice: this.#outputNotice };
    if (view === "results") followResults({ ...parts, sheet: this.#sheet, attempt: latest }, this.#reading.signal);
    else followOutput({ ...parts, attempt: latest, stream: this.stream, command }, this.#reading.signal);
  }
}
