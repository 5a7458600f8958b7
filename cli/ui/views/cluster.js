// The cards above the fleet: hosts by state, controllers, relays and storage.

import { h } from "../dom.js";
import { alarm, badge, dim, link, meter, mono } from "../widgets.js";
import { count, number, relative, size } from "../words.js";

const HOST_STATES = ["online", "draining", "offline", "revoked"];

/**
 * @param {BriefHost[]} hosts
 * @returns {[string, number][]}
 */
export function byState(hosts) {
  return HOST_STATES.map((state) => [state, hosts.filter((host) => host.state === state).length]);
}

/** @param {BriefHost[]} hosts */
export function hostsCard(hosts) {
  const counts = byState(hosts);
  const running = hosts.reduce((sum, host) => sum + host.running, 0);
  const conflicts = hosts.filter((host) => host.conflict).length;
  return [
    h("h2", {}, "Hosts online"),
    h("p", { class: "figure" }, number(counts[0]?.[1] ?? 0), " ", dim(`of ${number(hosts.length)}`)),
    meter(counts.filter(([, count]) => count > 0)),
    line(
      dim(`${count(running, "job")} running`),
      conflicts > 0 && link("fleet", { q: "conflict" }, count(conflicts, "conflict")),
    ),
  ];
}

/** @param {Status} status */
export function controllersCard({ controllers }) {
  const lines = controllers.map(({ id, address, leader, version, since }) => {
    const name = h("span", { title: `${id}, registered ${relative(since)}` }, mono(address), " ", dim(version));
    return line(name, leader ? badge("online", "leader") : dim("follower"));
  });
  return [h("h2", {}, "Controllers"), lines];
}

/**
 * A relay is known by the hosts that name it in their path.
 * @param {BriefHost[]} hosts
 */
export function relaysCard(hosts) {
  /** @type {Map<string, number>} */
  const behind = new Map();
  for (const { via } of hosts) for (const relay of via) behind.set(relay, (behind.get(relay) ?? 0) + 1);
  const states = new Map(hosts.filter(({ name }) => behind.has(name)).map(({ name, state }) => [name, state]));
  const lines = [...behind]
    .sort(([a], [b]) => a.localeCompare(b))
    .map(([name, hosts]) => {
      const state = states.get(name);
      return line([link("fleet", { q: `via:${name}` }, name), " ", dim(count(hosts, "host"))], state && badge(state));
    });
  return [h("h2", {}, "Relays"), lines.length > 0 ? lines : line(dim("No host is behind a relay"), null)];
}

/** @param {Status} status */
export function storageCard({ store, blobs }) {
  const health = (/** @type {boolean} */ healthy) =>
    healthy ? badge("online", "healthy") : badge("failed", "failing");
  return [
    h("h2", {}, "Storage"),
    line(["Store ", dim(`${store.kind}, ${size(store.used_bytes)}`)], health(store.healthy)),
    line("Blobs", health(blobs.healthy)),
  ];
}

/** @param {Status} status */
export function troubles({ controllers, store, blobs }) {
  return [
    !controllers.some(({ leader }) => leader) && alarm("No controller leads", "No job starts or ends until one does."),
    store.problems.map((problem) => alarm("Store", problem)),
    blobs.problem && alarm("Blobs", blobs.problem),
  ];
}

/**
 * @param {Child} left
 * @param {Child} right
 */
function line(left, right) {
  return h("p", { class: "line" }, h("span", {}, left), right);
}
