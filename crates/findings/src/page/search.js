// @ts-check
// Finds requests and sessions by any part of their ids.

import { readAddress, writeAddress } from "./address.js";
import { html, patch, requestLink } from "./dom.js";
import { dateAndClock, duration } from "./format.js";

const MOST_MATCHES = 30;

/** @param {string} files @param {string} id @returns {HTMLElement} */
export function notHeld(files, id) {
  const word = /^[\w.:/-]+$/.test(id) ? id : `'${id.replaceAll("'", "'\\''")}'`;
  const command = html("code", {}, `tokenclock report ${files} --request ${word}`);
  return html("p", {}, `This page does not hold ${id}. For a session, write --session in this:`, command);
}

export class Search {
  #input = /** @type {HTMLInputElement} */ (
    html("input", {
      type: "search",
      placeholder: "Find a request or a session",
      "aria-label": "Find a request or a session",
    })
  );
  #matches = html("div", { class: "matches", "aria-live": "polite" });

  /** @param {HTMLElement} root @param {string} files @param {() => Lane[]} lanes */
  constructor(root, files, lanes) {
    this.files = files;
    this.lanes = lanes;
    root.append(this.#input, this.#matches);
    this.#input.addEventListener("input", () => this.#find(this.#input.value));
    this.#input.addEventListener(
      "keydown",
      ({ key }) => key === "Enter" && this.#matches.querySelector("button")?.click(),
    );
    addEventListener("click", ({ target }) => {
      if (target instanceof HTMLElement && target.dataset.find) this.#find(target.dataset.find);
    });
  }

  /** @param {string} text */
  #find(text) {
    writeAddress({ find: text });
    this.draw();
  }

  draw() {
    const text = readAddress().find ?? "";
    if (this.#input.value !== text) this.#input.value = text;
    const wanted = text.trim().toLowerCase();
    if (!wanted) return patch(this.#matches, []);
    const found = this.lanes()
      .filter(({ id, session }) => [id, session].some((name) => name?.toLowerCase().includes(wanted)))
      .sort((a, b) => Number(b.id === text.trim()) - Number(a.id === text.trim()));
    const rows = found
      .slice(0, MOST_MATCHES)
      .map((lane) =>
        html(
          "p",
          {},
          requestLink(lane.id, lane.start),
          ` ${dateAndClock(lane.start)}, ${lane.about}, ${duration(lane.duration_ms)}`,
        ),
      );
    if (found.length > MOST_MATCHES)
      rows.push(html("p", { class: "dim" }, `${found.length - MOST_MATCHES} more match.`));
    patch(this.#matches, found.length > 0 ? rows : [notHeld(this.files, text.trim())]);
  }
}
