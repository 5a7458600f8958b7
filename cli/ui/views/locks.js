// Who holds each lock, and who waits for it.

import { read } from "../api.js";
import { h } from "../dom.js";
import { badge, claimant, dim, empty, facts } from "../widgets.js";
import { number } from "../words.js";
import { listing } from "./listing.js";

/** @param {Visit} visit */
export function locksPage(visit) {
  listing(visit, {
    title: "Locks",
    load: (signal) => read("locks", {}, signal),
    key: (lock) => `${kind(lock)}:${lock.name}`,
    text: (lock) =>
      [lock.name, ...[...lock.holders, ...lock.waiters].flatMap(({ run, host }) => [run, host])].join(" "),
    columns: [
      { title: "Lock", width: "minmax(10rem, 1fr)", cell: (lock) => h("b", {}, lock.name) },
      { title: "Kind", width: "5rem", cell: kind },
      { title: "Held", width: "7rem", cell: (lock) => `${number(lock.holder_count)} of ${number(lock.limit)}` },
      { title: "Waiting", width: "7rem", cell: ({ waiter_count: n }) => (n ? badge("draining", number(n)) : dim("0")) },
      { title: "First holder", width: "minmax(20rem, 2fr)", cell: ({ holders: [first] }) => first && claimant(first) },
    ],
    details: (lock) => [
      facts([
        ["Kind", `${kind(lock)} lock`],
        ["Limit", number(lock.limit)],
      ]),
      claimants("Holders", lock.holders, lock.holder_count),
      claimants("Waiting, in order", lock.waiters, lock.waiter_count),
    ],
    blank: () => empty("No lock is held or wanted", "A job takes one with `leasehand run --lock NAME`."),
  });
}

/** @param {LockStatus} lock */
function kind(lock) {
  return lock.run_lock ? "run" : "job";
}

/**
 * @param {string} title
 * @param {Claimant[]} listed
 * @param {number} count
 */
function claimants(title, listed, count) {
  const more = count > listed.length && dim(`and ${number(count - listed.length)} more`);
  return (
    count > 0 && [
      h("h3", {}, title),
      h(
        "ol",
        {},
        listed.map((one) => h("li", {}, claimant(one))),
      ),
      more,
    ]
  );
}
