// Keeps the admin token across a reload of this tab.
//
// The origin's pages share this host and can read its sessionStorage, and signing out cannot clear the state of
// earlier history entries. So the token is split: a random pad in sessionStorage, and the token XOR the pad in
// `history.state`. Neither part reveals it.

const PAD_KEY = "bawaba-console-pad";

/** @type {number[] | null} */
let maskedToken = null;

/** @type {(bytes: Iterable<number>, pad: number[]) => number[]} */
const applyPad = (bytes, pad) => [...bytes].map((byte, index) => byte ^ pad[index]);

/** Call after each navigation, since a new history entry has no state. */
export function copyTokenToHistory() {
  history.replaceState(maskedToken, "");
}

/** @param {string} token empty to sign out */
export function saveToken(token) {
  const bytes = new TextEncoder().encode(token);
  const pad = [...crypto.getRandomValues(new Uint8Array(bytes.length))];
  try {
    if (token) sessionStorage.setItem(PAD_KEY, JSON.stringify(pad));
    else sessionStorage.removeItem(PAD_KEY);
    maskedToken = token ? applyPad(bytes, pad) : null;
  } catch {
    // Storage is disabled, so a reload asks for the token again.
  }
  copyTokenToHistory();
}

/** Returns "" if there is none. */
export function loadToken() {
  try {
    const pad = JSON.parse(sessionStorage.getItem(PAD_KEY) ?? "[]");
    if (history.state?.length !== pad.length) return "";
    maskedToken = history.state;
    return String.fromCharCode(...applyPad(history.state, pad));
  } catch {
    return "";
  }
}
