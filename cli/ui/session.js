// Who the page acts for, and what it shows to a browser that has no session.

import { change, SHARED, signIn } from "./api.js";
import { h } from "./dom.js";
import { alarm, empty } from "./widgets.js";

/** The address that was asked for before signing in. It belongs to the tab, which the provider sends back here. */
const WANTED = "wanted";
/** What the server says when it has turned nobody away. */
const NO_SESSION = "this browser has no session";
let refusedLink = "";

/** If the address holds a token, trades it for a session, and leaves the address that was wanted in its place. */
export async function redeem() {
  if (!location.hash.startsWith("#token=")) return;
  const token = location.hash.slice("#token=".length);
  history.replaceState(null, "", sessionStorage.getItem(WANTED) ?? "#/");
  sessionStorage.removeItem(WANTED);
  // A spent link is no fault in the browser that spent it, whose session still works.
  refusedLink = await signIn(token).then(
    () => "",
    (error) => error.message,
  );
}

export async function signOut() {
  await change("logout", {});
  location.replace("/");
}

/** @param {string} why What the server said. */
export function signedOut(why) {
  if (!SHARED) {
    const cause = refusedLink ? `Signing in failed: ${refusedLink}.` : "This browser has no session.";
    return empty("Not signed in", `${cause} Run \`leasehand ui\`, and open the link that it prints. It works once.`);
  }
  const keepAddress = () => void (location.hash.startsWith("#/") && sessionStorage.setItem(WANTED, location.hash));
  return h(
    "section",
    { class: "welcome" },
    h("img", { src: "/icon.svg", alt: "", width: 44, height: 44 }),
    h("h1", {}, "Not signed in"),
    why === NO_SESSION ? h("p", { class: "dim" }, "Use your company's account.") : alarm("No access", why),
    h("a", { class: "button primary", href: "/login", onclick: keepAddress }, "Sign in"),
  );
}
