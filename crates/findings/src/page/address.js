// @ts-check
// The view's state lives in the URL's fragment, so that any view can be shared and opened again.

/** @returns {Record<string, string | undefined>} */
export const readAddress = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** An undefined value removes its key. @param {Record<string, string | number | undefined>} changes */
export function writeAddress(changes) {
  const state = new URLSearchParams(location.hash.slice(1));
  for (const [key, value] of Object.entries(changes))
    if (value === undefined || value === "") state.delete(key);
    else state.set(key, String(value));
  history.replaceState(null, "", `#${state}`);
}
