// Addresses. What a page shows is in the fragment, as in #/runs/ID?view=timeline, so any view can be linked to.

export function current() {
  const [path = "", ...query] = location.hash.replace(/^#\/?/, "").split("?");
  return { parts: path.split("/").filter(Boolean), params: new URLSearchParams(query.join("?")) };
}

/**
 * @param {string} path
 * @param {Record<string, string>} params
 */
export function href(path, params = {}) {
  const query = String(new URLSearchParams(Object.entries(params).filter(([, value]) => value)));
  return `#/${path}${query && `?${query}`}`;
}

/**
 * Notes a change within the page in its address, and adds nothing to the history.
 * @param {Record<string, string>} changes
 */
export function remember(changes) {
  const { parts, params } = current();
  history.replaceState(null, "", href(parts.join("/"), { ...Object.fromEntries(params), ...changes }));
}
