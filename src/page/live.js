// @ts-check
// Keeps the live page up to date.

import { byId, html, patch, table } from "./dom.js";
import { CAUSES, amount, clock, duration, owner } from "./format.js";
import { notices, problems, tiles } from "./health.js";
import { Plot, TIME, percentileLines } from "./plot.js";
import { latencyBy, longestWaits, openRequests, outcomes } from "./tables.js";
import { Timeline } from "./timeline.js";

const REFRESH_MS = 2000;
const KEPT_MS = 300_000;
const POINT_MS = 10_000;
const MOST_LANES = 20_000;

/** @param {string} id @returns {HTMLElement} */
const bodyOf = (id) => /** @type {HTMLElement} */ (byId(id).lastElementChild);

/** @param {string} id @param {string} title */
const retitle = (id, title) => patch(byId(id).children[0], [new Text(title)]);

const timeline = new Timeline(bodyOf("timeline"), true);
const plots = Object.fromEntries(
  ["ttft", "itl", "waiting", "in-flight", "throughput"].map((id) => [
    id,
    new Plot(bodyOf(id), (time) => timeline.showSpan(time - POINT_MS, time)),
  ]),
);

/** @type {{overview?: Overview, ended: Lane[], open: Lane[], seen: number, hasRestarted: boolean, isPaused: boolean}} */
const state = { ended: [], open: [], seen: 0, hasRestarted: false, isPaused: false };

/** Says so where the gaps are between chunks, which may hold several tokens. @param {Point[]} points @returns {string} */
function gapTitle(points) {
  const size = points.flatMap((point) => point.tokens_per_chunk ?? []).at(-1);
  const sized = size === undefined ? "tokens per chunk unknown" : `${amount(size)} tokens per chunk`;
  return points.some((point) => (point.itl_chunk_share ?? 0) > 0)
    ? `Gap between chunks (${sized})`
    : "Inter-token latency";
}

/** @param {Overview} data */
function drawPlots({ points, now }) {
  const xs = points.map((point) => point.time * 1e3);
  const frame = {
    xs,
    axis: TIME,
    from: Math.min(xs[0], now * 1e3 - 30_000),
    to: now * 1e3,
    whenEmpty: "Nothing in the last five minutes",
  };
  /** @param {string} label @param {(point: Point) => number} read @returns {import("./plot.js").Line} */
  const line = (label, read) => ({ label, values: points.map(read) });
  const stalls = Object.entries(CAUSES).map(([cause, name]) =>
    line(name, (point) => point.stalled_per_second[/** @type {Cause} */ (cause)]),
  );
  stalls.splice(
    1,
    0,
    line("queue", (point) => point.queued_per_second),
  );
  retitle("itl", gapTitle(points));
  plots.ttft.show({ ...frame, format: duration, lines: percentileLines(points, (point) => point.ttft_ms) });
  plots.itl.show({ ...frame, format: duration, lines: percentileLines(points, (point) => point.itl_ms) });
  plots.waiting.show({ ...frame, format: amount, lines: stalls });
  plots.throughput.show({
    ...frame,
    format: amount,
    lines: [line("tokens", (p) => p.tokens_per_second), line("chunks", (p) => p.chunks_per_second)],
  });
  plots["in-flight"].show({
    ...frame,
    format: amount,
    lines: [
      line("all", (p) => p.in_flight),
      line("waiting", (p) => p.waiting),
      line("stalled", (p) => p.stalled),
    ],
  });
}

