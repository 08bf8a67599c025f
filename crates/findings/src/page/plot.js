// @ts-check
// A line plot that gives its values under the pointer or the keyboard, and leads from a point to its requests.

import { follow } from "./address.js";
import { empty, html, patch, svg } from "./dom.js";
import { clock, clockTicks, dateAndClock } from "./format.js";

/**
 * @typedef {{label: string, paint?: string, link?: Link, values: (number | null | undefined)[]}} Line
 * @typedef {{name: (x: number) => string, ticks: (from: number, to: number, most: number) => number[],
 *   tick?: (x: number, span: number) => string}} Axis
 * @typedef {{xs: number[], lines: Line[], format: (value: number) => string, axis: Axis, from?: number,
 *   to?: number, whenEmpty: string, isStacked?: boolean, restsAt?: number, link?: (x: number) => Link, marks?: {x: number, label: string}[]}} Series
 */

const HEIGHT = 150;
const MARGIN = { left: 58, right: 26, top: 10, bottom: 20 };

/** @type {Axis} */
export const TIME = {
  name: dateAndClock,
  ticks: clockTicks,
  tick: (ms, span) =>
    span > 86_400_000
      ? new Date(ms).toISOString().slice(5, 16).replace("T", " ")
      : clock(ms, span < 5000 ? 1 : 0),
};

/** @template T @param {T[]} rows @param {(row: T) => number[] | null} read @returns {Line[]} */
export const percentileLines = (rows, read) =>
  ["p50", "p90", "p99"].map((label, index) => ({ label, values: rows.map((row) => read(row)?.[index]) }));

/**
 * Logarithmic where the peak would otherwise flatten the rest. Zero then gets a level of its own.
 * @param {number[]} values
 * @param {boolean} isStacked
 * @returns {{levels: number[], share: (value: number) => number}}
 */
function scale(values, isStacked) {
  const sorted = values.filter((value) => value > 0).sort((a, b) => a - b);
  const peak = sorted[sorted.length - 1];
  if (!isStacked && peak > 10 * sorted[sorted.length >> 1]) {
    const high = Math.ceil(Math.log10(peak));
    const low = Math.max(Math.floor(Math.log10(sorted[0])), high - 5);
    const levels = Array.from({ length: high - low + 1 }, (_, power) => 10 ** (low + power));
    const floor = values.some((value) => value < levels[0]) ? 1 : 0;
    const height = (/** @type {number} */ value) =>
      value < levels[0] ? value / levels[0] : Math.log10(value) - low + floor;
    return {
      levels: floor ? [0, ...levels] : levels,
      share: (value) => height(value) / (high - low + floor),
    };
  }
  const unit = 10 ** Math.floor(Math.log10(peak));
  const top = unit * ([1, 2, 4, 6, 8].find((step) => step * unit >= peak) ?? 10);
  return { levels: [0, top / 2, top], share: (value) => value / top };
}

export class Plot {
  /** @type {Series | undefined} */
  #series;
  /** The x that is being read. It stays put while new points come. @type {number | undefined} */
  #cursor;

  /** The line that is being read, if the lines lead to different requests. @type {number | undefined} */
  #line;
  /** Where a value is drawn. @type {(value: number) => number} */
  #top = () => 0;

