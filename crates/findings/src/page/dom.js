// @ts-check
// Builds and updates elements. Text from traffic only ever becomes a text node, never markup.

import { fragment } from "./address.js";

/** @typedef {Node | string} Child */
/** @typedef {Record<string, string | number>} Attributes */

/** @param {string} id @returns {HTMLElement} */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** Spells out the characters with which a name could turn the text after it round. @param {string} text @returns {string} */
const inOneDirection = (text) =>
  text.replace(/\p{Bidi_Control}/gu, (letter) => `\\u{${letter.charCodeAt(0).toString(16)}}`);

/** @template {Element} T @param {T} node @param {Attributes} attributes @param {Child[]} children @returns {T} */
function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, String(value));
  // The live page's policy forbids style attributes, but not this.
  if (node instanceof HTMLElement && node.dataset.share) node.style.flexGrow = node.dataset.share;
  node.append(...children.map((child) => (typeof child === "string" ? inOneDirection(child) : child)));
  return node;
}

/** @param {string} tag @param {Attributes} attributes @param {Child[]} children @returns {HTMLElement} */
export const html = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);

/** @param {string} tag @param {Attributes} attributes @param {Child[]} children @returns {Element} */
export const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** @param {string} text @returns {HTMLElement} */
export const empty = (text) => html("p", { class: "empty" }, text);

/** @param {Link | null | undefined} link @param {Child} text @param {string} className @returns {Child} */
export const linked = (link, text, className = "") =>
  link ? html("a", { href: fragment(link), class: className }, text) : text;

/**
 * Makes `parent` hold `children`, changing only what differs, so that focus and scroll stay.
 * @param {Element} parent @param {Node[]} children
 */
export function patch(parent, children) {
  const selection = getSelection();
  const isHeld = selection && !selection.isCollapsed && parent.contains(selection.anchorNode);
  parent.toggleAttribute("data-held", Boolean(isHeld));
  if (!isHeld) morph(parent, children);
}

/** @param {Element} parent @param {Node[]} children */
function morph(parent, children) {
  children.forEach((wanted, position) => {
    const present = parent.childNodes[position];
    if (!present) parent.append(wanted);
    else if (present.nodeName !== wanted.nodeName) present.replaceWith(wanted);
    else if (present instanceof Element && wanted instanceof Element) {
      for (const name of present.getAttributeNames())
        if (!wanted.hasAttribute(name)) present.removeAttribute(name);
      for (const { name, value } of Array.from(wanted.attributes))
        if (name === "style") /** @type {HTMLElement} */ (present).style.cssText = value;
        else if (present.getAttribute(name) !== value) present.setAttribute(name, value);
      morph(present, Array.from(wanted.childNodes));
    } else if (present.nodeValue !== wanted.nodeValue) present.nodeValue = wanted.nodeValue;
  });
  while (parent.childNodes.length > children.length) parent.lastChild?.remove();
}

/**
 * The first `names` columns hold text, and the rest numbers.
 * @param {string[]} headings
 * @param {Child[][]} rows
 * @param {number} names
 * @returns {HTMLElement}
 */
export function table(headings, rows, names) {
  /** @param {number} column @returns {Attributes} */
  const kind = (column) => ({ class: column < names ? "name" : "", "data-label": headings[column] ?? "" });
  const body = rows.map((row) =>
    html("tr", {}, ...row.map((cell, column) => html("td", kind(column), cell))),
  );
  const head = html("tr", {}, ...headings.map((heading, column) => html("th", kind(column), heading)));
  const frame = html(
    "div",
    { class: "fit" },
    html("table", {}, html("thead", {}, head), html("tbody", {}, ...body)),
  );
  // A container query cannot read a variable, so the width that the columns need is given as the frame's em.
  const length = (/** @type {Child} */ cell) =>
    (typeof cell === "string" ? cell : (cell.textContent ?? "")).length;
  const widths = (rows[0] ?? []).map((_, column) => {
    const longest = Math.max(...rows.map((row) => length(row[column] ?? "")));
    const longestWord = Math.max(...(headings[column] ?? "").split(" ").map(length));
    // Names can wrap, and numbers cannot.
    return column < names ? 105 : 12 + 8.5 * Math.max(longest, longestWord);
  });
  frame.style.fontSize = `${widths.reduce((sum, width) => sum + width, 0)}px`;
  return frame;
}

/** @param {Tile} data @returns {HTMLElement} */
export const tile = ({ title, value, note, is_bad: isBad, link }) =>
  html(
    link ? "a" : "div",
    { class: "tile", ...(link && { href: fragment(link) }) },
    title,
    html("strong", { class: `${isBad ? "bad" : ""} ${value.length > 16 ? "long" : ""}` }, value),
    html("span", { class: "dim" }, note),
  );

/**
 * Adds a section to the page, and returns its body.
 * @param {string} id
 * @param {string} title
 * @param {boolean} isWide
 * @returns {HTMLElement}
 */
export function addSection(id, title, isWide = false) {
  const body = html("div", {});
  document
    .querySelector("main")
    ?.append(html("section", { id, class: isWide ? "wide" : "" }, html("h2", {}, title), body));
  return body;
}
