// @ts-check
// Numbers, times and names as people read them.

/** The ledger's parts, in the order of its bar. @type {Record<string, string>} */
export const PARTS = {
  upload: "upload",
  proxy: "proxy",
  load: "model load",
  own_prefill: "own prefill",
  own_decode: "own decoding",
  queue: "queue",
  others_prefill: "others' prefill",
  others_decode: "others' decoding",
  put_aside: "put aside",
  pause: "engine pause",
  unknown: "unknown",
};

/** The part that a stall counts in. @type {Record<Cause, string>} */
export const PART_OF = { prefill: "others_prefill", pause: "pause", alone: "put_aside", unknown: "unknown" };

/** @param {number} value @returns {string} */
export const amount = (value) =>
  value.toLocaleString("en", value < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });

/** @param {number | null | undefined} ms @returns {string} */
export const duration = (ms) =>
  ms === null || ms === undefined ? "–" : ms < 1000 ? `${amount(ms)} ms` : `${amount(ms / 1000)} s`;

/** @param {number} share @returns {string} */
export const percent = (share) => `${amount(share * 100)}%`;

/** In UTC, as the request log is. @param {number} ms @param {number} decimals @returns {string} */
export const clock = (ms, decimals = 0) =>
  new Date(ms).toISOString().slice(11, decimals > 0 ? 20 + decimals : 19);

/** @param {number} ms @returns {string} */
export const dateAndClock = (ms) => `${new Date(ms).toISOString().slice(0, 10)} ${clock(ms)} UTC`;

/**
 * Round instants between two others, at most `most` of them.
 * @param {number} from
 * @param {number} to
 * @param {number} most
 * @returns {number[]}
 */
export function clockTicks(from, to, most) {
  const seconds = [0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600, 10_800, 21_600, 86_400];
  const step =
    1000 *
    (seconds.find((size) => size * 1000 * most >= to - from) ??
      86_400 * Math.ceil((to - from) / 86_400_000 / most));
  const first = Math.ceil(from / step);
  return Array.from({ length: Math.floor(to / step) - first + 1 }, (_, count) => (first + count) * step);
}
