// Signs in, and shows the page that the address names.

import { news, read, signIn } from "./api.js";
import { byId, fill, h } from "./dom.js";
import { press, showShortcuts } from "./keys.js";
import { current, href } from "./route.js";
import { runPage } from "./run/page.js";
import { offerThemes } from "./theme.js";
import { eventsPage } from "./views/events.js";
import { fleetPage } from "./views/fleet.js";
import { locksPage } from "./views/locks.js";
import { rulesPage } from "./views/rules.js";
import { runsPage } from "./views/runs.js";
import { schedulesPage } from "./views/schedules.js";
import { badge, empty } from "./widgets.js";

const PAGES = [
  { path: "fleet", title: "Fleet", show: fleetPage },
  { path: "runs", title: "Runs", show: runsPage },
  { path: "locks", title: "Locks", show: locksPage },
  { path: "schedules", title: "Schedules", show: schedulesPage },
  { path: "rules", title: "Rules", show: rulesPage },
  { path: "events", title: "Events", show: eventsPage },
];

/** @type {Record<string, [state: string, text: string]>} */
const CONTACT = {
  live: ["online", "Live"],
  slow: ["draining", "Waiting for the cluster"],
  cut: ["failed", "Out of date"],
  gone: ["failed", "Out of date"],
};

const root = byId("page");
let visit = new AbortController();
let refusedLink = "";

async function navigate() {
  visit.abort();
  visit = new AbortController();
  const { signal } = visit;
  if (location.hash.startsWith("#token=")) {
    const token = location.hash.slice("#token=".length);
    history.replaceState(null, "", href("fleet"));
    // A spent link is no fault in the browser that spent it, whose session still works.
    refusedLink = await signIn(token).then(
      () => "",
      (error) => error.message,
    );
    if (signal.aborted) return;
  }
  const {
    parts: [path = "fleet", id],
    params,
  } = current();
  const page = PAGES.find((page) => page.path === path);
  const links = PAGES.map((one, index) => {
    const attributes = { href: href(one.path), "data-key": index + 1, "aria-current": one === page ? "page" : null };
    return h("a", attributes, one.title);
  });
  fill(byId("pages"), links);
  document.title = `${page?.title ?? "Not found"} · Leasehand`;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  root.replaceChildren();
  root.focus();
  if (!page) root.append(empty("There is no such page", "Choose one above."));
  else if (path === "runs" && id) runPage({ root, params, signal }, id);
  else page.show({ root, params, signal });
  // Whatever makes this fail is shown by the page.
  read("me", {}, signal).then(
    ({ user }) => fill(byId("user"), user),
    () => {},
  );
}

/** @param {string} contact */
function showContact(contact) {
  const shown = CONTACT[contact];
  fill(byId("contact"), shown && badge(...shown));
  if (contact !== "signed_out") return;
  visit.abort();
  fill(byId("user"));
  const why = refusedLink ? `Signing in failed: ${refusedLink}.` : "This browser has no session.";
  root.replaceChildren(
    empty("Not signed in", `${why} Run \`leasehand ui\`, and open the link that it prints. It works once.`),
  );
}

offerThemes(byId("theme"));
byId("help").dataset.key = "?";
byId("help").addEventListener("click", showShortcuts);
news.addEventListener("contact", (event) => showContact(/** @type {CustomEvent<string>} */ (event).detail));
addEventListener("keydown", press);
addEventListener("hashchange", navigate);
navigate();
