// @ts-check
// Shows the sentences, tiles and tables that tokenclock has worked out.

import { addSection, html, patch, requestLink, table, tile } from "./dom.js";

/** @param {Finding[]} findings @returns {HTMLElement[]} */
export const sentences = (findings) =>
  findings.map(({ topic, text }) => {
    const label = topic === "remedy" ? [html("strong", {}, "Try: ")] : [];
    return html("p", { class: ["health", "errors"].includes(topic) ? "bad" : "" }, ...label, text);
  });

/** @param {Tile[]} tiles @returns {HTMLElement[]} */
export const tileRow = (tiles) => tiles.map((it) => tile(it.title, it.value, it.note, it.is_bad));

/** @param {Table} data @returns {HTMLElement[]} */
export function tableOf({ headings, rows, names, requests, note }) {
  const linked = rows.map((row, at) => {
    const [id, start] = requests[at] ?? [];
    return id ? [requestLink(id, start ? Date.parse(start) : undefined, row[0]), ...row.slice(1)] : row;
  });
  return [...(rows.length > 0 ? [table(headings, linked, names)] : []), html("p", { class: "dim" }, note)];
}

/** @param {Table[]} tables */
export const addTables = (tables) =>
  tables.forEach((it) => addSection(it.id, it.title, true).append(...tableOf(it)));

/** For a page that is refreshed. @param {HTMLElement} root @param {Table[]} tables */
export function showTables(root, tables) {
  for (const section of Array.from(root.children))
    if (!tables.some(({ id }) => id === section.id)) section.remove();
  tables.forEach((it, at) => {
    const section = root.querySelector(`#${it.id}`) ?? html("section", { id: it.id });
    if (root.children[at] !== section) root.insertBefore(section, root.children[at] ?? null);
    patch(section, [html("h2", {}, it.title), html("div", {}, ...tableOf(it))]);
  });
}
