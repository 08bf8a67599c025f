// @ts-check
// Draws the rows of the timeline that are in sight.

import { svg } from "./dom.js";
import { PARTS, PART_OF, clock, clockTicks, duration } from "./format.js";

/**
 * @typedef {{from: number, to: number, width: number, group?: "engine" | "tenant"}} View
 * @typedef {{lane?: Lane, stall?: Stall, culprit?: Lane}} Choice
 */

export const ROW = 14;

/** @param {Lane} lane @param {"engine" | "tenant"} group @returns {string} */
export const groupOf = ({ keys }, group) =>
  group === "tenant" ? keys.tenant : `${keys.instance ?? ""} ${keys.engine ?? ""}`.trim();

/** @param {View} view @returns {number} */
const gutter = ({ width }) => (width < 600 ? 96 : 190);

/** @param {View} view @param {number} time @returns {number} */
function place(view, time) {
  const share = Math.max(0, Math.min(1, (time - view.from) / (view.to - view.from)));
  return gutter(view) + share * Math.max(0, view.width - gutter(view) - 4);
}

/**
 * Each with its kind, and where it begins and ends after the lane's start.
 * @param {Lane} lane
 * @returns {[string, number, number][]}
 */
function phases(lane) {
  if (!lane.stream) return [["whole", 0, lane.duration_ms]];
  const first = lane.first_token_ms ?? lane.duration_ms;
  const prefill = lane.prefill_ms;
  /** @type {[string, number, number][]} */
  const waits =
    typeof prefill === "number"
      ? [
          ["wait", 0, first - prefill],
          ["queue", 0, lane.queue_ms ?? 0],
          ["own_prefill", first - prefill, first],
        ]
      : [["wait", 0, first]];
  return [...waits, ["own_decode", first, lane.duration_ms]];
}

/** @param {View} view @param {Lane} lane @param {number} row @param {Choice} choice @returns {Element} */
function drawLane(view, lane, row, choice) {
  const y = row * ROW;
  const group = svg("g", {
    class: lane === choice.lane ? "chosen" : lane === choice.culprit ? "culprit" : "",
    "data-row": row,
  });
  const [name, room] = [
    (view.group ? groupOf(lane, view.group) : lane.id) || "–",
    Math.floor(gutter(view) / 7),
  ];
  group.append(
    svg("title", {}, `${lane.id} (${lane.about})`),
    svg("rect", { class: "row", x: 0, y, width: view.width, height: ROW }),
  );
  // Ids differ at their end.
  group.append(svg("text", { x: 0, y: y + ROW - 3 }, name.length > room ? `…${name.slice(1 - room)}` : name));
  /** @param {string} kind @param {number} from @param {number} to @returns {Element | undefined} */
  const bar = (kind, from, to) => {
    if (to <= from || lane.start + to < view.from || lane.start + from > view.to) return undefined;
    const x = place(view, lane.start + from);
    return group.appendChild(
      svg("rect", {
        class: kind,
        x,
        y: y + 2,
        width: Math.max(1.5, place(view, lane.start + to) - x),
        height: ROW - 4,
      }),
    );
  };
  phases(lane).forEach((phase) => bar(...phase));
  // What it lost outside its listed stalls is a strip, as thick as that share of its stream.
  const listed = lane.stalls.reduce((sum, stall) => sum + stall.ms, 0);
  const losses = ["others_prefill", "others_decode", "put_aside", "pause", "unknown"].map((part) => ({
    part,
    ms: lane.stalls.reduce(
      (rest, stall) => rest - (PART_OF[stall.cause] === part ? stall.ms : 0),
      lane.amounts[part] ?? 0,
    ),
  }));
  const first = lane.first_token_ms ?? lane.duration_ms;
  const slowed = losses.reduce((sum, { ms }) => sum + ms, 0) / Math.max(1, lane.duration_ms - first - listed);
  const main = losses.sort((a, b) => b.ms - a.ms)[0].part;
  if (lane.stream && slowed > 0.1)
    bar(`${main} slowed`, first, lane.duration_ms)?.setAttribute(
      "height",
      String((ROW - 4) * Math.min(1, slowed)),
    );
  if (lane.stream && (lane.silent_ms ?? 0) > 1000)
    bar("silent", Math.max(first, lane.duration_ms - (lane.silent_ms ?? 0)), lane.duration_ms);
  lane.stalls.forEach((stall, index) => {
    const drawn = bar(`${PART_OF[stall.cause]} stall`, stall.at_ms, stall.at_ms + stall.ms);
    drawn?.setAttribute("data-stall", String(index));
    drawn?.append(
      svg("title", {}, `${duration(stall.ms)}: ${PARTS[PART_OF[stall.cause]]} ${stall.by ?? ""}`),
    );
  });
  if (!["ok", "unknown"].includes(lane.keys.outcome ?? "ok"))
    bar("unfinished", lane.duration_ms, lane.duration_ms + (view.to - view.from) / 400);
  return group;
}

/**
 * Only rows from `first` to `last` are drawn, in a picture with room for all.
 * @param {View} view
 * @param {Lane[]} lanes
 * @param {number} first
 * @param {number} last
 * @param {Choice} choice
 * @returns {Element}
 */
export function drawLanes(view, lanes, first, last, choice) {
  const height = lanes.length * ROW;
  const picture = svg(
    "svg",
    { viewBox: `0 0 ${view.width} ${height}` },
    ...lanes.slice(first, last).map((lane, at) => drawLane(view, lane, first + at, choice)),
  );
  const { lane, stall, culprit } = choice;
  if (lane && stall) {
    const [left, right] = [stall.at_ms, stall.at_ms + stall.ms].map((ms) => place(view, lane.start + ms));
    picture.append(svg("rect", { class: "band", x: left, y: 0, width: right - left, height }));
    const [y1, y2] = [lane, culprit].map((end) => (end ? lanes.indexOf(end) + 0.5 : -1) * ROW);
    if (y1 > 0 && y2 > 0)
      picture.append(
        svg("line", { class: "pointer", x1: (left + right) / 2, x2: (left + right) / 2, y1, y2 }),
      );
  }
  return picture;
}

/** @param {View} view @returns {Element} */
export function drawClock(view) {
  const ticks = clockTicks(view.from, view.to, (view.width - gutter(view)) / 90).filter(
    (time) => place(view, time) > 120 && place(view, time) < view.width - 34,
  );
  const label = (/** @type {number} */ time) =>
    svg("text", { x: place(view, time), y: 12, "text-anchor": "middle" }, clock(time, time % 1000 ? 1 : 0));
  return svg(
    "svg",
    { viewBox: `0 0 ${view.width} 16` },
    svg("text", { x: 0, y: 12 }, `${new Date(view.from).toISOString().slice(0, 10)} UTC`),
    ...ticks.map(label),
  );
}
