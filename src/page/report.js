// @ts-check
// The page that `report --html` writes.

import { addSection, byId, empty, html, requestLink, table, tile } from "./dom.js";
import { CAUSES, amount, duration, inputSize, isFailure, owner, percent } from "./format.js";
import { Plot, TIME, percentileLines } from "./plot.js";
import { Timeline } from "./timeline.js";

/** @type {ReportData} */
const {
  title,
  report,
  intervals,
  interval_ms: intervalMs,
  distributions,
  lanes,
} = JSON.parse(byId("data").textContent ?? "");
const UNAVAILABLE = "Unavailable: this log does not say why requests waited";

/** @param {Summary} summary @returns {number} */
const failures = (summary) =>
  Object.entries(summary.outcomes).reduce(
    (sum, [outcome, count]) => sum + (isFailure(outcome) ? count : 0),
    0,
  );

function headline() {
  const [culprit] = report.culprits;
  const span = report.start
    ? `: ${duration((report.seconds ?? 0) * 1e3)} from ${report.start.slice(0, 19).replace("T", " ")} UTC`
    : "";
  byId("subtitle").textContent = title + span;
  byId("tiles").append(
    tile("Requests", amount(report.requests), `${amount(failures(report))} failed`),
    tile(
      "First token, p99",
      duration(report.ttft_ms?.p99),
      `p50 ${duration(report.ttft_ms?.p50)}, of successes`,
    ),
    tile(
      "Gave up waiting",
      amount(report.abandoned_wait_ms?.count ?? 0),
      `after ${duration(report.abandoned_wait_ms?.p50)} at the median`,
      report.abandoned_wait_ms !== null,
    ),
    tile("Time per token, p99", duration(report.tpot_ms?.p99), `p50 ${duration(report.tpot_ms?.p50)}`),
    tile(
      "Top culprit",
      culprit?.request_id ?? (report.stalled_ms ? "none" : "unavailable"),
      culprit ? `${owner(culprit.labels)}, ${inputSize(culprit)}` : "",
    ),
  );
}

/** @returns {HTMLElement} */
function causes() {
  const { stalled_ms: stalled, queue_ms: queue, prefill_ms: prefill } = report;
  /** @type {[string, number][]} */
  const losses = Object.entries(stalled ?? {}).map(([cause, ms]) => [
    `stalled: ${CAUSES[/** @type {Cause} */ (cause)]}`,
    ms,
  ]);
  if (queue && prefill)
    losses.push(["queue", queue.mean * queue.count], ["own prefill", prefill.mean * prefill.count]);
  const total = losses.reduce((sum, [, ms]) => sum + ms, 0);
  const rows = losses
    .sort((a, b) => b[1] - a[1])
    .map(([name, ms]) => [name, duration(ms), total > 0 ? percent(ms / total) : "–"]);
  return rows.length > 0 ? table(["Cause", "Time", "Share"], rows, 1) : empty(UNAVAILABLE);
}

function tables() {
  addSection("causes", "Why did they wait?").append(causes());
  const culprits = report.culprits.map((row) => [
    requestLink(row.request_id),
    owner(row.labels),
    inputSize(row),
    duration(row.stalled_others_ms),
  ]);
  const none = empty(report.stalled_ms ? "No request stalled another" : UNAVAILABLE);
  addSection("culprits", "Whose prefill stalled others?").append(
    culprits.length > 0 ? table(["Request", "Tenant", "Input", "Stalled others"], culprits, 2) : none,
  );
  const waits = report.longest_waits.map((row) => [
    requestLink(row.request_id),
    owner(row.labels),
    row.outcome,
    row.cause ?? "–",
    row.start?.slice(11, 21) ?? "",
    inputSize(row),
    duration(row.lost_ms),
  ]);
  addSection("slowest", "Longest waits", true).append(
    table(["Request", "Tenant", "Outcome", "Cause", "Start", "Input", "Lost"], waits, 4),
  );
  const groups = Object.entries(report.groups).map(([name, group]) => [
    name,
    amount(group.requests),
    amount(failures(group)),
    duration(group.ttft_ms?.p50),
    duration(group.ttft_ms?.p99),
    duration(group.tpot_ms?.p99),
  ]);
  if (report.by)
    addSection("groups", `By ${report.by}`, true).append(
      table([report.by, "Requests", "Failed", "TTFT p50", "TTFT p99", "TPOT p99"], groups, 1),
    );
}

/** Each point is the share of samples in a band of equal width on a logarithmic axis. @param {string} name @param {[number, number][]} bands */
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

headline();
const overTime = ["Time to first token", "Time per output token"].map((name, at) =>
  addSection(["ttft", "tpot"][at], name),
);
const lanesBody = addSection("timeline", "Timeline", true);
if (lanes.length < report.requests) {
  lanesBody.append(
    html(
      "p",
      { class: "dim" },
      `It holds the ${amount(lanes.length)} requests around the longest wait. For others, use --since and --until.`,
    ),
  );
}
const timeline = new Timeline(lanesBody, false);
const frame = { xs: intervals.map((interval) => interval.time), axis: TIME, whenEmpty: "No samples" };
/** @param {HTMLElement} body @returns {Plot} */
const plotIn = (body) => new Plot(body, (time) => timeline.showSpan(time, time + intervalMs));
tables();
Object.entries(distributions).forEach(([name, bands]) => distribution(name, bands));
const counts = /** @type {const} */ ([
  ["started", "requests"],
  ["gave up", "gave_up"],
  ["failed", "failed"],
]);
plotIn(addSection("requests", `Requests in each ${duration(intervalMs)}`, true)).show({
  ...frame,
  format: amount,
  lines: counts.map(([label, key]) => ({ label, values: intervals.map((interval) => interval[key]) })),
});
plotIn(overTime[0]).show({
  ...frame,
  format: duration,
  lines: percentileLines(intervals, (interval) => interval.ttft_ms),
});
plotIn(overTime[1]).show({
  ...frame,
  format: duration,
  lines: percentileLines(intervals, (interval) => interval.tpot_ms),
});
timeline.show(
  lanes,
  lanes.reduce((end, lane) => Math.max(end, lane.start + lane.duration_ms), 0),
);
timeline.showWorst();
