// @ts-check
// Keeps the live page up to date.

import { byId, html, patch, table, tile } from "./dom.js";
import { amount, clock, dateAndClock, duration } from "./format.js";
import { sentences, showTables } from "./panels.js";
import { Plot, TIME, percentileLines } from "./plot.js";
import { offerRunbook } from "./runbook.js";
import { timeByPart, workByTenant } from "./shares.js";
import { Timeline } from "./timeline.js";

const REFRESH_MS = 2000;
const POINT_MS = 10_000;
/** Past this, the page starts again from the requests that the server still keeps. */
const MOST_LANES = 20_000;
const LIMIT =
  "This page keeps the latest 5,000 requests for up to five minutes, and the slowest and the failed ones for an hour. The others have expired.";

/** @param {string} id @returns {HTMLElement} */
const bodyOf = (id) => /** @type {HTMLElement} */ (byId(id).lastElementChild);

/**
 * A point counts first tokens and gaps as they come, and the ledger when a request ends.
 * @type {Record<string, Link>}
 */
const LEADS = {
  ttft: { most: "ttft", when: "first" },
  itl: { most: "gap", when: "any" },
  waiting: { most: "lost", when: "end" },
  work: { most: "work", when: "end" },
  "in-flight": { most: "trouble", when: "any" },
  throughput: { most: "output", when: "end" },
};
const timeline = new Timeline(bodyOf("timeline"), true);
const plots = Object.fromEntries(Object.keys(LEADS).map((id) => [id, new Plot(bodyOf(id))]));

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
  /** @param {string} id */
  const frame = (id) => ({
    link: (/** @type {number} */ time) => ({
      ...LEADS[id],
      // A request counts once its ledger is worked out, which is a moment after its end.
      since: String(Math.floor(time - POINT_MS - (LEADS[id].when === "end" ? REFRESH_MS : 0))),
      until: String(Math.ceil(time)),
    }),
    xs,
    axis: TIME,
    from: Math.min(xs[0], now * 1e3 - 30_000),
    to: now * 1e3,
    whenEmpty: "Nothing in the last five minutes",
  });
  /** @param {string} label @param {(point: Point) => number} read @returns {import("./plot.js").Line} */
  const line = (label, read) => ({ label, values: points.map(read) });
  patch(byId("itl").children[0], [new Text(gapTitle(points))]);
  plots.ttft.show({
    ...frame("ttft"),
    format: duration,
    lines: percentileLines(points, (point) => point.ttft_ms),
  });
  plots.itl.show({
    ...frame("itl"),
    format: duration,
    lines: percentileLines(points, (point) => point.itl_ms),
  });
  plots.waiting.show({
    ...frame("waiting"),
    ...timeByPart(
      points.map((point) => point.time_ms),
      1000,
    ),
  });
  plots.work.show({
    ...frame("work"),
    ...workByTenant(
      points.map((point) => point.work_ms),
      1000,
    ),
  });
  plots.throughput.show({
    ...frame("throughput"),
    format: amount,
    lines: [line("tokens", (p) => p.tokens_per_second), line("chunks", (p) => p.chunks_per_second)],
  });
  plots["in-flight"].show({
    ...frame("in-flight"),
    format: amount,
    lines: [
      line("all", (p) => p.in_flight),
      { ...line("waiting", (p) => p.waiting), link: { most: "waited" } },
      { ...line("hung", (p) => p.stalled), link: { most: "gap" } },
    ],
  });
}

/**
 * Makes links choose only among the requests that ended in the last minute, unless they are to open ones.
 * @template {{link: Link | null}} T @param {Overview} data @param {T[]} figures @returns {T[]}
 */
const ofTheMinute = (data, figures) =>
  figures.map((it) => {
    const isOwn = !it.link || ["request", "since", "open", "hung"].some((key) => it.link?.[key]);
    return isOwn ? it : { ...it, link: { ...endedSince(data.minute_since_ms, data), ...it.link } };
  });

/** @param {number} ms @param {Overview} data @returns {Link} */
const endedSince = (ms, data) => ({
  when: "end",
  since: String(Math.floor(ms - REFRESH_MS)),
  until: String(Math.ceil(data.now * 1e3)),
  outcome: "*",
});

/** @param {Overview} data @returns {HTMLElement[]} */
function notices(data) {
  const lines = [html("h2", {}, "The last minute"), ...sentences(ofTheMinute(data, data.findings))];
  if (data.findings.length === 0 && data.tiles.length > 0) lines.push(html("p", {}, "No request has ended."));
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
    { class: "block" },
    `curl -N ${address}/v1/chat/completions -H 'content-type: application/json' -d '${body}'`,
  );
  return [...lines, html("p", {}, `No requests yet.${other} Point a client at ${address}, or try:`, curl)];
}

/** @param {string} word @param {string} className @param {HTMLElement[]} lines */
function announce(word, className, lines) {
  patch(Object.assign(byId("status"), { className }), [new Text(word)]);
  const notice = byId("notice");
  patch(notice, lines);
  byId("unfold").classList.toggle("needed", notice.scrollHeight > notice.clientHeight + 1);
  document.body.classList.toggle("disconnected", word === "Disconnected");
}

/** @param {Overview} data */
function draw(data) {
  const place = data.watching ? `watching ${data.watching}` : `in front of ${data.upstream}`;
  patch(byId("upstream"), [
    new Text(`${data.version}, ${place}, up since ${dateAndClock(data.since * 1e3)}`),
  ]);
  announce(data.problem ?? "Live", data.problem ? "bad" : "", notices(data));
  patch(byId("tiles"), ofTheMinute(data, data.tiles).map(tile));
  drawPlots(data);
  showTables(byId("tables"), data.tables, endedSince(data.tables_since_ms, data));
  const routes = Object.entries(data.forwarded_routes).sort((a, b) => b[1] - a[1]);
  byId("unmeasured").hidden = routes.length === 0;
  patch(bodyOf("unmeasured"), [
    table(
      ["Route", "Requests since the start"],
      routes.map(([route, count]) => [route, amount(count)]),
      1,
    ),
  ]);
  const limit = state.seen > state.ended.length || state.hasRestarted ? LIMIT : "";
  timeline.show([...state.ended, ...state.open], data.now * 1e3, { limit, command: data.command });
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
  if (state.ended.length > MOST_LANES) Object.assign(state, { ended: [], seen: 0 });
  const { seen, ended, open } = await get(`timeline.json?seen=${state.seen}`, "open");
  Object.assign(state, { overview, seen, open, ended: state.ended.concat(ended) });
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

byId("unfold").addEventListener("click", () => {
  byId("notice").classList.add("unfolded");
  byId("unfold").classList.remove("needed");
});
byId("pause").addEventListener("click", () => {
  state.isPaused = !state.isPaused;
  Object.assign(byId("pause"), {
    textContent: state.isPaused ? "Resume" : "Freeze",
    ariaPressed: String(state.isPaused),
  });
  if (state.isPaused) Object.assign(byId("status"), { textContent: "Frozen", className: "dim" });
});
await refresh();
offerRunbook(await (await fetch("runbook.json")).json());
