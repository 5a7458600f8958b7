// Signs in, and shows the page that the address names.

import { news, read, SHARED } from "./api.js";
import { byId, fill, h } from "./dom.js";
import { press, showShortcuts } from "./keys.js";
import { poll } from "./live.js";
import { PAGES } from "./pages.js";
import { current, href } from "./route.js";
import { redeem, signedOut, signOut } from "./session.js";
import { offerThemes } from "./theme.js";
import { badge, empty, problem } from "./widgets.js";
import { number } from "./words.js";

/** @type {Record<string, [state: string, text: string]>} */
const CONTACT = {
  live: ["online", "Live"],
  slow: ["draining", "Waiting for the cluster"],
  cut: ["failed", "Out of date"],
  gone: ["failed", "Out of date"],
};

const root = byId("page");
let visit = new AbortController();
/** @type {Me | null} */
let me = null;
/** How many runs wait for the user's approval. */
let waiting = 0;

async function navigate() {
  visit.abort();
  visit = new AbortController();
  const { signal } = visit;
  if (location.hash.startsWith("#token=")) me = null;
  await redeem();
  // Whatever makes this fail is shown by the page.
  me ??= await read("me", {}, signal).catch(() => null);
  if (signal.aborted) return;
  fill(byId("user"), me?.user);
  byId("logout").hidden = !(SHARED && me);
  const offered = PAGES.filter(({ isFor }) => !me || !isFor || isFor(me));
  if (current().parts.length === 0) history.replaceState(null, "", href(offered[0]?.path ?? ""));
  const {
    parts: [path, id],
    params,
  } = current();
  const page = PAGES.find((page) => page.path === path);
  showLinks(offered, page);
  document.title = `${page?.title ?? "Not found"} · Leasehand`;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  root.replaceChildren();
  root.focus();
  if (!page) root.append(empty("There is no such page", "Choose one above."));
  else if (page.showOne && id) page.showOne({ root, params, signal, me }, id);
  else page.show({ root, params, signal, me });
  byId("pages").querySelector("[aria-current]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
  // The count is an extra, so its failure is not shown.
  poll(signal, h("div"), 10000, async (signal) => {
    waiting = (await read("approvals", {}, signal)).count;
    showLinks(offered, page);
  });
}

/**
 * @param {Page[]} offered
 * @param {Page | undefined} shown
 */
function showLinks(offered, shown) {
  const links = offered.map((page) => {
    const attributes = { href: href(page.path), "data-key": page.key, "aria-current": page === shown ? "page" : null };
    const count = page.path === "approvals" && waiting > 0 && h("span", { class: "count" }, number(waiting));
    return h("a", attributes, page.title, count);
  });
  fill(byId("pages"), links);
}

/** @param {Contact} contact */
function showContact({ state, why }) {
  const shown = CONTACT[state];
  fill(byId("contact"), shown && badge(...shown));
  if (state !== "signed_out") return;
  visit.abort();
  [me, byId("logout").hidden] = [null, true];
  fill(byId("user"));
  fill(byId("pages"));
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  root.replaceChildren(signedOut(why));
}

offerThemes(byId("theme"));
byId("help").dataset.key = "?";
byId("help").addEventListener("click", showShortcuts);
byId("logout").addEventListener("click", () => signOut().catch((error) => root.replaceChildren(problem(error))));
news.addEventListener("contact", (event) => showContact(/** @type {CustomEvent<Contact>} */ (event).detail));
addEventListener("keydown", press);
addEventListener("hashchange", navigate);
navigate();
