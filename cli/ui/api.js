// Asks the server, with the session's secret. Storage belongs to one port, as a cookie would not.

const SESSION = "session";
/** An answer that takes this long, in ms, is reported as overdue. */
const OVERDUE_AFTER = 4000;

/** Fires `contact`, whose detail is "live", "slow", "cut", "gone" or "signed_out". */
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
  localStorage.setItem(SESSION, (await send("POST", "session", {}, token, null)).session);
}

/**
 * @template {keyof Answers} N
 * @param {N} name
 * @param {Record<string, string | number>} params
 * @param {AbortSignal | null} signal
 * @returns {Promise<Answers[N]>}
 */
export function read(name, params, signal) {
  return ask("GET", name, params, signal);
}

/**
 * @param {"cancel" | "cancel-after-batch" | "retry"} name
 * @param {string} run
 * @returns {Promise<{run?: string}>}
 */
export function change(name, run) {
  return ask("POST", name, { run }, null);
}

/**
 * @param {string} method
 * @param {string} name
 * @param {Record<string, string | number>} params
 * @param {AbortSignal | null} signal
 */
async function ask(method, name, params, signal) {
  let [late, contact] = [false, "live"];
  const timer = setTimeout(() => {
    late = true;
    overdue += 1;
    report("slow");
  }, OVERDUE_AFTER);
  try {
    return await send(method, name, params, localStorage.getItem(SESSION) ?? "", signal);
  } catch (error) {
    const kind = error instanceof Refusal ? error.kind : "";
    if (kind === "unavailable" || kind === "disconnected") contact = "cut";
    if (kind === "gone" || kind === "signed_out") contact = kind;
    throw error;
  } finally {
    clearTimeout(timer);
    if (late) overdue -= 1;
    if (!signal?.aborted) report(contact === "live" && overdue > 0 ? "slow" : contact);
  }
}

/**
 * @param {string} method
 * @param {string} name
 * @param {Record<string, string | number>} params
 * @param {string} secret
 * @param {AbortSignal | null} signal
 */
async function send(method, name, params, secret, signal) {
  const query = new URLSearchParams(Object.entries(params).map(([key, value]) => [key, String(value)]));
  const headers = { authorization: `Bearer ${encodeURIComponent(secret)}` };
  const answer = await fetch(`/api/${name}?${query}`, { method, headers, signal, credentials: "omit" })
    .then((response) => (response.status === 431 || response.status === 414 ? TOO_LONG : response.json()))
    .catch(() => GONE);
  signal?.throwIfAborted();
  if (answer.error) throw new Refusal(answer.error.kind, answer.error.message);
  return answer;
}

const TOO_LONG = { error: { kind: "invalid", message: "the request is over the limit of 64 KiB" } };
const GONE = { error: { kind: "gone", message: "`leasehand ui` has ended; run it again, and open its new link" } };

/** @param {string} contact */
function report(contact) {
  news.dispatchEvent(new CustomEvent("contact", { detail: contact }));
}
