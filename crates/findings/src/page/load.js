// @ts-check
// The page that `bench --html` writes for several levels of load.

import { addSection, byId, tile } from "./dom.js";
import { amount, duration } from "./format.js";
import { addTables, cautionsOf } from "./panels.js";
import { Plot, percentileLines } from "./plot.js";
import { Timeline } from "./timeline.js";

/** @type {LoadData} */
const { title, unit, verdict, levels, tables, cautions, lanes, command } = JSON.parse(
  byId("data").textContent ?? "",
);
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
/** @param {string} most */
const frame = (most) => ({
  xs,
  axis,
  whenEmpty: "No samples",
  link: (/** @type {number} */ load) => ({ ...levels[xs.indexOf(load)].link, most }),
});

/** @param {Percentiles | null} found @returns {number[] | null} */
const three = (found) => found && [found.p50, found.p90, found.p99];

byId("subtitle").textContent = title;
byId("notice").append(...cautionsOf(cautions));
const [value, ...note] = verdict?.split("\n") ?? [];
if (value)
  byId("tiles").append(tile({ title: "Capacity", value, note: note.join(" "), is_bad: false, link: null }));
new Plot(addSection("ttft", `Time to first token, against ${unit}`)).show({
  ...frame("ttft"),
  format: duration,
  lines: percentileLines(summaries, (it) => three(it.ttft_ms)),
});
new Plot(addSection("tpot", `Time per output token, against ${unit}`)).show({
  ...frame("tpot"),
  format: duration,
  lines: percentileLines(summaries, (it) => three(it.tpot_ms)),
});
const rates = [
  { label: "successes", values: summaries.map((it) => it.successes_per_second) },
  { label: "within the targets", values: summaries.map((it) => it.goodput?.per_second) },
];
new Plot(addSection("goodput", `Goodput in requests/s, against ${unit}`, true)).show({
  ...frame("trouble"),
  format: amount,
  lines: rates,
});
addTables(tables);
const limit = "This page holds the worst requests of each level.";
const end = lanes.reduce((latest, lane) => Math.max(latest, lane.start + lane.duration_ms), 0);
new Timeline(addSection("timeline", "Requests", true), false).show(lanes, end, { limit, command });
