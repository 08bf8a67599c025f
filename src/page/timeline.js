// @ts-check
// The timeline: a lane for each request in a window of time, and the story of the one that is chosen.

import { empty, html, patch } from "./dom.js";
import { CAUSES } from "./format.js";
import { ROW, drawClock, drawLanes } from "./lanes.js";
import { story } from "./story.js";

const ROWS_IN_SIGHT = 36;
const HINT =
  "Choose a lane to read its story, or a stall to see its culprit. With the keyboard: arrows, and Enter for the culprit.";
const KINDS = [
  ["queue", "queue"],
  ["prefill", "own prefill"],
  ["streaming", "streaming"],
  ...Object.entries(CAUSES).map(([cause, name]) => [`stall-${cause}`, name]),
  ["whole", "not streamed, or not told apart"],
  ["unfinished", "failed or left"],
];

/** An open request's start is the one thing about it that never changes. @param {Lane} a @param {{start: number} | undefined} b @returns {boolean} */
const isSame = (a, b) => b !== undefined && Math.abs(a.start - b.start) < 0.02;

/** @param {Lane} lane @returns {Stall | undefined} */
const longestStall = (lane) => [...lane.stalls].sort((a, b) => b.ms - a.ms)[0];

export class Timeline {
  /** In the order of their starts. @type {Lane[]} */
  #all = [];
  /** Those in the window. @type {Lane[]} */
  #shown = [];
  #span = 6000;
  /** Undefined while the window follows the present. @type {number | undefined} */
  #end;
  #now = 0;
  /** @type {{start: number, id: string | null, stallAt?: number} | undefined} */
  #chosen;
  #clock = html("div", {});
  #story = html("div", { class: "story" });
  #lanes = html("div", { class: "lanes", tabindex: 0, role: "group", "aria-label": "Requests over time" });

