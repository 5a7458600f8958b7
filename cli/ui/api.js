// Asks the server, with the session's secret. Storage belongs to one port, as a cookie would not.

const SESSION = "session";
/** An answer that takes this long, in ms, is reported as overdue. */
const OVERDUE_AFTER = 4000;

/** Only the dashboard that a team shares is served over TLS. */
export const SHARED = location.protocol === "https:";
/**
 * The latest tagged answer to each read, so that one which has not changed is not sent again.
 * @type {Map<string, {address: string, tag: string, answer: unknown}>}
 */
const tagged = new Map();

/** Fires `contact`. */
export const news = new EventTarget();
let overdue = 0;

export class Refusal extends Error {
  /**
   * @param {string} kind
   * @param {string} message
   */
  constructor(kind, message) {
    super(message);
    this.kind = kind;
  }
}

/**
 * Trades the link's token for a session.
 * @param {string} token
 */
export async function signIn(token) {
  localStorage.setItem(SESSION, (await send("POST", "session", {}, token, null, null)).session);
}

/**
 * @template {keyof Answers} N
 * @param {N} name
 * @param {Record<string, string | number>} params
 * @param {AbortSignal | null} signal
 * @returns {Promise<Answers[N]>}
 */
export function read(name, params, signal) {
  return ask("GET", name, params, signal, null);
}

/**
 * @template {keyof Changes} N
 * @param {N} name
 * @param {Record<string, string | number>} params
 * @param {object | null} body
 * @returns {Promise<Changes[N]>}
 */
export function change(name, params, body = null) {
  return ask("POST", name, params, null, body);
}

/**
 * @param {string} method
 * @param {string} name
 * @param {Record<string, string | number>} params
 * @param {AbortSignal | null} signal
 * @param {object | null} body
 */
async function ask(method, name, params, signal, body) {
  let [late, contact, why] = [false, "live", ""];
  const timer = setTimeout(() => {
    late = true;
    overdue += 1;
    report({ state: "slow", why });
  }, OVERDUE_AFTER);
  try {
    return await send(method, name, params, localStorage.getItem(SESSION) ?? "", signal, body);
  } catch (error) {
    const { kind, message } = error instanceof Refusal ? error : { kind: "", message: "" };
    if (kind === "unavailable" || kind === "disconnected") contact = "cut";
    if (kind === "gone" || kind === "signed_out") [contact, why] = [kind, message];
    throw error;
  } finally {
    clearTimeout(timer);
    if (late) overdue -= 1;
    if (!signal?.aborted) report({ state: contact === "live" && overdue > 0 ? "slow" : contact, why });
  }
}

/**
 * @param {string} method
 * @param {string} name
 * @param {Record<string, string | number>} params
 * @param {string} secret
 * @param {AbortSignal | null} signal
 * @param {object | null} body
 */
async function send(method, name, params, secret, signal, body) {
  const query = new URLSearchParams(Object.entries(params).map(([key, value]) => [key, String(value)]));
  const [address, known] = [`/api/${name}?${query}`, tagged.get(name)];
  const headers = new Headers({ authorization: `Bearer ${encodeURIComponent(secret)}` });
  if (known?.address === address) headers.set("if-none-match", known.tag);
  if (body) headers.set("content-type", "application/json");
  const credentials = SHARED ? "same-origin" : "omit";
  const answer = await fetch(address, { method, headers, signal, credentials, body: body && JSON.stringify(body) })
    .then(async (response) => {
      if (response.status === 431 || response.status === 414) return TOO_LONG;
      if (response.status === 304) return known?.answer;
      const [tag, answer] = [response.headers.get("etag"), await response.json()];
      if (tag) tagged.set(name, { address, tag, answer });
      return answer;
    })
    .catch(() => GONE);
  signal?.throwIfAborted();
  if (answer.error) throw new Refusal(answer.error.kind, answer.error.message);
  return answer;
}

const TOO_LONG = { error: { kind: "invalid", message: "the request is over the limit of 64 KiB" } };
const ENDED = "`leasehand ui` has ended; run it again, and open its new link";
const GONE = { error: { kind: "gone", message: SHARED ? "its server cannot be reached" : ENDED } };

/** @param {Contact} contact */
function report(contact) {
  news.dispatchEvent(new CustomEvent("contact", { detail: contact }));
}
