// @ts-check
// One request's story, as tokenclock tells it, with links to the requests that it names.

import { html, requestLink } from "./dom.js";
import { ledgerBar } from "./shares.js";

/** @param {Lane} lane @param {(id: string) => Lane | undefined} culpritNamed @returns {HTMLElement[]} */
export function story(lane, culpritNamed) {
  /** @param {string | {request: string}} piece @returns {(Node | string)[]} */
  const show = (piece) => {
    if (typeof piece === "string") return [piece];
    const culprit = culpritNamed(piece.request);
    return [requestLink(piece.request, culprit?.start), culprit?.about ? ` (${culprit.about})` : ""];
  };
  const told = lane.story.map((sentence) => html("p", {}, ...sentence.flatMap(show)));
  const turns = lane.session
    ? [
        html(
          "button",
          { type: "button", class: "link", "data-find": lane.session },
          "All turns of its session",
        ),
      ]
    : [];
  return [...(lane.time_ms ? ledgerBar(lane.time_ms) : []), ...told, ...turns];
}
