// Sign-in through the OpenID Connect provider. It yields a session token, which the console uses like an API key.

import { getApiKey, storeApiKey } from "./api.js";
import { renderForm } from "./components/async-state.js";
import { h, setChildren } from "./dom.js";

const SESSION_TOKEN_PREFIX = "ems_";
const ATTEMPT_STORAGE_KEY = "earmark-sign-in-attempt";
// In localStorage, so that the next person at a shared computer is not signed in by the provider's own session.
const SIGNED_OUT_STORAGE_KEY = "earmark-signed-out";

export const hasStaffSession = () => Boolean(getApiKey()?.startsWith(SESSION_TOKEN_PREFIX));

async function sendAuthRequest(method, path, { json, token } = {}) {
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const options = { method, headers, body: JSON.stringify(json) };
  const response = await fetch(new URL(`auth/${path}`, document.baseURI), options).catch(() => {
    throw new Error("Earmark cannot be reached. Check that it is running, then try again.");
  });
  const body = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(body.detail ?? `The request failed with status ${response.status}.`);
  return body;
}

async function beginStaffSignIn() {
  const json = { reauthenticate: localStorage.getItem(SIGNED_OUT_STORAGE_KEY) !== null };
  const { authorization_url: authorizationUrl, attempt } = await sendAuthRequest("POST", "attempts", { json });
  sessionStorage.setItem(ATTEMPT_STORAGE_KEY, JSON.stringify({ attempt, hash: location.hash }));
  location.assign(authorizationUrl);
}

/** Returns an element that receives the sign-in button if a provider is configured, and otherwise stays hidden. */
export function renderStaffSignIn() {
  const node = h("div.staff-sign-in", { hidden: true });
  sendAuthRequest("GET", "provider").then(
    ({ name }) => {
      if (!name) return;
      const form = renderForm(beginStaffSignIn, h("button.primary", `Sign in with ${name}`));
      setChildren(node, form, h("h2", "Or use an API key")).hidden = false;
    },
    () => {}, // the form for an API key reports an unreachable service
  );
  return node;
}

/** If the provider has just redirected here, stores the session token or throws. Restores the page that was open. */
export async function completeStaffSignIn() {
  const query = new URLSearchParams(location.search);
  if (!query.has("state")) return;
  const { attempt, hash = "" } = JSON.parse(sessionStorage.getItem(ATTEMPT_STORAGE_KEY)) ?? {};
  sessionStorage.removeItem(ATTEMPT_STORAGE_KEY);
  history.replaceState(null, "", location.pathname + hash);
  if (!attempt) {
    if (getApiKey()) return; // a link must not end the current session
    throw new Error("This sign-in did not begin in this tab. Try again.");
  }
  try {
    if (query.has("error"))
      throw new Error(`The identity provider refused: ${query.get("error_description") ?? query.get("error")}`);
    const json = { attempt, state: query.get("state"), code: query.get("code") };
    storeApiKey((await sendAuthRequest("POST", "sessions", { json })).token);
    localStorage.removeItem(SIGNED_OUT_STORAGE_KEY);
  } catch (error) {
    localStorage.setItem(SIGNED_OUT_STORAGE_KEY, ""); // lets the user choose another account
    throw error;
  }
}

/** Ends the person's sessions on the server. Resolves to a warning if that failed. Does nothing for an API key. */
export async function endStaffSession() {
  if (!hasStaffSession()) return undefined;
  localStorage.setItem(SIGNED_OUT_STORAGE_KEY, "");
  return sendAuthRequest("DELETE", "sessions", { token: getApiKey() }).then(
    () => undefined,
    () => "This tab is signed out, but Earmark could not be reached. Close any other tab of the console.",
  );
}
