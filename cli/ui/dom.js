// Builds and updates elements. Every string becomes a text node, so none is ever read as markup.

/** What a terminal would act on, and what would reorder the text around it. */
const UNSAFE = /(?![\n\t])[\p{Cc}\p{Bidi_Control}\u2028\u2029]/gu;

/**
 * Spells out control characters, as the command line does.
 * @param {string} text
 */
export function visible(text) {
  return text.replace(UNSAFE, (character) => {
    const code = character.charCodeAt(0);
    return code < 0x80 ? `\\x${code.toString(16).padStart(2, "0")}` : `\\u{${code.toString(16)}}`;
  });
}

/**
 * @template {keyof HTMLElementTagNameMap} T
 * @param {T} tag
 * @param {Record<string, string | number | boolean | null | undefined | (() => void)>} attributes
 * @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.onclick = value;
    else if (value !== null && value !== undefined) setAttribute(element, name, visible(String(value)));
  }
  element.append(...nodes(children));
  return element;
}

/**
 * Makes `parent` show `children`, and touches only what differs. So focus, a selection and a click under way outlive
 * a refresh. An element that holds state of its own must not be among them.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function fill(parent, ...children) {
  reconcile(parent, nodes(children));
}

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/**
 * @param {Child[]} children
 * @returns {Node[]}
 */
function nodes(children) {
  return children.flatMap((child) => {
    if (Array.isArray(child)) return nodes(child);
    if (child === null || child === undefined || child === false || child === "") return [];
    return child instanceof Node ? child : document.createTextNode(visible(String(child)));
  });
}

/**
 * @param {Element} parent
 * @param {Node[]} wanted
 */
function reconcile(parent, wanted) {
  const present = [...parent.childNodes];
  for (const [index, node] of wanted.entries()) {
    const old = present[index];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (old instanceof HTMLElement && node instanceof HTMLElement) morph(old, node);
    else if (old.textContent !== node.textContent) old.textContent = node.textContent;
  }
  for (const surplus of present.slice(wanted.length)) surplus.remove();
}

/**
 * @param {HTMLElement} old
 * @param {HTMLElement} wanted
 */
function morph(old, wanted) {
  for (const name of old.getAttributeNames()) if (!wanted.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of wanted.attributes) if (old.getAttribute(name) !== value) setAttribute(old, name, value);
  old.onclick = wanted.onclick;
  reconcile(old, [...wanted.childNodes]);
}

/**
 * The content security policy allows a style only through the object model.
 * @param {HTMLElement} element
 * @param {string} name
 * @param {string} value
 */
function setAttribute(element, name, value) {
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}
