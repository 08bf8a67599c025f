// @ts-check
// Time by part of the ledger, and work by tenant. A part has one colour everywhere: that of its class.

import { html } from "./dom.js";
import { PARTS, amount, duration } from "./format.js";

/** @typedef {import("./plot.js").Line} Line */

/** @typedef {{paint: string, words: string, ms: number}} Piece */

/** @param {Ledger} ledger @returns {number} */
export const totalOf = (ledger) => Object.keys(PARTS).reduce((sum, part) => sum + (ledger[part] ?? 0), 0);

/** @param {Ledger} ledger @returns {Piece[]} */
const piecesOf = (ledger) =>
  Object.entries(PARTS).flatMap(([paint, words]) =>
    ledger[paint] > 0 ? [{ paint, words, ms: ledger[paint] }] : [],
  );

/** @param {Piece} piece @returns {string} */
const inWords = ({ words, ms }) => `${words} ${duration(ms)}`;

/** Bars that are compared share one `fullMs`. @param {Piece[]} pieces @param {number} fullMs @returns {HTMLElement} */
const bar = (pieces, fullMs) =>
  html(
    "div",
    { class: "ledger" },
    ...pieces.map((it) =>
      html("span", { class: it.paint, "data-share": it.ms / fullMs, title: inWords(it) }),
    ),
  );

/** @param {Ledger} ledger @param {number} fullMs @returns {HTMLElement} */
export const barOf = (ledger, fullMs) => bar(piecesOf(ledger), fullMs);

/** @param {Piece[]} pieces @param {number | undefined} fullMs @returns {HTMLElement[]} */
export function barWithLegend(pieces, fullMs = undefined) {
  const total = pieces.reduce((sum, { ms }) => sum + ms, 0);
  const large = pieces.filter(({ ms }) => ms >= total / 200);
  const legend = large.map((it) => html("span", { class: `swatch ${it.paint}` }, inWords(it)));
  return total > 0 ? [bar(pieces, fullMs ?? total), html("p", { class: "legend dim" }, ...legend)] : [];
}

/** @param {Ledger} ledger @param {number | undefined} fullMs @returns {HTMLElement[]} */
export const ledgerBar = (ledger, fullMs = undefined) => barWithLegend(piecesOf(ledger), fullMs);

/**
 * @param {(Ledger | null)[]} ledgers
 * @param {number} perMs
 * @returns {{lines: Line[], format: (value: number) => string, isStacked: boolean}}
 */
export function timeByPart(ledgers, perMs) {
  const lines = Object.entries(PARTS).map(([part, label]) => ({
    label,
    paint: part,
    link: { most: part },
    values: ledgers.map((ledger) => (ledger?.[part] ?? 0) / perMs),
  }));
  const peak = (/** @type {Line} */ line) => Math.max(0, ...line.values.map(Number));
  const most = Math.max(...lines.map(peak));
  return { lines: lines.filter((line) => peak(line) > most / 200), format: amount, isStacked: true };
}

/**
 * @param {Record<string, number>[]} work
 * @param {number} perMs
 * @returns {{lines: Line[], format: (value: number) => string, isStacked: boolean}}
 */
export function workByTenant(work, perMs) {
  /** @type {Map<string, number>} */
  const sums = new Map();
  for (const [tenant, ms] of work.flatMap(Object.entries)) sums.set(tenant, (sums.get(tenant) ?? 0) + ms);
  const ranked = [...sums].sort((a, b) => b[1] - a[1]).map(([tenant]) => tenant);
  const groups = [
    ...ranked
      .slice(0, 4)
      .sort()
      .map((tenant) => [tenant]),
    ranked.slice(4),
  ];
  const lines = groups
    .filter((group) => group.length > 0)
    .map((group) => ({
      label: group.length > 1 ? `${group.length} others` : group[0] || "no tenant",
      link: { most: "work", ...(group.length === 1 && group[0] !== "other" && { tenant: group[0] }) },
      values: work.map(
        (it) =>
          Object.entries(it).reduce((sum, [name, ms]) => sum + (group.includes(name) ? ms : 0), 0) / perMs,
      ),
    }));
  return { lines, format: amount, isStacked: true };
}
