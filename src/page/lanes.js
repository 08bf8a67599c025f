// @ts-check
// Draws the rows of the timeline that are in sight.

import { svg } from "./dom.js";
import { CAUSES, clock, clockTicks, duration, owner } from "./format.js";

/**
 * @typedef {{from: number, to: number, width: number}} View
 * @typedef {{lane?: Lane, stall?: Stall, culprit?: Lane}} Choice
 */

export const ROW = 14;

/** @param {View} view @returns {number} */
const gutter = ({ width }) => (width < 600 ? 96 : 190);

/** @param {View} view @param {number} time @returns {number} */
function place(view, time) {
  const share = Math.max(0, Math.min(1, (time - view.from) / (view.to - view.from)));
  return gutter(view) + share * (view.width - gutter(view) - 4);
}

/** Each with its kind, and where it begins and ends after the lane's start. @param {Lane} lane @returns {[string, number, number][]} */
function phases(lane) {
  if (!lane.stream) return [["whole", 0, lane.duration_ms]];
  const first = lane.first_token_ms ?? lane.duration_ms;
  const prefill = lane.parts?.prefill_ms;
  /** @type {[string, number, number][]} */
  const waits =
    typeof prefill === "number"
      ? [
          ["queue", 0, first - prefill],
          ["prefill", first - prefill, first],
        ]
      : [["wait", 0, first]];
  return [...waits, ["streaming", first, lane.duration_ms]];
}

/** @param {View} view @param {Lane} lane @param {number} row @param {Choice} choice @returns {Element} */
function drawLane(view, lane, row, choice) {
  const y = row * ROW;
  const group = svg("g", {
    class: lane === choice.lane ? "chosen" : lane === choice.culprit ? "culprit" : "",
    "data-row": row,
  });
  const [name, room] = [lane.id ?? "–", Math.floor(gutter(view) / 7)];
  group.append(
    svg("title", {}, `${name} (${owner(lane.labels)})`),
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
  lane.stalls.forEach((stall, index) => {
    const drawn = bar(`stall-${stall.cause}`, stall.at_ms, stall.at_ms + stall.ms);
    drawn?.setAttribute("data-stall", String(index));
    drawn?.append(svg("title", {}, `${duration(stall.ms)}: ${CAUSES[stall.cause]} ${stall.by ?? ""}`));
  });
  if (lane.outcome && lane.outcome !== "ok")
    bar("unfinished", lane.duration_ms, lane.duration_ms + (view.to - view.from) / 400);
  return group;
}

/** Only rows from `first` to `last` are drawn, in a picture with room for all. @param {View} view @param {Lane[]} lanes @param {number} first @param {number} last @param {Choice} choice @returns {Element} */
export function drawLanes(view, lanes, first, last, choice) {
  const height = lanes.length * ROW;
  const picture = svg(
    "svg",
    { width: view.width, height },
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
    (time) => place(view, time) < view.width - 34,
  );
  const label = (/** @type {number} */ time) =>
    svg("text", { x: place(view, time), y: 12, "text-anchor": "middle" }, clock(time, time % 1000 ? 1 : 0));
  return svg(
    "svg",
    { width: view.width, height: 16 },
    svg("text", { x: 0, y: 12 }, "UTC"),
    ...ticks.map(label),
  );
}
