// @ts-check
// The timeline: a lane for each request in a window of time, and the story of the one that is chosen.

import { readAddress, writeAddress } from "./address.js";
import { empty, html, patch } from "./dom.js";
import { PARTS } from "./format.js";
import { Search, notHeld } from "./search.js";
import { ROW, drawClock, drawLanes } from "./lanes.js";
import { story } from "./story.js";

const ROWS_IN_SIGHT = 36;
const HINT =
  "Choose a lane to read its story, or a stall to see its culprit. With the keyboard: arrows, and Enter for the culprit.";
const KINDS = [
  ...Object.entries(PARTS).slice(3),
  ["silent", "silent now"],
  ["whole", "not streamed, or not told apart"],
  ["unfinished", "failed or left"],
];

/**
 * An open request's start is the one thing about it that never changes.
 * @param {Lane} a
 * @param {{start: number} | undefined} b
 * @returns {boolean}
 */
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
  /** @type {"engine" | "tenant" | undefined} */
  #group;
  #hasShown = false;
  #held = html("strong", { class: "bad", hidden: "" }, "Held. Choose Now to follow the present.");
  /** @type {{start: number, id: string | null, stallAt?: number} | undefined} */
  #chosen;
  #clock = html("div", {});
  #story = html("div", { class: "story" });
  #lanes = html("div", { class: "lanes", tabindex: 0, role: "group", "aria-label": "Requests over time" });

  /** @param {HTMLElement} root @param {string} files The log, as a command would name it. @param {boolean} isLive */
  constructor(root, files, isLive) {
    this.root = root;
    this.files = files;
    this.isLive = isLive;
    this.search = new Search(root, files, () => this.#all);
    /** @type {[string, () => void][]} */
    const actions = [
      ["Earlier", () => this.#pan(-0.5)],
      ["Later", () => this.#pan(0.5)],
      ["Zoom in", () => this.#zoom(0.5)],
      ["Zoom out", () => this.#zoom(2)],
      ["Longest stall", () => this.showWorst()],
    ];
    for (const group of /** @type {const} */ (["engine", "tenant"]))
      actions.push([
        `By ${group}`,
        () => ((this.#group = this.#group === group ? undefined : group), this.#draw()),
      ]);
    if (isLive)
      actions.push(["Now", () => ((this.#end = undefined), (this.#chosen = undefined), this.#draw())]);
    const buttons = actions.map(([name, onclick]) =>
      Object.assign(html("button", { type: "button" }, name), {
        onclick: () => (onclick(), this.#remember()),
      }),
    );
    const legend = html(
      "p",
      { class: "legend dim" },
      ...KINDS.map(([kind, name]) => html("span", { class: `swatch ${kind}` }, name)),
    );
    root.append(
      legend,
      html("p", { class: "controls" }, ...buttons, this.#held),
      this.#clock,
      this.#lanes,
      this.#story,
    );
    this.#lanes.addEventListener("scroll", () => this.#drawRows());
    this.#lanes.addEventListener("click", (event) => this.#click(/** @type {Element} */ (event.target)));
    this.#lanes.addEventListener("keydown", (event) => this.#key(event));
    addEventListener("resize", () => this.#draw());
    addEventListener("hashchange", () => this.#recall());
    addEventListener("click", ({ target }) => {
      if (!(target instanceof HTMLElement) || target.dataset.request === undefined) return;
      this.showRequest(target.dataset.request, Number(target.dataset.start || this.#now));
      this.root.scrollIntoView({ block: "nearest" });
    });
  }

  #remember() {
    const [to, span] = this.#end === undefined ? [] : [Math.round(this.#end), Math.round(this.#span)];
    writeAddress({
      request: this.#chosen?.id ?? undefined,
      start: this.#chosen?.start,
      stall: this.#chosen?.stallAt,
      to,
      span,
      by: this.#group,
    });
  }

  /** Opens the view that the URL names. Without one, a report opens on its longest stall. */
  #recall() {
    const { request, start, stall, to, span, by } = readAddress();
    this.#group = by === "engine" || by === "tenant" ? by : undefined;
    if (request) this.showRequest(request, Number(start) || this.#now);
    else if (!this.isLive && !to) this.showWorst();
    if (this.#chosen && request && to) this.#chosen.stallAt = stall ? Number(stall) : undefined;
    if (Math.abs(Number(to)) < 4e12 && Number(span) > 0)
      [this.#end, this.#span] = [Number(to), Math.min(Number(span), 3e9)];
    this.#remember();
    this.#draw();
  }

  /** @param {Lane[]} lanes @param {number} now */
  show(lanes, now) {
    this.#all = [...lanes].sort((a, b) => a.start - b.start);
    this.#now = now;
    if (this.#hasShown) this.#draw();
    else this.#recall();
    this.#hasShown = true;
  }

  /**
   * Chooses the request that made a point of a plot: of those counted in its span, the one with most of its measure.
   * @param {number} from @param {number} to @param {string} measure @param {(lane: Lane) => number[]} counted
   */
  showSpan(from, to, measure, counted) {
    const [worst] = this.#all
      .filter((lane) => counted(lane)[0] < to && counted(lane)[1] >= from)
      .sort((a, b) => b.measures[measure] - a.measures[measure]);
    [this.#end, this.#span] = [to, to - from];
    if (worst) this.#frame(worst, measure === "tpot" ? longestStall(worst) : undefined);
    else this.#choose(undefined, undefined);
    this.root.scrollIntoView({ block: "nearest" });
  }

  /** Of the requests with this id, the one that started nearest a time. @param {string} id @param {number} near */
  showRequest(id, near) {
    const [lane] = this.#all
      .filter((other) => other.id === id)
      .sort((a, b) => Math.abs(a.start - near) - Math.abs(b.start - near));
    if (lane) return this.#frame(lane, undefined);
    this.#chosen = { id, start: 0 };
    this.#remember();
    this.#draw();
  }

  showWorst() {
    const weight = (/** @type {Lane} */ lane) => longestStall(lane)?.ms ?? lane.measures.lost / 1e9;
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
    this.#remember();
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
    return {
      lane,
      stall,
      culprit: lane && stall?.by ? this.#culprit(stall.by, lane.start + stall.at_ms + stall.ms) : undefined,
    };
  }

  /**
   * Ids can repeat, so it is the latest of that name that had begun.
   * @param {string} id
   * @param {number} by
   * @returns {Lane | undefined}
   */
  #culprit(id, by) {
    return this.#all.filter((lane) => lane.id === id && lane.start <= by).pop();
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
    this.#remember();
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
    return { from: to - this.#span, to, width: this.#lanes.clientWidth, group: this.#group };
  }

  #draw() {
    const { from, to } = this.#view();
    this.#shown = this.#all.filter((lane) => lane.start <= to && lane.start + lane.duration_ms >= from);
    const [{ lane }, group] = [this.#choice(), this.#group];
    if (group) this.#shown.sort((a, b) => a[group].localeCompare(b[group]));
    const untold = this.#chosen?.id
      ? notHeld(this.files, this.#chosen.id)
      : html("p", { class: "dim" }, HINT);
    const told = lane ? story(lane, (id) => this.#culprit(id, lane.start + lane.duration_ms)) : [untold];
    this.#held.hidden = !this.isLive || this.#end === undefined;
    this.search.draw();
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
