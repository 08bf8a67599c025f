// @ts-check
// Keeps the live page up to date.

import { byId, html, patch, table } from "./dom.js";
import { amount, clock, dateAndClock, duration } from "./format.js";
import { sentences, showTables, tileRow } from "./panels.js";
import { Plot, TIME, percentileLines } from "./plot.js";
import { timeByPart, workByTenant } from "./shares.js";
import { Timeline } from "./timeline.js";

const REFRESH_MS = 2000;
const KEPT_MS = 300_000;
const POINT_MS = 10_000;
const MOST_LANES = 20_000;

/** @param {string} id @returns {HTMLElement} */
const bodyOf = (id) => /** @type {HTMLElement} */ (byId(id).lastElementChild);

/**
 * A point counts first tokens and gaps as they come, and the ledger when a request ends.
 * @type {Record<string, [string, (lane: Lane) => number[]]>}
 */
const LEADS = {
  ttft: ["ttft", (lane) => Array(2).fill(lane.start + (lane.first_token_ms ?? Infinity))],
  itl: ["tpot", (lane) => [lane.start, lane.start + lane.duration_ms]],
  waiting: ["lost", (lane) => [lane.start + lane.duration_ms, lane.start + lane.duration_ms + 1000]],
  work: ["work", (lane) => [lane.start + lane.duration_ms, lane.start + lane.duration_ms + 1000]],
  "in-flight": ["lost", (lane) => [lane.start, lane.start + lane.duration_ms]],
  throughput: ["duration", (lane) => [lane.start, lane.start + lane.duration_ms]],
};
const timeline = new Timeline(bodyOf("timeline"), "LOG", true);
const plots = Object.fromEntries(
  Object.entries(LEADS).map(([id, [measure, counted]]) => [
    id,
    new Plot(bodyOf(id), (time) => timeline.showSpan(time - POINT_MS, time, measure, counted)),
  ]),
);

/**
 * @type {{overview?: Overview, ended: Lane[], open: Lane[], seen: number, hasRestarted: boolean, isPaused: boolean}}
 */
const state = { ended: [], open: [], seen: 0, hasRestarted: false, isPaused: false };

/**
 * Says so where the gaps are between chunks, which may hold several tokens.
 * @param {Point[]} points
 * @returns {string}
 */
function gapTitle(points) {
  const size = points.flatMap((point) => point.tokens_per_chunk ?? []).at(-1);
  const sized = size === undefined ? "tokens per chunk unknown" : `tokens per chunk: ${amount(size)}`;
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
  patch(byId("itl").children[0], [new Text(gapTitle(points))]);
  plots.ttft.show({ ...frame, format: duration, lines: percentileLines(points, (point) => point.ttft_ms) });
  plots.itl.show({ ...frame, format: duration, lines: percentileLines(points, (point) => point.itl_ms) });
  plots.waiting.show({
    ...frame,
    ...timeByPart(
      points.map((point) => point.time_ms),
      1000,
    ),
  });
  plots.work.show({
    ...frame,
    ...workByTenant(
      points.map((point) => point.work_ms),
      1000,
    ),
  });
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

/** @param {Overview} data @returns {HTMLElement[]} */
function notices(data) {
  const lines = sentences(data.findings);
  if (data.findings.length > 0) lines.unshift(html("h2", {}, "The last minute"));
  if (state.hasRestarted && data.now - data.since < 300)
    lines.push(
      html("p", {}, `tokenclock restarted at ${clock(data.since * 1e3)} UTC. Earlier figures are gone.`),
    );
  if (!data.measuring)
    return [...lines, html("p", {}, "Measuring is off. Traffic is forwarded, and nothing will show here.")];
  if (Object.keys(data.outcomes).length + state.open.length > 0) return lines;
  if (!data.url) return [...lines, html("p", {}, `No request on ${data.watching} yet.`)];
  const address = data.url.replace(/(?<=\/\/)(0\.0\.0\.0|\[::\])/, location.hostname);
  const other =
    data.other_traffic > 0
      ? ` ${amount(data.other_traffic)} forwarded so far held no generation; to measure another path, name it under [routes].`
      : "";
  const body = '{"model":"MODEL","stream":true,"messages":[{"role":"user","content":"Hello"}]}';
  const curl = html(
    "code",
    {},
    `curl -N ${address}/v1/chat/completions -H 'content-type: application/json' -d '${body}'`,
  );
  return [...lines, html("p", {}, `No requests yet.${other} Point a client at ${address}, or try:`, curl)];
}

/** @param {string} word @param {string} className @param {HTMLElement[]} lines */
function announce(word, className, lines) {
  patch(Object.assign(byId("status"), { className }), [new Text(word)]);
  patch(Object.assign(byId("notice"), { hidden: lines.length === 0 }), lines);
  document.body.classList.toggle("disconnected", word === "Disconnected");
}

/** @param {Overview} data */
function draw(data) {
  const place = data.watching ? `watching ${data.watching}` : `in front of ${data.upstream}`;
  patch(byId("upstream"), [
    new Text(`${data.version}, ${place}, up since ${dateAndClock(data.since * 1e3)}`),
  ]);
  announce(data.problem ?? "Live", data.problem ? "bad" : "", notices(data));
  patch(byId("tiles"), tileRow(data.tiles));
  drawPlots(data);
  const older = data.slowest.filter(
    ({ id, start }) => !state.ended.some((it) => it.start === start && it.id === id),
  );
  timeline.show([...older, ...state.ended, ...state.open], data.now * 1e3);
  showTables(byId("tables"), data.tables);
  const routes = Object.entries(data.forwarded_routes).sort((a, b) => b[1] - a[1]);
  byId("unmeasured").hidden = routes.length === 0;
  patch(bodyOf("unmeasured"), [
    table(
      ["Route", "Requests since the start"],
      routes.map(([route, count]) => [route, amount(count)]),
      1,
    ),
  ]);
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
