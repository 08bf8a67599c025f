// @ts-check
// The live page's first screen: are users being served, and if not, why?

import { html, tile } from "./dom.js";
import { CAUSES, amount, clock, duration, inputSize, owner, percent } from "./format.js";

const RECENT_MS = 60_000;

/** The worst first, each as a word for the status and a sentence. @param {Overview} data @returns {[string, string][]} */
export function problems(data) {
  const { ended = 0, failed = 0, gave_up: gaveUp = 0, stalled = 0 } = data.points.at(-1) ?? {};
  /** @type {[unknown, string, string][]} */
  const checks = [
    [data.draining, "Draining", "tokenclock is draining: it finishes open requests, and will then exit."],
    [
      data.upstream_problem,
      "Upstream unreachable",
      `The model server cannot take requests: ${data.upstream_problem}.`,
    ],
    [failed > 0.05 * ended, "Failing", `${failed} of ${ended} requests failed in the last ten seconds.`],
    [
      stalled > 0,
      "Stalled",
      `${stalled} open ${stalled === 1 ? "request has" : "requests have"} been silent for too long.`,
    ],
    [
      gaveUp > 0.2 * ended,
      "Users are giving up",
      `${gaveUp} of ${ended} requests left before their first token in the last ten seconds.`,
    ],
  ];
  return checks.filter(([applies]) => applies).map(([, word, sentence]) => [word, sentence]);
}

/** @param {Overview} data @param {boolean} hasRestarted @returns {HTMLElement[]} */
export function notices(data, hasRestarted) {
  const lines = problems(data).map(([, sentence]) => html("p", { class: "bad" }, sentence));
  if (hasRestarted && data.now - data.since < 300)
    lines.push(
      html("p", {}, `tokenclock restarted at ${clock(data.since * 1e3)} UTC. Earlier figures are gone.`),
    );
  if (!data.measuring)
    return [...lines, html("p", {}, "Measuring is off. Traffic is forwarded, and nothing will show here.")];
  if (Object.keys(data.outcomes).length + data.oldest.length > 0) return lines;
  const address = `${data.is_tls ? "https" : "http"}://${data.listen.replace(/^(0\.0\.0\.0|\[::\])/, location.hostname)}`;
  const other =
    data.other_traffic > 0
      ? ` ${amount(data.other_traffic)} forwarded so far held no generation; to measure another path, name it under [routes].`
      : "";
  const body = '{"model":"MODEL","stream":true,"messages":[{"role":"user","content":"Hello"}]}';
  const curl = html(
    "code",
    {},
    `curl -N ${address}/v1/chat/completions -H 'content-type: application/json' -d '${body}'`,
  );
  return [...lines, html("p", {}, `No requests yet.${other} Point a client at ${address}, or try:`, curl)];
}

/** @param {Overview} data @returns {HTMLElement} */
function mainCause(data) {
  const recent = data.points.filter((point) => (data.now - point.time) * 1e3 < RECENT_MS);
  /** @param {(point: Point) => number} read @returns {number} */
  const mean = (read) => recent.reduce((sum, point) => sum + read(point), 0) / recent.length;
  const stalls = Object.entries(CAUSES).map(([cause, name]) => ({
    name,
    lost: mean((point) => point.stalled_per_second[/** @type {Cause} */ (cause)]),
  }));
  const [most] = [{ name: "the queue", lost: mean((point) => point.queued_per_second) }, ...stalls].sort(
    (a, b) => b.lost - a.lost,
  );
  // Every request waits for the end of a step, which is no queue to speak of.
  const matters =
    most.lost >
    0.02 *
      Math.max(
        1,
        mean((point) => point.in_flight),
      );
  if (!data.explains) return tile("Main cause of waiting", "–", "explaining is off");
  return tile(
    "Main cause of waiting",
    matters ? most.name : "none",
    matters ? `${duration(most.lost * 1e3)} lost each second, last minute` : "last minute",
  );
}

/** @param {Overview} data @param {Lane[]} lanes @returns {HTMLElement[]} */
export function tiles(data, lanes) {
  const point = data.points.at(-1);
  if (!point || Object.keys(data.outcomes).length + data.oldest.length === 0) return [];
  const culprits = lanes.filter(
    (lane) => lane.stalled_others_ms > 0 && data.now * 1e3 - lane.start - lane.duration_ms < RECENT_MS,
  );
  const [culprit] = culprits.sort((a, b) => b.stalled_others_ms - a.stalled_others_ms);
  const name = culprit && (owner(culprit.labels) === "–" ? culprit.id : owner(culprit.labels));
  return [
    tile(
      "Errors",
      point.ended > 0 ? percent(point.failed / point.ended) : "–",
      `${point.failed} of ${point.ended}, last ten seconds`,
      point.failed > 0.05 * point.ended,
    ),
    tile(
      "First token, p99",
      duration(point.ttft_ms?.[2]),
      `${point.waiting} waiting, ${point.gave_up} gave up`,
    ),
    tile("Stalled now", amount(point.stalled), `of ${amount(point.in_flight)} in flight`, point.stalled > 0),
    mainCause(data),
    tile(
      "Top culprit",
      name ?? "none",
      culprit
        ? `a prompt of ${inputSize(culprit)} stalled others for ${duration(culprit.stalled_others_ms)}`
        : "last minute",
    ),
  ];
}
