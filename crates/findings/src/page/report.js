// @ts-check
// The page that `report --html` writes.

import { addSection, byId, html } from "./dom.js";
import { amount, dateAndClock, duration, percent } from "./format.js";
import { addTables, sentences, tileRow } from "./panels.js";
import { Plot, TIME, percentileLines } from "./plot.js";
import { ledgerBar, timeByPart, workByTenant } from "./shares.js";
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
    whenEmpty: "No samples",
  });
}

/**
 * A choice on it leads to the request with most of `measure`.
 * @param {HTMLElement} body
 * @param {string} measure
 * @param {Pick<import("./plot.js").Series, "lines" | "format">} series
 */
function overTime(body, measure, series) {
  const plot = new Plot(body, (time) =>
    timeline.showSpan(time, time + intervalMs, measure, ({ start }) => [start, start]),
  );
  plot.show({
    xs: intervals.map(({ time }) => time),
    axis: TIME,
    whenEmpty: "Unavailable in these records",
    ...series,
  });
}

const span = report.start
  ? `: ${duration((report.seconds ?? 0) * 1e3)} from ${dateAndClock(Date.parse(report.start))}`
  : "";
byId("subtitle").textContent = report.title + span;
byId("notice").append(
  ...(comparison?.sentences.map((text) => html("p", {}, text)) ?? sentences(report.findings)),
);
byId("tiles").append(...(comparison ? [] : tileRow(report.tiles)));
for (const { name, findings, time_ms: ledger, requests } of comparison?.sides ?? [])
  addSection(`side-${name}`, `${name}: ${amount(requests)} requests`).append(
    ...(ledger ? ledgerBar(ledger, requests) : []),
    ...sentences(findings),
  );
addTables(comparison?.tables ?? []);
if (comparison) addSection("rest", `The rest of this page is of ${report.title}`, true);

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
  addSection("work", "Whose work fills the engine, by when requests began"),
  "work",
  workByTenant(
    intervals.map((it) => it.work_ms),
    intervalMs,
  ),
);
const lanesBody = addSection("timeline", "Timeline", true);
if (lanes.length < report.requests)
  lanesBody.append(
    html(
      "p",
      { class: "dim" },
      `It holds ${amount(lanes.length)} requests: those around the longest wait, and the worst of each point.` +
        " For others, use --since and --until.",
    ),
  );
const timeline = new Timeline(lanesBody, report.files, false);
addTables(report.tables);
Object.entries(report.distributions).forEach(([name, bands]) => distribution(name, bands));
const counts = /** @type {const} */ ([
  ["started", "requests"],
  ["gave up", "gave_up"],
  ["failed", "failed"],
  ["refused", "refused"],
]);
overTime(addSection("requests", `Requests in each ${duration(intervalMs)}`, true), "lost", {
  format: amount,
  lines: counts.map(([label, key]) => ({ label, values: intervals.map((it) => it[key]) })),
});
timeline.show(
  lanes,
  lanes.reduce((end, lane) => Math.max(end, lane.start + lane.duration_ms), 0),
);