  /** @param {HTMLElement} root @param {boolean} isLive */
  constructor(root, isLive) {
    this.root = root;
    /** @type {[string, () => void][]} */
    const actions = [
      ["Earlier", () => this.#pan(-0.5)],
      ["Later", () => this.#pan(0.5)],
      ["Zoom in", () => this.#zoom(0.5)],
      ["Zoom out", () => this.#zoom(2)],
      ["Longest stall", () => this.showWorst()],
    ];
    if (isLive)
      actions.push(["Now", () => ((this.#end = undefined), (this.#chosen = undefined), this.#draw())]);
    const buttons = actions.map(([name, onclick]) =>
      Object.assign(html("button", { type: "button" }, name), { onclick }),
    );
    const legend = html(
      "p",
      { class: "legend dim" },
      ...KINDS.map(([kind, name]) => html("span", { class: `swatch ${kind}` }, name)),
    );
    root.append(legend, html("p", { class: "controls" }, ...buttons), this.#clock, this.#lanes, this.#story);
    this.#lanes.addEventListener("scroll", () => this.#drawRows());
    this.#lanes.addEventListener("click", (event) => this.#click(/** @type {Element} */ (event.target)));
    this.#lanes.addEventListener("keydown", (event) => this.#key(event));
    addEventListener("resize", () => this.#draw());
    addEventListener("click", ({ target }) => {
      const id = target instanceof HTMLElement ? target.dataset.request : undefined;
      if (id !== undefined) this.showRequest(id);
    });
  }

  /** @param {Lane[]} lanes @param {number} now */
  show(lanes, now) {
    this.#all = [...lanes].sort((a, b) => a.start - b.start);
    this.#now = now;
    this.#draw();
  }

  /** Shows the requests of a span, and chooses the one that lost most time in it. @param {number} from @param {number} to */
  showSpan(from, to) {
    /** @param {Lane} lane @returns {number} */
    const lost = (lane) =>
      (lane.stream ? (lane.first_token_ms ?? lane.duration_ms) : 0) + (longestStall(lane)?.ms ?? 0);
    const [worst] = this.#all
      .filter((lane) => lane.start <= to && lane.start + lane.duration_ms >= from)
      .sort((a, b) => lost(b) - lost(a));
    this.#end = to;
    this.#span = to - from;
    this.#choose(worst, worst && longestStall(worst));
    this.root.scrollIntoView({ block: "nearest" });
  }

  /** @param {string} id */
  showRequest(id) {
    const near = this.#chosen?.start ?? this.#now;
    const [lane] = this.#all
      .filter((other) => other.id === id)
      .sort((a, b) => Math.abs(a.start - near) - Math.abs(b.start - near));
    if (lane) this.#frame(lane, lane.stalled_others_ms > 0 ? undefined : longestStall(lane));
    else patch(this.#story, [html("p", {}, `${id} is not among the requests that this page holds.`)]);
    this.root.scrollIntoView({ block: "nearest" });
  }

  showWorst() {
    /** Those that stopped the whole engine come first. @param {Lane} lane @returns {number} */
    const weight = (lane) =>
      Math.max(0, ...lane.stalls.map((stall) => (stall.cause === "alone" ? stall.ms / 1e3 : stall.ms)));
    const lane = this.#all.reduce(
      (worst, other) => (weight(other) > weight(worst) ? other : worst),
      this.#all[0],
    );
    if (lane) this.#frame(lane, longestStall(lane));
  }

  /** @param {Lane} lane @param {Stall | undefined} stall */
  #frame(lane, stall) {
    const [from, length] = stall ? [stall.at_ms, stall.ms] : [0, lane.first_token_ms ?? lane.duration_ms];
    this.#span = Math.max(2500, 2.5 * length);
    this.#end = lane.start + from + length / 2 + this.#span / 2;
    this.#choose(lane, stall);
  }

  /** @param {Lane | undefined} lane @param {Stall | undefined} stall */
  #choose(lane, stall) {
    this.#end ??= this.#now;
    this.#chosen = lane && { start: lane.start, id: lane.id, stallAt: stall?.at_ms };
    this.#draw();
    const choice = this.#choice();
    const top = this.#shown.indexOf(/** @type {Lane} */ (choice.culprit ?? choice.lane)) * ROW;
    const { scrollTop, clientHeight } = this.#lanes;
    if (top >= 0 && (top < scrollTop || top + ROW > scrollTop + clientHeight))
      this.#lanes.scrollTop = top - clientHeight / 2;
  }

  /** @returns {import("./lanes.js").Choice} */
  #choice() {
    const alike = this.#all.filter((lane) => isSame(lane, this.#chosen));
    const lane = alike.find(({ id }) => id === this.#chosen?.id) ?? alike[0];
    const stall = lane?.stalls.find(({ at_ms: at }) => at === this.#chosen?.stallAt);
    return { lane, stall, culprit: stall && this.#culprit(lane, stall) };
  }

  /** Ids can repeat, so it is the latest of that name that had begun. @param {Lane} victim @param {Stall} stall @returns {Lane | undefined} */
  #culprit(victim, stall) {
    return this.#all
      .filter(
        (lane) =>
          stall.by !== null && lane.id === stall.by && lane.start <= victim.start + stall.at_ms + stall.ms,
      )
      .pop();
  }

  /** @param {Element} target */
  #click(target) {
    const lane = this.#shown[Number(target.closest("[data-row]")?.getAttribute("data-row") ?? NaN)];
    this.#choose(lane, lane?.stalls[Number(target.getAttribute("data-stall") ?? NaN)]);
  }

  /** @param {KeyboardEvent} event */
  #key(event) {
    const { lane, culprit } = this.#choice();
    /** @param {number} step */
    const move = (step) => {
      const next = this.#shown[lane ? this.#shown.indexOf(lane) + step : 0];
      if (next) this.#choose(next, longestStall(next));
    };
    const action = {
      ArrowUp: () => move(-1),
      ArrowDown: () => move(1),
      ArrowLeft: () => this.#pan(-0.25),
      ArrowRight: () => this.#pan(0.25),
      Enter: () => culprit && this.#frame(culprit, undefined),
    }[event.key];
    if (action) event.preventDefault();
    action?.();
  }

  /** @param {number} share */
  #pan(share) {
    this.#end = (this.#end ?? this.#now) + share * this.#span;
    this.#draw();
  }

  /** @param {number} factor */
  #zoom(factor) {
    const span = Math.max(200, Math.min(this.#span * factor, 3e9));
    if (this.#end !== undefined) this.#end += (span - this.#span) / 2;
    this.#span = span;
    this.#draw();
  }

  /** @returns {import("./lanes.js").View} */
  #view() {
    const to = this.#end ?? this.#now;
    return { from: to - this.#span, to, width: this.#lanes.clientWidth };
  }

  #draw() {
    const { from, to } = this.#view();
    this.#shown = this.#all.filter((lane) => lane.start <= to && lane.start + lane.duration_ms >= from);
    const { lane, stall } = this.#choice();
    const told = lane
      ? story(lane, stall, (other) => this.#culprit(lane, other))
      : [html("p", { class: "dim" }, HINT)];
    patch(this.#story, told);
    this.#drawRows();
    if (
      this.#end === undefined &&
      !this.#lanes.matches(":hover, :focus") &&
      this.#lanes.scrollTop === this.#followedTo
    ) {
      this.#lanes.scrollTop = this.#lanes.scrollHeight;
      this.#followedTo = this.#lanes.scrollTop;
    }
    patch(this.#clock, this.#shown.length > 0 ? [drawClock(this.#view())] : []);
  }

  /** Where the rows were last scrolled to in order to show the newest. A reader's own scroll stays. */
  #followedTo = 0;

  #drawRows() {
    const first = Math.max(
      0,
      Math.min(Math.floor(this.#lanes.scrollTop / ROW), this.#shown.length - ROWS_IN_SIGHT) - 4,
    );
    const rows = drawLanes(this.#view(), this.#shown, first, first + ROWS_IN_SIGHT + 8, this.#choice());
    const wasFollowing = this.#lanes.scrollTop === this.#followedTo;
    patch(this.#lanes, [this.#shown.length > 0 ? rows : empty("No request in this window")]);
    // Fewer rows can pull the scroll back, which is not the reader's doing.
    if (wasFollowing) this.#followedTo = this.#lanes.scrollTop;
  }
}
