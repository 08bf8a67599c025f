// @ts-check
// Shows the section of the runbook that the address names.

import { readAddress } from "./address.js";
import { byId, html } from "./dom.js";

/** @param {Record<string, string>} sections Our own HTML, by heading. */
export function offerRunbook(sections) {
  const root = html("section", { id: "runbook", hidden: "" });
  byId("notice").after(root);
  const show = () => {
    const { runbook: heading = "" } = readAddress();
    root.hidden = !Object.hasOwn(sections, heading);
    if (root.hidden) return;
    const body = Object.assign(html("div", {}), { innerHTML: sections[heading] });
    root.replaceChildren(html("h2", {}, `Runbook: ${heading}`), body);
    root.scrollIntoView({ block: "nearest" });
  };
  addEventListener("hashchange", show);
  show();
}