/** @param {Overview} data */
function drawTables(data) {
  const { ended } = state;
  const since = ended.length > 0 ? `, since ${clock(ended[0].start)} UTC` : "";
  const labels = [...new Set(ended.flatMap((lane) => Object.keys(lane.labels)))].join(", ");
  const routes = Object.entries(data.forwarded_routes)
    .sort((a, b) => b[1] - a[1])
    .slice(0, 8);
  retitle("by-model", `Latency by model${since}`);
  retitle("by-label", `Latency by ${labels}${since}`);
  retitle(
    "outcomes",
    `Outcomes by model, since ${new Date(data.since * 1e3).toISOString().slice(0, 10)} ${clock(data.since * 1e3)} UTC`,
  );
  byId("by-label").hidden = labels === "";
  byId("unmeasured").hidden = routes.length === 0;
  patch(bodyOf("oldest"), [openRequests(data.oldest)]);
  patch(bodyOf("slowest"), [longestWaits(data.slowest)]);
  patch(bodyOf("by-model"), [latencyBy("Model", ended, (lane) => lane.model ?? "unknown")]);
  patch(bodyOf("by-label"), [latencyBy(labels, ended, (lane) => owner(lane.labels))]);
  patch(bodyOf("outcomes"), [outcomes(data.outcomes)]);
  patch(bodyOf("unmeasured"), [
    table(
      ["Route", "Requests since the start"],
      routes.map(([route, count]) => [route, amount(count)]),
      1,
    ),
  ]);
}

/** @param {string} word @param {string} className @param {HTMLElement[]} lines */
function announce(word, className, lines) {
  patch(Object.assign(byId("status"), { className }), [new Text(word)]);
  patch(Object.assign(byId("notice"), { hidden: lines.length === 0 }), lines);
  document.body.classList.toggle("disconnected", word === "Disconnected");
}

/** @param {Overview} data */
function draw(data) {
  const [worst] = problems(data);
  const lanes = [...state.ended, ...state.open];
  patch(byId("upstream"), [
    new Text(`${data.version}, in front of ${data.upstream}, up since ${clock(data.since * 1e3)} UTC`),
  ]);
  announce(worst?.[0] ?? "Live", worst ? "bad" : "", notices(data, state.hasRestarted));
  patch(byId("tiles"), tiles(data, lanes));
  drawPlots(data);
  timeline.show(lanes, data.now * 1e3);
  drawTables(data);
}

/** @param {string} path @param {string} list A member that every sound reply has. @returns {Promise<any>} */
async function get(path, list) {
  const reply = await fetch(path, { signal: AbortSignal.timeout(2 * REFRESH_MS) });
  const data = reply.ok ? await reply.json() : undefined;
  if (!Array.isArray(data?.[list])) throw new Error(`it answered ${reply.status} without its figures`);
  return data;
}

async function update() {
  /** @type {Overview} */
  const overview = await get("live.json", "points");
  if (state.overview && Math.abs(overview.since - state.overview.since) > 0.5)
    Object.assign(state, { ended: [], seen: 0, hasRestarted: true });
  const { seen, ended, open } = await get(`timeline.json?seen=${state.seen}`, "open");
  const kept = [...state.ended, ...ended].filter(
    (lane) => lane.start + lane.duration_ms > overview.now * 1e3 - KEPT_MS,
  );
  Object.assign(state, { overview, seen, open, ended: kept.slice(-MOST_LANES) });
  if (!state.isPaused) draw(overview);
}

async function refresh() {
  try {
    await update();
  } catch (error) {
    const age = state.overview ? ` These figures are from ${clock(state.overview.now * 1e3)} UTC.` : "";
    const cause = error instanceof Error && error.name === "Error" ? `: ${error.message}` : "";
    if (!state.isPaused)
      announce("Disconnected", "bad", [
        html("p", { class: "bad" }, `Cannot reach tokenclock${cause}. Still trying.${age}`),
      ]);
  }
  setTimeout(refresh, REFRESH_MS);
}

byId("pause").addEventListener("click", () => {
  state.isPaused = !state.isPaused;
  Object.assign(byId("pause"), {
    textContent: state.isPaused ? "Resume" : "Pause",
    ariaPressed: String(state.isPaused),
  });
  if (state.isPaused) Object.assign(byId("status"), { textContent: "Paused", className: "dim" });
});
await refresh();
