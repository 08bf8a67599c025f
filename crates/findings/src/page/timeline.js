// @ts-check
// The requests that the address chooses: their list, a lane for each request in a window of time, and one's story.

import { follow, readAddress, writeAddress } from "./address.js";
import { choiceIn, choose, linkTo, longestStall } from "./choice.js";
import { empty, html, patch } from "./dom.js";
import { PARTS } from "./format.js";
import { ROW, drawClock, drawLanes, groupOf } from "./lanes.js";
import { List, beyondThePage } from "./list.js";
import { story } from "./story.js";

const ROWS_IN_SIGHT = 24;
const HINT =
  "Choose a lane to read its story, or a stall to see its culprit. With the keyboard: arrows, and Enter for the culprit.";
const KINDS = [
  ...Object.entries(PARTS).slice(3),
  ["silent", "silent now"],
  ["whole", "not streamed, or not told apart"],
  ["unfinished", "failed or left"],
];
/** The links with these amounts open on their request's longest stall, and others on its wait for a first token. */
const ABOUT_STALLS = ["stall", "gap", "tpot", "others_prefill", "pause", "put_aside"];

/**
 * An open request's start is the one thing about it that never changes.
 * @param {Lane} a
 * @param {{start: number} | undefined} b
 * @returns {boolean}
 */
