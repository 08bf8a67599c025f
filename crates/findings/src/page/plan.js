// @ts-check
// The page that `plan --html` writes.

import { addSection, byId, html } from "./dom.js";
import { amount, duration, percent } from "./format.js";
import { addTables, cautionsOf, withCode } from "./panels.js";
import { Plot } from "./plot.js";

/** @type {PlanData} */
const plan = JSON.parse(byId("data").textContent ?? "");
const paragraphs = (/** @type {string[]} */ texts) => texts.map((text) => html("p", {}, ...withCode(text)));
const xs = plan.curve.map(({ load }) => load);
/** @type {import("./plot.js").Axis} */
const axis = {
  name: (load) => `${amount(load)} ×`,
  ticks: (_from, _to, most) => xs.filter((_, at) => at % Math.ceil(xs.length / most) === 0),
};
const marks = [
  { x: 1, label: "today" },
  ...(plan.load === 1 ? [] : [{ x: plan.load, label: "asked" }]),
  ...(plan.headroom ? [{ x: plan.headroom, label: "limit" }] : []),
];

/**
 * @param {string} id
 * @param {string} title
 * @param {(it: Prediction, load: number) => Estimate | null | undefined} read
 * @param {(value: number) => string} format
 */
function plot(id, title, read, format) {
  const ends = /** @type {const} */ ([
    ["predicted", "value"],
    ["at least", "low"],
    ["at most", "high"],
  ]);
  const lines = ends.map(([label, key]) => ({
    label,
    values: plan.curve.map((it) => read(it.predicted, it.load)?.[key]),
  }));
  new Plot(addSection(id, `${title}, against load`)).show({
    xs,
    axis,
    marks,
    restsAt: xs.findIndex((load) => load >= Math.min(plan.load, xs[xs.length - 1])),
    lines,
    format,
    whenEmpty: "It needs streams, and a target",
  });
}

byId("subtitle").textContent = plan.title;
byId("notice").append(...cautionsOf(plan.cautions), ...paragraphs(plan.opening));
plot("ttft", "p99 time to first token", (it) => it.ttft_ms?.p99, duration);
plot("tpot", "Mean time per output token", (it) => it.tpot_ms?.mean, duration);
plot("met", "Requests that meet the targets", (it) => it.met, percent);
plot(
  "goodput",
  "Goodput, in multiples of today's traffic",
  ({ met }, load) =>
    met && { value: met.value && met.value * load, low: met.low * load, high: met.high * load },
  amount,
);
addTables(plan.tables);
addSection("notes", "How far to trust this", true).append(
  ...paragraphs(plan.closing),
  html("code", { class: "block" }, plan.proof),
);