  /** @param {HTMLElement} root */
  constructor(root) {
    this.root = root;
    root.className = "plot";
    root.tabIndex = 0;
    root.setAttribute("role", "group");
    root.setAttribute(
      "aria-label",
      `${root.previousElementSibling?.textContent}. Arrow keys read values; Enter shows a point's requests.`,
    );
    root.addEventListener("pointermove", (event) => this.#point(event));
    root.addEventListener("pointerleave", () => document.activeElement !== root && this.#read(undefined));
    root.addEventListener("blur", () => this.#read(undefined));
    root.addEventListener("click", (event) => (this.#point(event), this.#choose()));
    root.addEventListener("keydown", (event) => (event.key === "Enter" ? this.#choose() : this.#move(event)));
    addEventListener("resize", () => this.#draw());
  }

  /** @param {Series} series */
  show(series) {
    this.#series = series;
    this.root.classList.toggle("leads", Boolean(series.link));
    this.#draw();
  }

  #choose() {
    const [series, x] = [this.#series, this.#cursor];
    if (!series?.link || x === undefined) return;
    follow({ ...series.link(x), ...series.lines[this.#lineAt(series, series.xs.indexOf(x))]?.link });
  }

  /**
   * Unless the reader has picked a line, it is the one that stands furthest above its own mean at this point.
   * @param {Series} series @param {number} at @returns {number}
   */
  #lineAt({ lines }, at) {
    const height = (/** @type {Line} */ { values }) =>
      (values[at] ?? 0) / (values.reduce((/** @type {number} */ sum, value) => sum + (value ?? 0), 0) || 1);
    return (
      this.#line ??
      lines.reduce((best, line, index) => (height(line) > height(lines[best]) ? index : best), 0)
    );
  }

  /** @param {number | undefined} x @param {number | undefined} line */
  #read(x, line = undefined) {
    [this.#cursor, this.#line] = [x, line];
    this.#draw();
  }

  /** @param {Series} series @param {number} x @returns {number} */
  #left({ xs, from = xs[0], to = xs[xs.length - 1] }, x) {
    return (
      MARGIN.left +
      (to > from ? (x - from) / (to - from) : 0.5) * (this.root.clientWidth - MARGIN.left - MARGIN.right)
    );
  }

  /** @param {MouseEvent} event */
  #point(event) {
    const series = this.#series;
    if (!series?.xs.length) return;
    /** @param {number} x @returns {number} */
    const distance = (x) =>
      Math.abs(this.#left(series, x) - (event.clientX - this.root.getBoundingClientRect().left));
    // A peak can be narrower than a pixel, so of the points under the pointer it takes the highest.
    const total = (/** @type {number} */ at) =>
      series.lines.reduce((sum, line) => sum + (line.values[at] ?? 0), 0);
    const order = series.xs.map((x, at) => ({ at, away: Math.max(3, distance(x)), size: total(at) }));
    const [{ at }] = order.sort(
      (a, b) => Number(b.size > 0) - Number(a.size > 0) || a.away - b.away || b.size - a.size,
    );
    const y = event.clientY - (this.root.querySelector("svg")?.getBoundingClientRect().top ?? 0);
    let below = 0;
    const spans = series.lines.map(({ values }) => {
      const value = values[at] ?? 0;
      const [low, high] = series.isStacked ? [below, (below += value)] : [value, value];
      return value > 0 && y < this.#top(low) + 6 && y > this.#top(high) - (series.isStacked ? 0 : 6);
    });
    // Where lines coincide, the later is the more particular, as failures are among all requests.
    const line = series.isStacked ? spans.indexOf(true) : spans.lastIndexOf(true);
    this.#read(series.xs[at], line < 0 ? undefined : line);
  }

  /** @param {KeyboardEvent} event */
  #move(event) {
    const xs = this.#series?.xs ?? [];
    const at = this.#cursor === undefined ? xs.length : xs.indexOf(this.#cursor);
    const [step, count] = [{ ArrowUp: 1, ArrowDown: -1 }[event.key], this.#series?.lines.length ?? 0];
    if (step && this.#series && this.#cursor !== undefined) {
      event.preventDefault();
      return this.#read(this.#cursor, (this.#lineAt(this.#series, at) + step + count) % count);
    }
    const next = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: xs.length }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    this.#read(xs[Math.max(0, Math.min(xs.length - 1, next))]);
  }

  #draw() {
    const series = this.#series;
    if (!series) return;
    const { xs, lines, format, axis, from = xs[0], to = xs[xs.length - 1] } = series;
    /** @param {number} count @returns {number[]} */
    const stacked = (count) =>
      xs.map((_, at) => lines.slice(0, count).reduce((sum, line) => sum + (line.values[at] ?? 0), 0));
    const values = series.isStacked
      ? stacked(lines.length)
      : lines.flatMap((line) => line.values.flatMap((value) => value ?? []));
    if (!values.some((value) => value > 0)) return patch(this.root, [empty(series.whenEmpty)]);
    const { levels, share } = scale(values, series.isStacked ?? false);
    const width = this.root.clientWidth;
    /** @param {number} value @returns {number} */
    const top = (value) => HEIGHT - MARGIN.bottom - share(value) * (HEIGHT - MARGIN.top - MARGIN.bottom);

    this.#top = top;

    const chart = svg("svg", { viewBox: `0 0 ${width} ${HEIGHT}`, "aria-hidden": "true" });
    for (const level of levels) {
      chart.append(
        svg("line", { x1: MARGIN.left, x2: width - MARGIN.right, y1: top(level), y2: top(level) }),
      );
      chart.append(
        svg("text", { x: MARGIN.left - 6, y: top(level) + 4, "text-anchor": "end" }, format(level)),
      );
    }
    for (const tick of axis.ticks(from, to, Math.max(2, width / 110))) {
      chart.append(
        svg(
          "text",
          { x: this.#left(series, tick), y: HEIGHT - 4, "text-anchor": "middle" },
          axis.tick?.(tick, to - from) ?? axis.name(tick),
        ),
      );
    }
    const isReading = this.#cursor !== undefined && xs.includes(this.#cursor);
    const latest = xs.reduce(
      (found, _, at) => (lines.some((line) => typeof line.values[at] === "number") ? at : found),
      0,
    );
    const read = isReading ? xs.indexOf(this.#cursor ?? 0) : (series.restsAt ?? latest);
    const legend = html(
      "p",
      { class: "legend", "aria-live": isReading ? "polite" : "off" },
      html("span", { class: "dim" }, axis.name(xs[read])),
    );
    lines.forEach((line, index) => {
      // The empty segment makes a lone point show as a dot.
      const path = line.values.map((value, at) =>
        typeof value === "number"
          ? `${typeof line.values[at - 1] === "number" ? "L" : "M"}${this.#left(series, xs[at])} ${top(value)}h0`
          : "",
      );
      const paint = line.paint ?? `line-${index}`;
      const edge = (/** @type {number} */ count) =>
        stacked(count).map((value, at) => `${this.#left(series, xs[at])},${top(value)}`);
      chart.append(
        series.isStacked
          ? svg("polygon", { points: [...edge(index + 1), ...edge(index).reverse()].join(" "), class: paint })
          : svg("path", { d: path.join(""), class: paint }),
      );
      const value = line.values[read];
      legend.append(
        html(
          "span",
          {
            class: `swatch ${paint} ${isReading && line.link && index === this.#lineAt(series, read) ? "picked" : ""}`,
          },
          `${line.label} ${typeof value === "number" ? format(value) : "–"}`,
        ),
      );
    });
    (series.marks ?? [])
      .filter(({ x }) => from <= x && x <= to)
      .forEach((mark, row) => {
        const x = this.#left(series, mark.x);
        chart.append(
          svg("line", { class: "mark", x1: x, x2: x, y1: MARGIN.top, y2: HEIGHT - MARGIN.bottom }),
          svg("text", { x: x + 3, y: MARGIN.top + 11 * (row + 1) }, mark.label),
        );
      });
    const x = this.#left(series, xs[read]);
    if (isReading)
      chart.append(
        svg("line", { class: "cursor", x1: x, x2: x, y1: MARGIN.top, y2: HEIGHT - MARGIN.bottom }),
      );
    patch(this.root, [legend, chart]);
  }
}
