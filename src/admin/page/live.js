// @ts-check
// Draws live.json. Text from traffic only ever becomes a text node, never markup.

/**
 * @typedef {{time: number, ttft_ms: number[] | null, itl_ms: number[] | null, itl_chunk_share: number | null,
 *   tokens_per_chunk: number | null, tokens_per_second: number,
 *   chunks_per_second: number, in_flight: number, waiting: number, stalled: number}} Point
 * @typedef {{model: string | null, protocol: string, phase: string, age_ms: number, silent_ms: number,
 *   stalled: boolean}} OpenRow
 * @typedef {{model: string | null, request_id: string | null, outcome: string, longest_wait_ms: number,
 *   ttft_ms: number | null, duration_ms: number | null}} SlowRow
 * @typedef {{version: string, upstream: string, measuring: boolean, now: number, points: Point[],
 *   outcomes: Record<string, Record<string, number>>, oldest: OpenRow[], slowest: SlowRow[]}} Overview
 * @typedef {[label: string, value: (point: Point) => number | undefined]} Line
 * @typedef {string | {bad: string}} Cell
 */

const REFRESH_MS = 2000;
const HEIGHT = 150;
const MARGIN = { left: 54, right: 8, top: 10, bottom: 20 };
const HARMLESS = ["ok", "cancelled", "rejected"];

/** @param {string} id @returns {HTMLElement} */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} tag @param {string} className @param {(Node | string)[]} children @returns {HTMLElement} */
function html(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

/** @param {string} tag @param {Record<string, string | number>} attributes @param {string} text @returns {Element} */
function svg(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, String(value));
  node.textContent = text;
  return node;
}

/** @param {number} value @returns {string} */
const amount = (value) => value.toLocaleString("en", value < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });

/** @param {number | null} ms @returns {string} */
const duration = (ms) => (ms === null ? "–" : ms < 1000 ? `${amount(ms)} ms` : `${amount(ms / 1000)} s`);

/** @param {string} id @param {Element[]} content */
function fill(id, ...content) {
  const section = byId(id);
  const scrolled = section.querySelector(".scroll")?.scrollLeft ?? 0;
  section.replaceChildren(section.children[0], ...content);
  section.querySelector(".scroll")?.scrollTo(scrolled, 0);
}

/** A round number at or above `value` whose half is whole or round too. @param {number} value @returns {number} */
function roundUp(value) {
  const scale = 10 ** Math.floor(Math.log10(Math.max(value, 2)));
  return scale * ([2, 4, 6, 8].find((step) => step * scale >= value) ?? 10);
}

