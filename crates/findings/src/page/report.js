// @ts-check
// The page that `report --html` writes.

import { addSection, byId, html, tile } from "./dom.js";
import { amount, dateAndClock, duration, percent } from "./format.js";
import { addTables, cautionsOf, sentences } from "./panels.js";
import { Plot, TIME, percentileLines } from "./plot.js";
import { offerRunbook } from "./runbook.js";
import { ledgerBar, timeByPart, totalOf, workByTenant } from "./shares.js";
import { Timeline } from "./timeline.js";

/** @type {ReportData} */
const report = JSON.parse(byId("data").textContent ?? "");
const { intervals, interval_ms: intervalMs, lanes, comparison } = report;

/**
 * Each point is the share of samples in a band of equal width on a logarithmic axis.
 * @param {string} name
 * @param {[number, number][]} bands
 */
function distribution(name, bands) {
  const total = bands.reduce((sum, [, count]) => sum + count, 0);
  /** @type {import("./plot.js").Axis} */
  const axis = {
    name: (power) => duration(10 ** power),
    ticks: (from, to, most) =>
      Array.from({ length: Math.floor(most) }, (_, at) => from + ((to - from) * at) / (Math.floor(most) - 1)),
  };
  const lines = [{ label: "share", values: bands.map(([, count]) => count / total) }];
  new Plot(addSection(`spread-${name}`, `Distribution of ${name}`)).show({
    xs: bands.map(([ms]) => Math.log10(ms)),
    lines,
    axis,
    format: percent,
    link: (power) => ({ most: name.toLowerCase(), near: (10 ** power).toPrecision(6), outcome: "ok" }),
    whenEmpty: "No samples",
  });
}

/**
 * A point leads to the requests that started in its interval, ordered by `most`.
 * @param {HTMLElement} body
 * @param {string} most
 * @param {Pick<import("./plot.js").Series, "lines" | "format">} series
 */
function overTime(body, most, series) {
  new Plot(body).show({
    xs: intervals.map(({ time }) => time),
    axis: TIME,
    whenEmpty: "Unavailable in these records",
    link: (time) => ({ most, since: String(time), until: String(time + intervalMs) }),
    ...series,
  });
}

/** @param {NonNullable<ReportData["comparison"]>} comparison */
function addSides({ sides, tables }) {
  const means = sides.map(({ time_ms: ledger, requests }) =>
    Object.fromEntries(Object.entries(ledger ?? {}).map(([part, ms]) => [part, ms / requests])),
  );
  sides.forEach(({ name, findings, requests }, side) =>
    addSection(
      `side-${name}`,
      `${name}: ${amount(requests)} requests, and where each one's time went`,
    ).append(...ledgerBar(means[side], Math.max(...means.map(totalOf))), ...sentences(findings)),
  );
  addTables(tables);
  addSection("rest", `The rest of this page is of ${report.title}`, true).append(
    html("div", { class: "tiles" }, ...report.tiles.map(tile)),
    ...sentences(report.findings),
  );
}

const span = report.start
  ? `: ${duration((report.seconds ?? 0) * 1e3)} from ${dateAndClock(Date.parse(report.start))}`
  : "";
byId("subtitle").textContent = report.title + span;
byId("notice").append(
  ...cautionsOf(report.cautions),
  ...(comparison?.sentences.map((text) => html("p", {}, text)) ?? sentences(report.findings)),
);
if (comparison) addSides(comparison);
else if (report.requests > 0) byId("tiles").append(...report.tiles.map(tile));
const isOverview = (/** @type {Table} */ { id }) => ["replicas", "models"].includes(id);
addTables(report.tables.filter(isOverview));

overTime(addSection("ttft", "Time to first token"), "ttft", {
  format: duration,
  lines: percentileLines(intervals, (it) => it.ttft_ms),
});
overTime(addSection("tpot", "Time per output token"), "tpot", {
  format: duration,
  lines: percentileLines(intervals, (it) => it.tpot_ms),
});
overTime(
  addSection("waiting", "Where time goes: seconds each second, by when requests began"),
  "lost",
  timeByPart(
    intervals.map((it) => it.time_ms),
    intervalMs,
  ),
);
overTime(
  addSection("work", "Engine work by tenant: seconds each second, by when requests began"),
  "work",
  workByTenant(
    intervals.map((it) => it.work_ms),
    intervalMs,
  ),
);
const counts = /** @type {const} */ ([
  ["started", "requests", {}],
  ["gave up", "gave_up", { gave_up: "yes" }],
  ["failed", "failed", { failed: "yes" }],
  ["refused", "refused", { outcome: "rejected" }],
]);
overTime(addSection("requests", `Requests that began in each ${duration(intervalMs)}`), "trouble", {
  format: amount,
  lines: counts.map(([label, key, link]) => ({ label, link, values: intervals.map((it) => it[key]) })),
});
overTime(addSection("throughput", "Output tokens per second, by when requests began"), "output", {
  format: amount,
  lines: [{ label: "tokens", values: intervals.map((it) => (1000 * it.output_tokens) / intervalMs) }],
});
const timeline = new Timeline(addSection("timeline", "Requests", true), false);
addTables(report.tables.filter((it) => !isOverview(it)));
Object.entries(report.distributions).forEach(([name, bands]) => distribution(name, bands));
offerRunbook(report.runbook);
const limit = `This page holds ${amount(lanes.length)} of ${amount(report.requests)} requests: those around the longest wait, and the worst behind each figure.`;
timeline.show(
  [...lanes, ...(report.base_lanes ?? []).map((lane) => ({ ...lane, keys: { ...lane.keys, side: "base" } }))],
  lanes.reduce((end, lane) => Math.max(end, lane.start + lane.duration_ms), 0),
  { limit: lanes.length < report.requests ? limit : "", command: report.command },
);
