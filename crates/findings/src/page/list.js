// @ts-check
// The search box, and the list of the requests that the address chooses.

import { follow, fragment, writeAddress } from "./address.js";
import { AMOUNTS, amountOf, describe, formatAmount, linkTo } from "./choice.js";
import { html, linked, patch } from "./dom.js";
import { amount, clock, duration } from "./format.js";

const MOST_ROWS = 100;
const PROMPT = "Find an id, session, tenant, model or replica";

/**
 * Where the page's requests come from. `limit` says which it holds, unless that is all, and `command` reads their log.
 * @typedef {{limit: string, command: string | null}} Holding
 */

/** @param {string} word @returns {string} */
const quoted = (word) => (/^[\w.:/=-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

/**
 * The flags of `report` that choose the same requests, as far as it has any. One of them is the `example`.
 * @param {Link} link @param {Lane | undefined} example @returns {string[]}
 */
function flagsFor(link, example) {
  const keys = { ...example?.keys };
  const text = link.find?.trim().toLowerCase();
  const foundBy = ["session", "tenant", "model", "instance", "engine"].find(
    (key) => text && keys[key]?.toLowerCase().includes(text),
  );
  const isId = text && (!foundBy || example?.id?.toLowerCase() === text);
  if (link.request ?? isId) return ["--request", link.request ?? example?.id ?? link.find];
  const wanted = foundBy ? { [foundBy]: keys[foundBy] } : link;
  if (wanted.session) return ["--session", wanted.session];
  const labels = Object.entries(keys).filter(([key]) => wanted.tenant && key.startsWith("label."));
  const conditions = [...Object.entries(wanted), ...labels]
    .filter(([key, value]) => /^(model|instance|engine|outcome|label\..*)$/.test(key) && value !== "*")
    .map(([key, value]) => `${key.replace("label.", "")}=${value}`);
  if (wanted.failed || wanted.gave_up) conditions.push("outcome!=ok");
  const times = ["since", "until"].filter((end) => Math.abs(Number(link[end])) < 8e15);
  return [
    ...times.flatMap((end) => [`--${end}`, new Date(Number(link[end])).toISOString()]),
    ...conditions.flatMap((condition) => ["--where", condition]),
  ];
}

/** Says how to get what the page lacks. @param {Holding} holding @param {Link} link @param {Lane | undefined} example @returns {HTMLElement} */
export function beyondThePage({ limit, command }, link, example = undefined) {
  const flags = flagsFor(link, example);
  if (!command)
    return html(
      "p",
      { class: "dim" },
      `${limit} No request log is kept; `,
      html("code", {}, "--request-log"),
      " keeps one.",
    );
  const how = command.endsWith(" -") ? "Pipe the request log into this:" : "The request log has them all:";
  return html(
    "p",
    { class: "dim" },
    `${limit} ${how} `,
    html("code", {}, [command, ...flags.map(quoted)].join(" ")),
  );
}

export class List {
  #input = /** @type {HTMLInputElement} */ (
    html("input", { type: "search", placeholder: PROMPT, "aria-label": PROMPT })
  );
  #heading = html("p", { class: "choice", "aria-live": "polite" });
  #matches = html("div", { class: "matches" });
  /** @type {Link | undefined} */
  #first;

  /** @param {HTMLElement} root @param {() => void} redraw */
  constructor(root, redraw) {
    root.append(this.#input, this.#heading, this.#matches);
    let isTyping = false;
    addEventListener("hashchange", () => (isTyping = false));
    this.#input.addEventListener("input", () => {
      writeAddress({ find: this.#input.value || undefined }, !isTyping);
      isTyping = true;
      redraw();
    });
    this.#input.addEventListener(
      "keydown",
      ({ key }) => key === "Enter" && this.#first && follow(this.#first),
    );
  }

  /** @param {Link} choice @param {Lane[] | undefined} lanes @param {Lane | undefined} chosen @param {Holding} holding */
  draw(choice, lanes, chosen, holding) {
    if (this.#input.value !== (choice.find ?? "")) this.#input.value = choice.find ?? "";
    this.#first = lanes?.[0] && { ...choice, ...linkTo(lanes[0]) };
    if (!lanes) return [this.#heading, this.#matches].forEach((part) => patch(part, []));
    const count = `${amount(lanes.length)} request${lanes.length === 1 ? "" : "s"}${holding.limit ? " in this page" : ""}`;
    const words = describe(choice);
    patch(this.#heading, [
      html("strong", {}, count),
      html("span", {}, words ? `: ${words}. ` : ". ", html("a", { href: fragment({}) }, "Clear")),
    ]);
    const row = (/** @type {Lane} */ lane) => {
      const { outcome = "open", miss, session, hung } = lane.keys;
      const marks = [hung ? "hung" : outcome !== "ok" && outcome, miss && `cache miss: ${miss}`].filter(
        Boolean,
      );
      const turn =
        session &&
        (miss || choice.session) &&
        `${lane.turn ? `turn ${lane.turn} of ` : ""}session ${session}`;
      const size = AMOUNTS[choice.most]
        ? `${AMOUNTS[choice.most]} ${formatAmount(amountOf(lane, choice), choice.most)}`
        : duration(lane.duration_ms);
      return html(
        "p",
        { class: lane === chosen ? "chosen" : "" },
        linked({ ...choice, ...linkTo(lane) }, lane.id ?? "–"),
        " ",
        html("strong", { class: "bad" }, marks.map((mark) => `${mark} `).join("")),
        [size, clock(lane.start), turn, lane.about].filter(Boolean).join(", "),
      );
    };
    const rest =
      lanes.length > MOST_ROWS
        ? [html("p", { class: "dim" }, `${amount(lanes.length - MOST_ROWS)} more are not listed.`)]
        : [];
    const beyond = holding.limit && !choice.side ? [beyondThePage(holding, choice, lanes[0])] : [];
    if (choice.unmeasured && lanes.length === 0)
      beyond.push(
        html("p", { class: "dim" }, "A reply whose request could not be read is counted, but has no record."),
      );
    patch(this.#matches, [...lanes.slice(0, MOST_ROWS).map(row), ...rest, ...beyond]);
  }

  /** Scrolls the list to the chosen request. */
  reveal() {
    const row = this.#matches.querySelector(".chosen");
    const top = row instanceof HTMLElement ? row.offsetTop : 0;
    const { scrollTop, clientHeight } = this.#matches;
    if (top < scrollTop || top + 20 > scrollTop + clientHeight)
      this.#matches.scrollTop = top - clientHeight / 3;
  }
}
