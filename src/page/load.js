// @ts-check
// The page that `bench --html` writes for several levels of load.

import { addSection, byId, table, tile } from "./dom.js";
import { amount, duration, percent } from "./format.js";
import { Plot, percentileLines } from "./plot.js";

/** @type {LoadData} */
const { title, unit, verdict, levels } = JSON.parse(byId("data").textContent ?? "");
levels.sort((a, b) => a.load - b.load);
const xs = levels.map((level) => level.load);
const summaries = levels.map((level) => level.summary);

/** @type {import("./plot.js").Axis} */
const axis = {
  name: (load) => `${amount(load)} ${unit}`,
  tick: amount,
  ticks: (from, to, most) =>
    xs.reduce(
      (kept, x) => (x - kept[kept.length - 1] >= (to - from) / (2 * most) && x > from ? [...kept, x] : kept),
      [from],
    ),
};
const frame = { xs, axis, whenEmpty: "No samples" };

/** @param {Percentiles | null} found @returns {number[] | null} */
const three = (found) => found && [found.p50, found.p90, found.p99];

byId("subtitle").textContent = title;
if (verdict)
  byId("tiles").append(tile("Capacity", verdict.split("\n")[0], verdict.split("\n").slice(1).join(" ")));
new Plot(addSection("ttft", `Time to first token, against ${unit}`)).show({
  ...frame,
  format: duration,
  lines: percentileLines(summaries, (it) => three(it.ttft_ms)),
});
new Plot(addSection("tpot", `Time per output token, against ${unit}`)).show({
  ...frame,
  format: duration,
  lines: percentileLines(summaries, (it) => three(it.tpot_ms)),
});
const rates = [
  { label: "successes", values: summaries.map((it) => it.successes_per_second) },
  { label: "within the targets", values: summaries.map((it) => it.goodput?.per_second) },
];
new Plot(addSection("goodput", `Goodput in requests/s, against ${unit}`, true)).show({
  ...frame,
  format: amount,
  lines: rates,
});
/** @param {Percentiles | null} found */
const p99 = (found) => duration(found?.p99) + (found && found.count < 100 ? " (few samples)" : "");
const rows = levels.map(({ load, summary, verdict: judged }) => [
  axis.name(load),
  amount(summary.requests),
  typeof summary.goodput?.share === "number" ? percent(summary.goodput.share) : "–",
  duration(summary.ttft_ms?.p50),
  p99(summary.ttft_ms),
  duration(summary.tpot_ms?.p50),
  p99(summary.tpot_ms),
  !judged ? "–" : judged.passes ? "passes" : judged.queue_grows ? "fails: the queue grows" : "fails",
]);
addSection("levels", "Levels", true).append(
  table(
    ["Load", "Requests", "Met the targets", "TTFT p50", "TTFT p99", "TPOT p50", "TPOT p99", "Result"],
    rows,
    1,
  ),
);
