// @ts-check
// One request's story, as tokenclock tells it, with links to the requests that it names.

import { linkTo } from "./choice.js";
import { html, linked } from "./dom.js";
import { barWithLegend, ledgerBar } from "./shares.js";

/** @type {Record<string, string>} */
const HOPS = {
  between: "between hops",
  failed_try: "a failed try",
  prefill: "prefill",
  engine: "the engine",
};

/** @param {Lane} lane @param {(id: string) => Lane | undefined} culpritNamed @returns {HTMLElement[]} */
export function story(lane, culpritNamed) {
  /** @param {string | {request: string}} piece @returns {(Node | string)[]} */
  const show = (piece) => {
    if (typeof piece === "string") return [piece];
    const culprit = culpritNamed(piece.request);
    const link = culprit ? linkTo(culprit) : { request: piece.request };
    return [linked(link, piece.request), culprit?.about ? ` (${culprit.about})` : ""];
  };
  const [opening, ...told] = lane.story.map((sentence) => html("p", {}, ...sentence.flatMap(show)));
  const hops = lane.hops.map(([role, instance, ms]) => ({
    paint: `hop-${role}`,
    words: HOPS[role] + (instance ? ` on ${instance}` : ""),
    ms,
  }));
  const { session } = lane.keys;
  const turns = session
    ? [html("p", {}, linked({ session, ...linkTo(lane) }, "All turns of its session"))]
    : [];
  return [opening, ...barWithLegend(hops), ...ledgerBar(lane.amounts), ...told, ...turns];
}
