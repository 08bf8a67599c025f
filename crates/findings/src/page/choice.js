// @ts-check
// The one way to choose requests: which of them a link leads to, and in what order.
//
// A link gives values of a request's keys, such as `tenant` or `miss`, and these:
//   find           text in its id, session, tenant, model or replica
//   since, until   a span of time, in milliseconds since 1970
//   when           which of its moments lies in that span: start (the default), first (token), end, or any
//   most           the amount to order by, or `trouble`
//   near           keeps the amounts near this one, for a point of a distribution

import { PARTS, amount, clock, dateAndClock, duration } from "./format.js";

/** These choose one request and a view of the timeline, and leave the list as it is. */
const VIEW = ["request", "start", "stall", "to", "span", "by", "runbook"];
const NO_KEYS = [...VIEW, "find", "since", "until", "when", "most", "near"];
/** Half the width of a distribution's band, as a power of ten. */
const HALF_BAND = 0.043;
/** @type {Record<string, string>} */
export const AMOUNTS = {
  ...PARTS,
  ttft: "TTFT",
  tpot: "TPOT",
  gap: "gap",
  stall: "longest stall",
  duration: "duration",
  lost: "lost time",
  waited: "wait",
  caused: "delay caused",
  work: "engine work",
  missed: "extra prefill",
  held: "time between hops",
  input: "input tokens",
  output: "output tokens",
};
/** @type {Record<string, string>} */
const KEYS = { instance: "replica", miss: "cache miss", queue_for: "queued for", gave_up: "gave up" };

/** @param {Lane} lane @returns {Link} */
export const linkTo = (lane) => ({
  request: lane.id ?? "",
  start: String(lane.start),
  ...(lane.keys.side && { side: lane.keys.side }),
});

/** @param {Link} address @returns {Link} */
export const choiceIn = (address) => {
  const choice = Object.fromEntries(Object.entries(address).filter(([key]) => !VIEW.includes(key)));
  // The side of a comparison only says which log a request is from.
  return Object.keys(choice).some((key) => key !== "side") ? choice : {};
};

/** @param {Link} link @returns {[string, string][]} */
const keysIn = (link) => Object.entries(link).filter(([key]) => !NO_KEYS.includes(key));

/** @param {Link} link @returns {number[]} */
const spanOf = (link) => [Number(link.since ?? -Infinity), Number(link.until ?? Infinity)];

/** The longest of those that ended in the link's span. @param {Lane} lane @param {Link} link @returns {Stall | undefined} */
export function longestStall(lane, link = {}) {
  const [since, until] = link.when === "any" ? spanOf(link) : spanOf({});
  const isWithin = (/** @type {number} */ at) => at >= since && at <= until;
  return lane.stalls.filter((it) => isWithin(lane.start + it.at_ms + it.ms)).sort((a, b) => b.ms - a.ms)[0];
}

/** @param {Lane} lane @param {Link} link @returns {number | undefined} */
export function amountOf(lane, link) {
  const { amounts } = lane;
  if (link.most === "trouble") return lane.duration_ms;
  if (link.most === "stall") return longestStall(lane)?.ms ?? amounts.gap;
  if (link.most !== "gap") return amounts[link.most];
  // A long stream's stall counts only in the span in which it came. Otherwise its gaps were its usual ones.
  const usual = link.when === "any" && lane.stalls.length > 0 ? amounts.tpot : amounts.gap;
  // A stall can be several gaps in a row.
  return (
    Math.max(Math.min(longestStall(lane, link)?.ms ?? 0, amounts.gap ?? Infinity), usual ?? 0) || undefined
  );
}

/** @param {Lane} lane @param {Link} link @returns {boolean} */
function isInSpan(lane, link) {
  const [since, until] = spanOf(link);
  const [first, end] = [lane.start + (lane.first_token_ms ?? NaN), lane.start + lane.duration_ms];
  if (link.when === "any") return lane.start < until && end >= since;
  const at = link.when === "first" ? first : link.when === "end" ? end : lane.start;
  return at >= since && at < until;
}

/** A whole name is not taken for a part of longer ones. @param {Lane[]} lanes @param {string} text @returns {Lane[]} */
function found(lanes, text) {
  const wanted = text.trim().toLowerCase();
  /** @param {(name: string) => boolean} fits */
  const having = (fits) =>
    lanes.filter(({ id, keys }) =>
      [id, keys.session, keys.tenant, keys.model, keys.instance, keys.engine].some(
        (name) => name && fits(name.toLowerCase()),
      ),
    );
  const exact = having((name) => name === wanted);
  return exact.length > 0 ? exact : having((name) => name.includes(wanted));
}

/** @param {Lane[]} lanes In the order of their starts. @param {Link} link @returns {Lane[]} */
export function choose(lanes, link) {
  const keys = keysIn(link);
  const chosen = (link.find ? found(lanes, link.find) : lanes).filter(
    (lane) =>
      lane.keys.side === link.side &&
      isInSpan(lane, link) &&
      keys.every(([key, value]) =>
        value === "*" ? key in lane.keys : (lane.keys[key] ?? "unknown") === value,
      ),
  );
  if (!link.most) return chosen;
  const isWrong = (/** @type {Lane} */ lane) =>
    link.most === "trouble" && (lane.keys.outcome ?? "ok") !== "ok";
  const ranked = chosen.map((lane) => ({
    lane,
    size: amountOf(lane, link) ?? 0,
    first: Number(isWrong(lane)),
  }));
  return ranked
    .filter(({ size }) =>
      link.near ? Math.abs(Math.log10(size / Number(link.near))) < HALF_BAND : size > 0 || keys.length > 0,
    )
    .sort((a, b) => b.first - a.first || b.size - a.size)
    .map(({ lane }) => lane);
}

/** @param {number | undefined} value @param {string} most @returns {string} */
export const formatAmount = (value, most) =>
  value !== undefined && ["input", "output"].includes(most) ? amount(value) : duration(value);

/** @param {Link} link @returns {string} */
export function describe(link) {
  const [since, until] = spanOf(link).map((ms) => (Math.abs(ms) < 8e15 ? ms : undefined));
  const event = { first: "first token", end: "ended", any: "open" }[link.when] ?? "started";
  const end = until === undefined ? "" : ` until ${since === undefined ? dateAndClock(until) : clock(until)}`;
  const key = (/** @type {string[]} */ [name, value]) =>
    `${KEYS[name] ?? name.replace("label.", "")}${["yes", "*"].includes(value) ? "" : ` ${value || "(none)"}`}`;
  const words = [
    link.find && `matching “${link.find}”`,
    ...keysIn(link)
      .filter(([name, value]) => name !== "outcome" || value !== "*")
      .map(key),
    (since ?? until) !== undefined &&
      `${event}${since === undefined ? "" : ` from ${dateAndClock(since)}`}${end}`,
    link.near
      ? `${AMOUNTS[link.most]} near ${duration(Number(link.near))}`
      : AMOUNTS[link.most] && `ordered by ${AMOUNTS[link.most]}`,
  ];
  return words.filter(Boolean).join(", ");
}
