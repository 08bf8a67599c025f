// @ts-check
// The view's state lives in the URL's fragment, so that any view can be shared, opened again and gone back to.

/** @returns {Link} */
export const readAddress = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** An undefined value removes its key. @param {Record<string, string | number | undefined>} link @returns {string} */
export const fragment = (link) =>
  `#${new URLSearchParams(Object.entries(link).flatMap(([key, value]) => (value === undefined ? [] : [[key, String(value)]])))}`;

/**
 * Changes the address without a jump. Only if it `isNewView` does Back return to the view before.
 * @param {Record<string, string | number | undefined>} link
 * @param {boolean} isNewView
 */
export function writeAddress(link, isNewView) {
  if (isNewView) history.pushState(null, "", fragment(link));
  else history.replaceState(null, "", fragment(link));
}

/** Follows a link, even to the view that is open already. @param {Link} link */
export function follow(link) {
  writeAddress(link, fragment(link) !== location.hash);
  dispatchEvent(new HashChangeEvent("hashchange"));
}

addEventListener("click", ({ target }) => {
  const isSameView = target instanceof Element && target.closest("a")?.getAttribute("href") === location.hash;
  if (isSameView) dispatchEvent(new HashChangeEvent("hashchange"));
});
