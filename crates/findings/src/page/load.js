// @ts-check
// The page that `bench --html` writes for several levels of load.

import { addSection, byId, tile } from "./dom.js";
import { amount, duration } from "./format.js";
import { addTables } from "./panels.js";
import { Plot, percentileLines } from "./plot.js";

/** @type {LoadData} */
const { title, unit, verdict, levels, tables } = JSON.parse(byId("data").textContent ?? "");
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
addTables(tables);