const isSame = (a, b) => b !== undefined && Math.abs(a.start - b.start) < 0.02;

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
  /** @type {import("./list.js").Holding} */
  #holding = { limit: "", command: null };
  #held = html("strong", { class: "bad", hidden: "" }, "Held. Choose Now to follow the present.");
  /** It stays, even after the live page has let go of the others of its time. @type {Lane | undefined} */
  #chosen;
  /** @type {number | undefined} */
  #stallAt;
  #clock = html("div", {});
  #story = html("div", { class: "story" });
  #lanes = html("div", { class: "lanes", tabindex: 0, role: "group", "aria-label": "Requests over time" });

  /** @param {HTMLElement} root @param {boolean} isLive */
  constructor(root, isLive) {
    this.root = root;
    this.isLive = isLive;
    this.list = new List(root, () => this.#draw());
    /** @type {[string, () => void][]} */
    const actions = [
      ["Earlier", () => this.#pan(-0.5)],
      ["Later", () => this.#pan(0.5)],
      ["Zoom in", () => this.#zoom(0.5)],
      ["Zoom out", () => this.#zoom(2)],
      ["Longest stall", () => follow({ most: "stall" })],
    ];
    for (const group of /** @type {const} */ (["engine", "tenant"]))
      actions.push([
        `By ${group}`,
        () => ((this.#group = this.#group === group ? undefined : group), this.#remember(false)),
      ]);
    if (isLive) actions.push(["Now", () => follow({})]);
    const buttons = actions.map(([name, onclick]) =>
      Object.assign(html("button", { type: "button" }, name), { onclick }),
    );
    const legend = KINDS.map(([kind, name]) => html("span", { class: `swatch ${kind}` }, name));
    root.append(this.#clock, this.#lanes, this.#story, html("p", { class: "legend dim" }, ...legend));
    this.#clock.before(html("p", { class: "controls" }, ...buttons, this.#held));
    this.#lanes.addEventListener("scroll", () => this.#drawRows());
    this.#lanes.addEventListener("click", (event) => this.#click(/** @type {Element} */ (event.target)));
    this.#lanes.addEventListener("keydown", (event) => this.#key(event));
    addEventListener("resize", () => ((this.#followedTo = this.#lanes.scrollTop), this.#draw()));
    addEventListener("hashchange", () => this.#open());
  }

  /** Call this once the rest of the page is drawn, since it may scroll there. @param {Lane[]} lanes @param {number} now @param {import("./list.js").Holding} holding */
  show(lanes, now, holding) {
    const before = this.#chosen;
    const alike = lanes.filter((lane) => isSame(lane, before));
    this.#chosen = alike.find(({ id }) => id === before?.id) ?? alike[0] ?? before;
    this.#all = [...lanes, ...(before && alike.length === 0 ? [before] : [])].sort(
      (a, b) => a.start - b.start,
    );
    [this.#now, this.#holding] = [now, holding];
    if (this.#hasShown) this.#draw();
    else this.#open();
    this.#hasShown = true;
  }

  /** Opens the view that the address names, with its subject in sight. Without one, a report shows its longest stall. */
  #open() {
    const address = readAddress();
    const { request, start, stall, to, span, by } = address;
    const hasSubject = request !== undefined || Object.keys(choiceIn(address)).length > 0;
    const link = hasSubject || to || this.isLive ? choiceIn(address) : { most: "stall" };
    // Ids can repeat, so it is the one that started nearest the time in the link.
    const near = Number(start) || Date.parse(start) || this.#now;
    const named = this.#all
      .filter(({ id, keys }) => (id ?? "") === request && keys.side === address.side)
      .sort((a, b) => Math.abs(a.start - near) - Math.abs(b.start - near));
    const [lane] =
      request !== undefined ? named : Object.keys(link).length > 0 ? choose(this.#all, link) : [];
    this.#group = by === "engine" || by === "tenant" ? by : undefined;
    this.#chosen = lane;
    this.#followedTo = this.#lanes.scrollTop;
    const focus =
      lane?.stalls.find(({ at_ms: at }) => at === Number(stall)) ??
      (lane && ABOUT_STALLS.includes(link.most) ? longestStall(lane, link) : undefined);
    this.#stallAt = focus?.at_ms;
    [this.#end, this.#span] = [this.isLive ? undefined : this.#now, 6000];
    if (lane) {
      const [from, length] = focus
        ? [focus.at_ms, focus.ms]
        : [0, link.most === "ttft" ? (lane.first_token_ms ?? 0) : lane.duration_ms];
      this.#span = Math.max(2500, (focus ? 2.5 : 1.5) * length);
      this.#end = lane.start + from + length / 2 + this.#span / 2;
    }
    if (Math.abs(Number(to)) < 4e12 && Number(span) > 0)
      [this.#end, this.#span] = [Number(to), Math.min(Number(span), 3e9)];
    // The address names the request from now on, since on the live page another may later come first.
    if (lane && hasSubject && request === undefined) writeAddress({ ...address, ...linkTo(lane) }, false);
    this.#draw();
    this.#reveal();
    if (hasSubject || to) this.root.parentElement?.scrollIntoView({ block: "start" });
  }

  /** @param {boolean} isNewView */
  #remember(isNewView) {
    const [to, span] = this.#end === undefined ? [] : [Math.round(this.#end), Math.round(this.#span)];
    const view = {
      ...(this.#chosen && linkTo(this.#chosen)),
      stall: this.#stallAt,
      to,
      span,
      by: this.#group,
    };
    writeAddress({ ...choiceIn(readAddress()), ...view }, isNewView);
    this.#draw();
  }

  /** @param {Lane | undefined} lane @param {Stall | undefined} stall @param {boolean} isNewView */
  #choose(lane, stall, isNewView) {
    this.#end ??= this.#now;
    [this.#chosen, this.#stallAt] = [lane, stall?.at_ms];
    this.#remember(isNewView);
    this.#reveal();
  }

  #reveal() {
    const top = this.#shown.indexOf(/** @type {Lane} */ (this.#chosen)) * ROW;
    const { scrollTop, clientHeight } = this.#lanes;
    if (top >= 0 && (top < scrollTop || top + 2 * ROW > scrollTop + clientHeight))
      this.#lanes.scrollTop = top - clientHeight / 2;
    this.#drawRows();
    this.list.reveal();
  }

  /** @returns {import("./lanes.js").Choice} */
  #choice() {
    const lane = this.#chosen;
    const stall = lane?.stalls.find(({ at_ms: at }) => at === this.#stallAt);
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
    return this.#all
      .filter((lane) => lane.id === id && lane.start <= by && lane.keys.side === this.#chosen?.keys.side)
      .pop();
  }

  /** @param {Element} target */
  #click(target) {
    const lane = this.#shown[Number(target.closest("[data-row]")?.getAttribute("data-row") ?? NaN)];
    this.#choose(lane, lane?.stalls[Number(target.getAttribute("data-stall") ?? NaN)], true);
  }

  /** @param {KeyboardEvent} event */
  #key(event) {
    const { lane, culprit } = this.#choice();
    /** @param {number} step */
    const move = (step) => {
      // The culprit's lane is out of its place, so it is passed over.
      const lanes = this.#inWindow();
      const next = lanes[lane ? lanes.indexOf(lane) + step : 0];
      if (next) this.#choose(next, longestStall(next), false);
    };
    const action = {
      ArrowUp: () => move(-1),
      ArrowDown: () => move(1),
      ArrowLeft: () => this.#pan(-0.25),
      ArrowRight: () => this.#pan(0.25),
      Enter: () => culprit && follow(linkTo(culprit)),
    }[event.key];
    if (action) event.preventDefault();
    action?.();
  }

  /** @param {number} share */
  #pan(share) {
    this.#end = (this.#end ?? this.#now) + share * this.#span;
    this.#remember(false);
  }

  /** @param {number} factor */
  #zoom(factor) {
    const span = Math.max(200, Math.min(this.#span * factor, 3e9));
    if (this.#end !== undefined) this.#end += (span - this.#span) / 2;
    this.#span = span;
    this.#remember(false);
    this.#reveal();
  }

  /** @returns {import("./lanes.js").View} */
  #view() {
    const to = this.#end ?? this.#now;
    return { from: to - this.#span, to, width: this.#lanes.clientWidth, group: this.#group };
  }

  /** @returns {Lane[]} */
  #inWindow() {
    const [{ from, to }, group] = [this.#view(), this.#group];
    const lanes = this.#all.filter(
      (lane) =>
        lane.start <= to &&
        lane.start + lane.duration_ms >= from &&
        lane.keys.side === this.#chosen?.keys.side,
    );
    return group ? lanes.sort((a, b) => groupOf(a, group).localeCompare(groupOf(b, group))) : lanes;
  }

  #draw() {
    const [{ lane, culprit }, address] = [this.#choice(), readAddress()];
    // Hundreds of lanes can lie between a stalled request and its culprit, so the culprit is drawn just below it.
    this.#shown = this.#inWindow().flatMap((it) =>
      it === culprit ? [] : it === lane && culprit ? [lane, culprit] : [it],
    );
    const choice = choiceIn(address);
    this.list.draw(
      choice,
      Object.keys(choice).length > 0 ? choose(this.#all, choice) : undefined,
      lane,
      this.#holding,
    );
    const untold = address.request
      ? [
          html("p", {}, `This page does not hold ${address.request}.`),
          ...(this.#holding.limit ? [beyondThePage(this.#holding, address)] : []),
        ]
      : [html("p", { class: "dim" }, HINT)];
    patch(this.#story, lane ? story(lane, (id) => this.#culprit(id, lane.start + lane.duration_ms)) : untold);
    this.#held.hidden = !this.isLive || this.#end === undefined;
    this.#drawRows();
    if (
      this.#end === undefined &&
      !this.#lanes.matches(":hover, :focus") &&
      this.#lanes.scrollTop === this.#followedTo
    ) {
      this.#lanes.scrollTop = this.#lanes.scrollHeight;
      this.#followedTo = this.#lanes.scrollTop;
    }
    patch(this.#clock, [drawClock(this.#view())]);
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
