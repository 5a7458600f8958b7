// The fleet: its controllers and relays, and its hosts with a search.

import { read } from "../api.js";
import { fill, h } from "../dom.js";
import { debounced, poll } from "../live.js";
import { remember } from "../route.js";
import {
  alarm,
  badge,
  choiceGroup,
  choices,
  dim,
  empty,
  facts,
  hostLink,
  link,
  mono,
  searchBox,
  when,
} from "../widgets.js";
import { matcher, number } from "../words.js";
import { byState, controllersCard, hostsCard, relaysCard, storageCard, troubles } from "./cluster.js";
import { layOut } from "./listing.js";

/** A search with any of these is a target, which the cluster resolves. */
const TARGET = /[*&|!,(]|^fact\./;

const RECENT_RUNS = 8;

/** @type {Column<BriefHost>[]} */
const COLUMNS = [
  {
    title: "Host",
    width: "minmax(11rem, 1.2fr)",
    cell: ({ name, conflict, warnings }) => [
      h("b", {}, name),
      conflict && [" ", badge("failed", "conflict")],
      warnings.length > 0 && [" ", badge("failed", "warning")],
    ],
  },
  { title: "State", width: "7.5rem", cell: ({ state }) => badge(state) },
  { title: "Since", width: "6.5rem", cell: ({ since }) => dim(when(since)) },
  { title: "Jobs", width: "6rem", cell: ({ running, slots }) => [number(running), dim(` / ${number(slots)}`)] },
  { title: "OS", width: "6.5rem", cell: ({ os }) => os },
  { title: "Via", width: "minmax(6rem, 0.7fr)", cell: ({ via }) => via.join(", ") },
  { title: "Labels", width: "minmax(10rem, 2fr)", cell: (host) => labels(host).map((text) => h("code", {}, text)) },
];

/** @param {Visit} visit */
export function fleetPage(visit) {
  let [query, state] = [visit.params.get("q") ?? "", visit.params.get("state") ?? ""];
  /** @type {BriefHost[] | null} */
  let hosts = null;
  /** What the search matched, if it is a target. @type {BriefHost[]} */
  let targeted = [];
  const card = () => h("section", { class: "card" });
  const cards = { hosts: card(), controllers: card(), relays: card(), storage: card() };
  const [states, alarms, statusNotice, targetNotice] = [choiceGroup("State"), h("div"), h("div"), h("div")];
  const hostNotice = h("div");
  const search = searchBox("Search, or a target such as web-*&env=prod", query, (typed) => {
    query = typed;
    remember({ q: query });
    page.table.rewind();
    if (!TARGET.test(query)) draw();
    resolveSoon();
  });
  const page = layOut(visit, {
    title: "Hosts",
    columns: COLUMNS,
    key: ({ name }) => name,
    tools: [states, search],
    above: [h("div", { class: "cards" }, Object.values(cards)), alarms],
    opened: () => describe(),
  });
  page.notice.after(targetNotice, hostNotice, statusNotice);

  function draw() {
    if (!hosts) return;
    const matches = matcher(query);
    const found = TARGET.test(query) ? targeted : query ? hosts.filter((host) => matches(text(host))) : hosts;
    const options = byState(found).filter(([name, count]) => count > 0 || name === state);
    fill(states, choices([["", "All", found.length], ...options.map(option)], state, chooseState));
    const blank = empty("No hosts yet", "`leasehand token create` makes a token for an agent to join with.");
    page.show(state ? found.filter((host) => host.state === state) : found, hosts.length, blank);
  }

  /** @param {string} chosen */
  function chooseState(chosen) {
    state = chosen;
    remember({ state });
    page.table.rewind();
    draw();
  }

  poll(visit.signal, statusNotice, 3000, async (signal) => {
    const status = await read("status", {}, signal);
    fill(cards.controllers, controllersCard(status));
    fill(cards.storage, storageCard(status));
    fill(alarms, troubles(status));
  });
  poll(visit.signal, page.notice, 2000, async (signal) => {
    hosts = await read("hosts", {}, signal);
    fill(cards.hosts, hostsCard(hosts));
    fill(cards.relays, relaysCard(hosts));
    draw();
  });
  const resolve = poll(visit.signal, targetNotice, 2000, async (signal) => {
    if (!TARGET.test(query)) return "done";
    try {
      targeted = await read("hosts", { target: query }, signal);
    } catch (error) {
      if (!signal.aborted) targeted = [];
      throw error;
    } finally {
      draw();
    }
    return null;
  });
  const resolveSoon = debounced(resolve);
  const describe = poll(visit.signal, hostNotice, 3000, async (signal) => {
    const name = page.open();
    if (!name) return "done";
    const host = await read("host", { name }, signal).catch((error) => {
      if (!signal.aborted) page.describe(name, null);
      throw error;
    });
    return page.describe(name, details(host, await read("runs", { host: name, limit: RECENT_RUNS }, signal)));
  });
}

/**
 * @param {[string, number]} counted
 * @returns {[string, Child, number]}
 */
function option([state, count]) {
  return [state, badge(state), count];
}

/** @param {{labels: Record<string, string>}} host */
function labels(host) {
  return Object.entries(host.labels).map(([key, value]) => `${key}=${value}`);
}

/** @param {BriefHost} host */
function text(host) {
  const via = host.via.map((relay) => `via:${relay}`);
  const troubled = [host.conflict ? "conflict" : "", ...host.warnings.map((warning) => `warning ${warning}`)];
  return [host.name, host.state, host.os, ...troubled, ...via, ...labels(host)].join(" ");
}

/**
 * @param {Host} host
 * @param {Run[]} runs The latest that covered it.
 */
function details(host, runs) {
  /** @type {(title: string, values: Record<string, string>) => Child} */
  const section = (title, values) =>
    Object.keys(values).length > 0 && [h("h3", {}, title), facts(Object.entries(values))];
  return [
    host.conflict && alarm("Conflict", host.conflict),
    host.warnings.map((warning) => alarm("Warning", warning)),
    facts([
      ["State", badge(host.state)],
      ["Since", when(host.since)],
      ["Jobs", `${number(host.running)} of ${number(host.slots)} slots`],
      ["Controller", host.controller && mono(host.controller)],
      ["Via", host.via.length > 0 && host.via.map((relay, index) => [index > 0 && ", ", hostLink(relay)])],
      [
        "Events",
        [
          link("events", { tag: `host/${host.name}/*` }, "Its own"),
          ", ",
          link("events", { tag: `job/*/${host.name}/*` }, "those of its jobs"),
        ],
      ],
    ]),
    runs.length > 0 && [
      h("h3", {}, "History"),
      runs.map(({ id, name, state, submitted_at }) =>
        h(
          "p",
          { class: "line" },
          h("span", {}, badge(state, ""), link(`runs/${id}`, {}, name)),
          dim(when(submitted_at)),
        ),
      ),
      link("runs", { host: host.name }, "All its runs"),
    ],
    section("Labels", host.labels),
    section("Facts", host.facts),
  ];
}
