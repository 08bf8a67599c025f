// @ts-check
// Numbers, times and names as people read them.

/** @type {Record<Cause, string>} */
export const CAUSES = {
  prefill: "others' prefill",
  pause: "engine pause",
  alone: "put aside",
  unknown: "unexplained stall",
};

/** @param {string} outcome @returns {boolean} */
export const isFailure = (outcome) => !["ok", "cancelled", "rejected", "unknown"].includes(outcome);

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

/** @param {Record<string, string>} labels @returns {string} */
export const owner = (labels) => Object.values(labels).join(", ") || "–";

/** @param {{input_tokens: number | null, request_bytes: number | null}} request @returns {string} */
export const inputSize = ({ input_tokens: tokens, request_bytes: bytes }) =>
  tokens ? `${amount(tokens)} tokens` : bytes ? `${amount(bytes / 1000)} kB` : "size unknown";

/** Round instants between two others, at most `most` of them. @param {number} from @param {number} to @param {number} most @returns {number[]} */
export function clockTicks(from, to, most) {
  const seconds = [0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600, 10_800, 21_600, 86_400];
  const step =
    1000 *
    (seconds.find((size) => size * 1000 * most >= to - from) ??
      86_400 * Math.ceil((to - from) / 86_400_000 / most));
  const first = Math.ceil(from / step);
  return Array.from({ length: Math.floor(to / step) - first + 1 }, (_, count) => (first + count) * step);
}
