// Numbers, times and states in words.

const NUMBERS = new Intl.NumberFormat("en");
/** @type {[string, number][]} */
const UNITS = [
  ["d", 86400],
  ["h", 3600],
  ["m", 60],
  ["s", 1],
];

/** @param {number} value */
export function number(value) {
  return NUMBERS.format(value);
}

/**
 * @param {number} value
 * @param {string} noun
 */
export function count(value, noun) {
  return `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
}

/**
 * `340ms`, `2.5s` or `3m 20s`.
 * @param {number} ms
 */
export function duration(ms) {
  if (ms < 1000) return `${Math.max(0, Math.floor(ms))}ms`;
  if (ms < 10000) return `${Math.floor(ms / 100) / 10}s`;
  let left = Math.floor(ms / 1000);
  const first = UNITS.findIndex(([, size]) => left >= size);
  const parts = UNITS.slice(first, first + 2).map(([unit, size]) => {
    const whole = Math.floor(left / size);
    left %= size;
    return whole ? `${whole}${unit}` : "";
  });
  return parts.join(" ").trim();
}

/**
 * `3m ago` or `in 2h`.
 * @param {Time} time
 */
export function relative(time) {
  const seconds = Math.trunc((Date.now() - Date.parse(time)) / 1000);
  const [rough] = duration(Math.abs(seconds) * 1000).split(" ");
  if (seconds === 0) return "just now";
  return seconds > 0 ? `${rough} ago` : `in ${rough}`;
}

/**
 * The local date and time, as `2031-01-05 14:03:09`.
 * @param {Time} time
 */
export function clock(time) {
  return new Date(time).toLocaleString("sv");
}

/**
 * @param {Time | null} from
 * @param {Time | null} to
 */
export function elapsed(from, to) {
  return from ? duration((to ? Date.parse(to) : Date.now()) - Date.parse(from)) : "";
}

/** @param {number} bytes */
export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return `${Math.round((bytes / 1024 ** power) * 10) / 10} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {string} name */
export function state(name) {
  return name.replaceAll("_", " ");
}

/**
 * A test for text that holds every word of `query`, in any letter case.
 * @param {string} query
 */
export function matcher(query) {
  const wanted = query.toLowerCase().split(/\s+/).filter(Boolean);
  return (/** @type {string} */ text) => wanted.every((word) => text.toLowerCase().includes(word));
}
