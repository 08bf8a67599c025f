// @ts-check
// The live page's tables.

import { bad, empty, requestLink, table } from "./dom.js";
import { amount, duration, isFailure, owner } from "./format.js";

const MOST_GROUPS = 20;

/** @param {string} outcome @param {string} text @returns {Node | string} */
const judged = (outcome, text) => (isFailure(outcome) && text !== "0" ? bad(text) : text);

/** @param {OpenRow[]} rows @returns {HTMLElement} */
export function openRequests(rows) {
  const cells = rows.map((row) => [
    requestLink(row.request_id),
    row.model ?? "unknown",
    owner(row.labels),
    row.stalled ? bad("stalled") : row.phase === "unary" ? "not streamed" : row.phase,
    duration(row.age_ms),
    duration(row.silent_ms),
  ]);
  return rows.length > 0
    ? table(["Request", "Model", "Tenant", "Phase", "Age", "Silent for"], cells, 4)
    : empty("No request is open");
}

/** @param {SlowRow[]} rows @returns {HTMLElement} */
export function longestWaits(rows) {
  const cells = rows.map((row) => [
    requestLink(row.request_id),
    row.model ?? "unknown",
    owner(row.labels),
    judged(row.outcome, row.outcome),
    row.stream ? (row.cause ?? "–") : "not streamed",
    duration(row.longest_wait_ms),
    duration(row.ttft_ms),
  ]);
  return rows.length > 0
    ? table(["Request", "Model", "Tenant", "Outcome", "Cause", "Wait", "First token"], cells, 5)
    : empty("No request has ended");
}

/** @param {Overview["outcomes"]} byModel @returns {HTMLElement} */
export function outcomes(byModel) {
  const models = Object.entries(byModel);
  const names = [...new Set(["ok", ...models.flatMap(([, counts]) => Object.keys(counts)).sort()])];
  const cells = models.map(([model, counts]) => [
    model,
    ...names.map((outcome) => judged(outcome, amount(counts[outcome] ?? 0))),
  ]);
  return models.length > 0 ? table(["Model", ...names], cells, 1) : empty("No request has ended");
}

/** By nearest rank. @param {(number | null)[]} values @param {number} share @returns {number | undefined} */
function percentile(values, share) {
  const sorted = values.flatMap((value) => value ?? []).sort((a, b) => a - b);
  return sorted[Math.ceil(share * sorted.length) - 1];
}

/** @param {string} heading @param {Lane[]} ended @param {(lane: Lane) => string} groupOf @returns {HTMLElement} */
export function latencyBy(heading, ended, groupOf) {
  /** @type {Map<string, Lane[]>} */
  const groups = new Map();
  for (const lane of ended)
    (groups.get(groupOf(lane)) ?? groups.set(groupOf(lane), []).get(groupOf(lane)))?.push(lane);
  const busiest = [...groups]
    .sort((a, b) => b[1].length - a[1].length)
    .slice(0, MOST_GROUPS)
    .sort((a, b) => a[0].localeCompare(b[0]));
  const cells = busiest.map(([name, lanes]) => {
    const [ttfts, tpots] = [lanes.map((lane) => lane.ttft_ms), lanes.map((lane) => lane.tpot_ms)];
    const failed = lanes.filter((lane) => isFailure(lane.outcome ?? "ok")).length;
    const stalled = lanes.flatMap((lane) => lane.stalls).reduce((sum, stall) => sum + stall.ms, 0);
    const caused = lanes.reduce((sum, lane) => sum + lane.stalled_others_ms, 0);
    const times = [
      percentile(ttfts, 0.5),
      percentile(ttfts, 0.99),
      percentile(tpots, 0.5),
      percentile(tpots, 0.99),
      stalled,
      caused,
    ];
    return [name, amount(lanes.length), failed > 0 ? bad(amount(failed)) : "0", ...times.map(duration)];
  });
  const headings = [
    heading,
    "Requests",
    "Failed",
    "TTFT p50",
    "TTFT p99",
    "TPOT p50",
    "TPOT p99",
    "Stalled",
    "Stalled others",
  ];
  return ended.length > 0 ? table(headings, cells, 1) : empty("No request has ended");
}
