// @ts-check
// Time by part of the ledger, and work by tenant. A part has one colour everywhere: that of its class.

import { html } from "./dom.js";
import { PARTS, amount, duration, percent } from "./format.js";

/** @typedef {import("./plot.js").Line} Line */

/** One bar that adds up, and its legend. @param {Ledger} ledger @param {number} count @returns {HTMLElement[]} */
export function ledgerBar(ledger, count = 1) {
  const parts = Object.keys(PARTS).filter((part) => ledger[part] > 0);
  const words = (/** @type {string} */ part) => `${PARTS[part]} ${duration(ledger[part] / count)}`;
  const total = parts.reduce((sum, part) => sum + ledger[part], 0);
  const piece = (/** @type {string} */ part) =>
    html("span", { class: part, "data-share": ledger[part] / total, title: words(part) });
  const bar = html("div", { class: "ledger" }, ...parts.map(piece));
  const large = parts.filter((part) => ledger[part] >= total / 200);
  const legend = large.map((part) => html("span", { class: `swatch ${part}` }, words(part)));
  return [bar, html("p", { class: "legend dim" }, ...legend)];
}

/**
 * @param {(Ledger | null)[]} ledgers
 * @param {number} perMs
 * @returns {{lines: Line[], format: (value: number) => string, isStacked: boolean}}
 */
export function timeByPart(ledgers, perMs) {
  const lines = Object.entries(PARTS).map(([part, label]) => ({
    label,
    paint: part,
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
      values: work.map(
        (it) =>
          Object.entries(it).reduce((sum, [name, ms]) => sum + (group.includes(name) ? ms : 0), 0) / perMs,
      ),
    }));
  return { lines, format: percent, isStacked: true };
}
