// The event log, newest first.

import { read } from "../api.js";
import { h } from "../dom.js";
import { debounced, poll } from "../live.js";
import { remember } from "../route.js";
import { dim, empty, facts, hostLink, link, mono, runLink, searchBox } from "../widgets.js";
import { clock } from "../words.js";
import { layOut } from "./listing.js";

const MAX_EVENTS = 2000;

/** @type {Column<Logged>[]} */
const COLUMNS = [
  { title: "Number", width: "6rem", cell: ({ seq }) => dim(seq) },
  { title: "Time", width: "11rem", cell: ({ time }) => clock(time) },
  { title: "Tag", width: "minmax(19rem, 1fr)", cell: ({ tag }) => mono(tag) },
  { title: "Source", width: "8rem", cell: ({ source }) => source },
  { title: "Data", width: "minmax(5rem, 1fr)", cell: ({ data }) => dim(mono(data.slice(0, 200))) },
];

/** @param {Visit} visit */
export function eventsPage(visit) {
  let tag = visit.params.get("tag") ?? "";
  /** Every match in `from < seq <= through`, if anything has been read. @type {Answers["events"] | null} */
  let held = null;
  let [paused, wantsOlder] = [false, false];
  const search = searchBox("Tag, such as job/** or host/*/offline", tag, (typed) => {
    tag = typed;
    remember({ tag });
    startOver();
  });
  const startOver = debounced(() => {
    held = null;
    page.table.rewind();
    page.show([], 0, null);
    setPaused(false);
  });
  const pause = h("button", { type: "button", onclick: () => setPaused(!paused) }, "Pause");
  const older = h("button", { type: "button", onclick: loadOlder }, "Older");
  const page = layOut(visit, {
    title: "Events",
    columns: COLUMNS,
    key: ({ seq }) => String(seq),
    tools: [search, pause, older],
    opened: () => (page.open() && !paused ? setPaused(true) : draw()),
  });

  /** @param {boolean} wanted */
  function setPaused(wanted) {
    paused = wanted;
    pause.textContent = paused ? "Follow" : "Pause";
    refresh();
  }

  function loadOlder() {
    wantsOlder = true;
    setPaused(true);
  }

  /** @type {Logged | undefined} */
  let open;
  function draw() {
    if (!held) return;
    const advice =
      held.from > 0 ? "Older goes on searching further back." : "In a tag, `*` is one segment and `**` any number.";
    page.show(held.events, held.events.length, empty(tag ? "No event has this tag" : "No events", advice));
    older.disabled = held.from === 0;
    open = [...held.events, open].find((event) => String(event?.seq) === page.open());
    page.describe(`Event ${page.open()}`, open ? details(open) : empty("It is not in the log"));
  }

  const refresh = poll(visit.signal, page.notice, 1000, async (signal) => {
    const linked = Number(page.open());
    if (!held && linked > 0) [open] = (await read("events", { after: linked - 1, through: linked }, signal)).events;
    if (held && wantsOlder) {
      const { events, from } = await read("events", { tag, through: held.from }, signal);
      const all = [...held.events, ...events];
      const through = all.length > MAX_EVENTS ? (all.at(-MAX_EVENTS)?.seq ?? 0) : held.through;
      held = { events: all.slice(-MAX_EVENTS), from, through };
    } else if (!held || !paused) {
      held = joined(await read("events", { tag, after: held?.through ?? 0 }, signal), held);
    }
    wantsOlder = false;
    draw();
    return paused && "done";
  });
}

/**
 * After a burst the two do not meet. The older ones then go, so that the list never hides a gap.
 * @param {Answers["events"]} newer
 * @param {Answers["events"] | null} older
 */
function joined(newer, older) {
  if (!older || newer.from > older.through) return newer;
  const all = [...newer.events, ...older.events];
  return { events: all.slice(0, MAX_EVENTS), from: all[MAX_EVENTS]?.seq ?? older.from, through: newer.through };
}

/** @param {Logged} event */
function details({ tag, time, source, data, cut }) {
  const [kind, name = "", host] = tag.split("/");
  return [
    facts([
      ["Tag", mono(tag)],
      ["Time", clock(time)],
      ["Source", source],
      ["Run", (kind === "run" || kind === "job") && runLink(name)],
      ["Host", kind === "host" ? hostLink(name) : kind === "job" && host && hostLink(host)],
      ["About", (kind === "rule" || kind === "schedule") && link(`${kind}s`, { open: name }, `${kind} ${name}`)],
    ]),
    h("h3", {}, cut ? "The first 16 KiB of its data" : "Data"),
    h("pre", {}, indented(data)),
  ];
}

/**
 * Lays JSON out without parsing it, which would round large numbers.
 * @param {string} json
 */
function indented(json) {
  let depth = 0;
  const newLine = () => `\n${"  ".repeat(Math.max(0, Math.min(depth, 20)))}`;
  return json.replace(/"(?:[^"\\]|\\.)*"?|\{\}|\[\]|[{}[\],:]|\s+/g, (token) => {
    if (token === "{" || token === "[") depth += 1;
    if (token === "}" || token === "]") depth -= 1;
    if (token === "{" || token === "[" || token === ",") return token + newLine();
    if (token === "}" || token === "]") return newLine() + token;
    return token === ":" ? ": " : token.trim();
  });
}