/** @param {string} id @param {Overview} data @param {Line[]} lines @param {(value: number) => string} format */
function plot(id, data, lines, format) {
  const values = lines.flatMap(([, value]) => data.points.flatMap((point) => value(point) ?? []));
  if (!values.some((value) => value > 0)) return fill(id, html("p", "empty", "Nothing in the last five minutes"));
  const width = byId(id).clientWidth - 28;
  const top = roundUp(Math.max(...values));
  const minutes = Math.min(5, Math.max(1, Math.ceil((data.now - data.points[0].time) / 60)));
  /** @param {number} ago @returns {number} */
  const x = (ago) => width - MARGIN.right - (ago / (minutes * 60)) * (width - MARGIN.left - MARGIN.right);
  /** @param {number} value @returns {number} */
  const y = (value) => HEIGHT - MARGIN.bottom - (value / top) * (HEIGHT - MARGIN.top - MARGIN.bottom);

  const chart = svg("svg", { viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": byId(id).children[0].textContent ?? "" });
  for (const level of [0, top / 2, top]) {
    chart.append(svg("line", { x1: MARGIN.left, x2: x(0), y1: y(level), y2: y(level) }));
    chart.append(svg("text", { x: MARGIN.left - 6, y: y(level) + 4, "text-anchor": "end" }, format(level)));
  }
  for (let minute = 0; minute <= minutes; minute += 1) {
    const place = { x: x(minute * 60), y: HEIGHT - 4, "text-anchor": minute === 0 ? "end" : "middle" };
    chart.append(svg("text", place, minute === 0 ? "now" : `−${minute} min`));
  }
  const legend = html("p", "legend");
  lines.forEach(([label, value], index) => {
    let path = "";
    let latest;
    for (const point of data.points.filter((point) => data.now - point.time <= minutes * 60)) {
      const continues = latest !== undefined;
      latest = value(point);
      // The empty segment makes a lone point show as a dot.
      if (latest !== undefined) path += `${continues ? "L" : "M"}${x(data.now - point.time)} ${y(latest)}h0`;
    }
    chart.append(svg("path", { d: path, class: `line-${index}` }));
    legend.append(html("span", `line-${index}`, `${label} ${latest === undefined ? "–" : format(latest)}`));
  });
  fill(id, legend, chart);
}

/** @param {string} id @param {string[]} headings @param {Cell[][]} rows @param {string} whenEmpty */
function table(id, headings, rows, whenEmpty) {
  if (rows.length === 0) return fill(id, html("p", "empty", whenEmpty));
  /** @param {Cell} value @returns {HTMLElement} */
  const cell = (value) => (typeof value === "string" ? Object.assign(html("td", "", value), { title: value }) : html("td", "bad", value.bad));
  const head = html("tr", "", ...headings.map((heading) => html("th", "", heading)));
  const body = rows.map((row) => html("tr", "", ...row.map(cell)));
  fill(id, html("div", "scroll", html("table", "", html("thead", "", head), html("tbody", "", ...body))));
}

/** @param {"ttft_ms" | "itl_ms"} key @returns {Line[]} */
const percentiles = (key) => ["p50", "p90", "p99"].map((label, index) => [label, (point) => point[key]?.[index]]);

/** @param {string} outcome @param {string} text @returns {Cell} */
const judged = (outcome, text) => (HARMLESS.includes(outcome) || text === "0" ? text : { bad: text });

/** @param {string} text */
function notify(text) {
  Object.assign(byId("notice"), { textContent: text, hidden: text === "" });
}

/** Says so where the gaps are between chunks, which may hold several tokens. @param {Point[]} points */
function labelGaps(points) {
  const hasChunks = points.some((point) => (point.itl_chunk_share ?? 0) > 0);
  const size = points.flatMap((point) => point.tokens_per_chunk ?? []).at(-1);
  const sized = size === undefined ? "tokens per chunk unknown" : `${amount(size)} tokens per chunk`;
  byId("itl").children[0].textContent = hasChunks ? `Gap between chunks (${sized})` : "Inter-token latency";
}

/** @param {Overview} data */
function draw(data) {
  byId("upstream").textContent = `${data.version}, in front of ${data.upstream}`;
  const models = Object.entries(data.outcomes);
  if (!data.measuring) notify("Measuring is off. Traffic is forwarded, and nothing will show here.");
  else notify(models.length + data.oldest.length > 0 ? "" : "No requests yet. Point a client at tokenclock's traffic port, and they will show here.");

  plot("ttft", data, percentiles("ttft_ms"), duration);
  labelGaps(data.points);
  plot("itl", data, percentiles("itl_ms"), duration);
  plot("throughput", data, [["tokens", (p) => p.tokens_per_second], ["chunks", (p) => p.chunks_per_second]], amount);
  plot("in-flight", data, [["all", (p) => p.in_flight], ["waiting", (p) => p.waiting], ["stalled", (p) => p.stalled]], amount);

  table("oldest", ["Model", "Protocol", "Phase", "Age", "Silent for"], data.oldest.map((row) => [
    row.model ?? "unknown", row.protocol, row.stalled ? { bad: "stalled" } : row.phase, duration(row.age_ms), duration(row.silent_ms),
  ]), "No request is open");
  table("slowest", ["Model", "Request", "Outcome", "Wait", "First token"], data.slowest.map((row) => [
    row.model ?? "unknown", row.request_id ?? "–", judged(row.outcome, row.outcome), duration(row.longest_wait_ms), duration(row.ttft_ms),
  ]), "No request has ended");
  const outcomes = [...new Set(["ok", ...models.flatMap(([, counts]) => Object.keys(counts)).sort()])];
  table("outcomes", ["Model", ...outcomes], models.map(([model, counts]) => [
    model, ...outcomes.map((outcome) => judged(outcome, amount(counts[outcome] ?? 0))),
  ]), "No request has ended");
}

/** @type {Overview | undefined} */
let latest;

async function refresh() {
  let isConnected = false;
  try {
    const reply = await fetch("live.json", { signal: AbortSignal.timeout(2 * REFRESH_MS) });
    latest = await reply.json();
    isConnected = true;
  } catch {
    const age = latest ? ` These figures are from ${new Date(latest.now * 1000).toLocaleTimeString()}.` : "";
    notify(`Cannot reach tokenclock. Still trying.${age}`);
  }
  setTimeout(refresh, REFRESH_MS);
  document.body.classList.toggle("disconnected", !isConnected);
  byId("status").textContent = isConnected ? "Live" : "Disconnected";
  if (isConnected && latest) draw(latest);
}

addEventListener("resize", () => {
  if (latest && !document.body.classList.contains("disconnected")) draw(latest);
});
await refresh();
