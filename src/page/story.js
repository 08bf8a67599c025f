// @ts-check
// One request's waits, in sentences.

import { html, requestLink } from "./dom.js";
import { clock, duration, inputSize, owner } from "./format.js";

/** @type {Record<Cause, string>} */
const WITHOUT_CULPRIT = {
  prefill: "during another request's prefill",
  pause: "while the whole engine paused",
  alone: "while others flowed: it was preempted, or its output was held back",
  unknown: "for a reason that the wire does not show",
};

/** @param {Lane} lane @returns {string} */
const about = (lane) =>
  [owner(lane.labels), lane.model, inputSize(lane)].filter((part) => part && part !== "–").join(", ");

/** @param {Lane} lane @returns {string} */
function wait(lane) {
  if (!lane.stream)
    return `It ${lane.outcome ? "took" : "has taken"} ${duration(lane.duration_ms)}, and is not streamed.`;
  const { parts } = lane;
  const split =
    typeof parts?.queue_ms === "number"
      ? `: ${duration(parts.queue_ms)} in the queue and ${duration(parts.prefill_ms)} in prefill`
      : "";
  if (lane.first_token_ms !== null)
    return `Its first token came after ${duration(lane.first_token_ms)}${split}.`;
  return `It ${lane.outcome ? "waited" : "has waited"} ${duration(lane.duration_ms)} without a token${split}.`;
}

/** @param {Lane} lane @param {Stall | undefined} chosen @param {(stall: Stall) => Lane | undefined} culpritOf @returns {HTMLElement[]} */
export function story(lane, chosen, culpritOf) {
  const ending = lane.outcome ? `ended as ${lane.outcome}` : "is open";
  const lines = [
    html(
      "p",
      {},
      html("strong", {}, lane.id ?? "A request"),
      ` (${about(lane)}) began at ${clock(lane.start, 1)} UTC and ${ending}. ${wait(lane)}`,
    ),
  ];
  for (const stall of chosen ? [chosen] : [...lane.stalls].sort((a, b) => b.ms - a.ms).slice(0, 3)) {
    const culprit = culpritOf(stall);
    const reason =
      stall.by === null
        ? [WITHOUT_CULPRIT[stall.cause]]
        : ["while ", requestLink(stall.by), `${culprit ? ` (${about(culprit)})` : ""} was in prefill`];
    lines.push(html("p", {}, `It stood still for ${duration(stall.ms)} `, ...reason, "."));
  }
  if (lane.stalled_others_ms > 0)
    lines.push(
      html("p", {}, `Its prefill stalled other streams for ${duration(lane.stalled_others_ms)} in all.`),
    );
  return lines;
}
