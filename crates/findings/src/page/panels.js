// @ts-check
// Shows the sentences and tables that tokenclock has worked out. Each leads to its requests.

import { addSection, html, linked, patch, table } from "./dom.js";
import { barOf, totalOf } from "./shares.js";

/** Commands and flags are set as code. @param {string} text @returns {import("./dom.js").Child[]} */
export const withCode = (text) =>
  text
    .split(/`([^`]+)`|((?<![\w-])--[a-z][\w-]*)/)
    .flatMap((part, at) => (!part ? [] : at % 3 === 0 ? part : html("code", {}, part)));

/** @param {Finding[]} findings @returns {HTMLElement[]} */
export const sentences = (findings) =>
  findings.map(({ topic, text, link }) => {
    const [, words, section] = text.match(/^(.*?)(?: \(Runbook: ([^()]+)\))?$/s) ?? [];
    const label = topic === "remedy" ? [html("strong", {}, "Try: ")] : [];
    return html(
      "p",
      { class: ["health", "errors"].includes(topic) ? "bad" : "" },
      linked(link, html("span", {}, ...label, ...withCode(words)), "sentence"),
      ...(section ? [" ", linked({ runbook: section }, `Runbook: ${section}`)] : []),
    );
  });

/** What the command said on standard error. Many warnings are folded away. @param {string[]} cautions @returns {HTMLElement[]} */
export function cautionsOf(cautions) {
  const all = sentences(
    cautions.map((text) => ({ topic: text.startsWith("note") ? "doubt" : "health", text, link: null })),
  );
  const summary = html("summary", { class: "bad" }, `${all.length - 2} more warnings`);
  return all.length > 3 ? [...all.slice(0, 2), html("details", {}, summary, ...all.slice(2))] : all;
}

/** @param {Table} data @param {Link} within Its links choose only among these requests. @returns {HTMLElement[]} */
export function tableOf({ headings, rows, names, links, bars, note }, within = {}) {
  const longest = Math.max(0, ...bars.map((ledger) => (ledger ? totalOf(ledger) : 0)));
  const shown = rows.map(([name, ...rest], at) => {
    const [link, ledger] = [links[at], bars[at]];
    const bar = longest > 0 ? [ledger ? barOf(ledger, longest) : ""] : [];
    return [linked(link && (link.request ? link : { ...within, ...link }), name), ...rest, ...bar];
  });
  const all = longest > 0 ? [...headings, "where a request's time went"] : headings;
  return [
    ...(rows.length > 0 ? [table(all, shown, names)] : []),
    html("p", { class: "dim" }, ...withCode(note)),
  ];
}

/** @param {Table[]} tables */
export const addTables = (tables) =>
  tables.forEach((it) => addSection(it.id, it.title, true).append(...tableOf(it)));

/** For a page that is refreshed. @param {HTMLElement} root @param {Table[]} tables @param {Link} within */
export function showTables(root, tables, within) {
  for (const section of Array.from(root.children))
    if (!tables.some(({ id }) => id === section.id)) section.remove();
  tables.forEach((it, at) => {
    const section = root.querySelector(`#${it.id}`) ?? html("section", { id: it.id });
    if (root.children[at] !== section) root.insertBefore(section, root.children[at] ?? null);
    patch(section, [html("h2", {}, it.title), html("div", {}, ...tableOf(it, within))]);
  });
}
