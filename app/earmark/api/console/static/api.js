// Client for the public HTTP API. URLs are relative, so that a reverse proxy can serve Earmark under a path prefix.

import { describeProblem } from "./error-messages.js";

const API_KEY_STORAGE_KEY = "earmark-key";

export const getApiKey = () => sessionStorage.getItem(API_KEY_STORAGE_KEY);
export const hasApiKey = () => Boolean(getApiKey());
export const storeApiKey = (key) => sessionStorage.setItem(API_KEY_STORAGE_KEY, key);

/** `message` is for users. `detail` is the API's own text. */
export class ApiError extends Error {
  constructor({ status, code, detail }) {
    super(describeProblem({ status, code, detail }));
    Object.assign(this, { status, code, detail });
  }
}

/** Template tag that percent-encodes each interpolated path segment: buildPath`groups/${name}`. */
export function buildPath(literals, ...segments) {
  // The browser would resolve such a segment as path traversal and request a different endpoint.
  const invalidSegment = segments.find((segment) => /^\.{0,2}$|\//.test(segment));
  if (invalidSegment !== undefined)
    throw new Error(`“${invalidSegment}” cannot be a name: it is empty, only dots, or has a slash.`);
  return String.raw({ raw: literals }, ...segments.map(encodeURIComponent));
}

/** Omits null, undefined and "" from `query`. An array repeats its parameter for every item, even an empty one. */
export function buildUrl(path, query = {}) {
  const url = new URL(`v1/${path}`, document.baseURI);
  for (const [name, values] of Object.entries(query))
    if ((values ?? "") !== "") for (const value of [values].flat()) url.searchParams.append(name, value ?? "");
  return url;
}

/** Returns the response, or throws `ApiError`. If `signal` is aborted, it throws the signal's reason. */
export async function sendRequest(method, path, { query, json, audio, signal, key = getApiKey() } = {}) {
  const headers = { Authorization: `Bearer ${key}`, ...(json && { "Content-Type": "application/json" }) };
  const body = audio ? buildFormData(audio) : JSON.stringify(json);
  const response = await fetch(buildUrl(path, query), { method, headers, body, signal, cache: "no-store" }).catch(() => {
    signal?.throwIfAborted();
    throw new Error("Earmark cannot be reached. Check that it is running, then try again.");
  });
  if (response.ok) return response;
  if (response.status === 401 && key && key === getApiKey()) dispatchEvent(new Event("unauthorized"));
  throw new ApiError({ ...(await response.json().catch(() => null)), status: response.status });
}

function buildFormData(files) {
  const formData = new FormData();
  for (const file of files) formData.append("audio", file);
  return formData;
}

const requestJson = async (...args) => (await sendRequest(...args)).json();

// The last parameter of each function takes further options of `sendRequest`, such as `signal`.
export const getJson = (path, query, options) => requestJson("GET", path, { query, ...options });
export const postJson = (path, json, options) => requestJson("POST", path, { json, ...options });
export const putJson = (path, json, options) => requestJson("PUT", path, { json, ...options });
export const patchJson = (path, json, options) => requestJson("PATCH", path, { json, ...options });
export const uploadAudio = (path, audio, query, options) => requestJson("POST", path, { audio, query, ...options });
export const deleteResource = (path, query, options) => sendRequest("DELETE", path, { query, ...options });
const getBlob = async (path, query, options) => (await sendRequest("GET", path, { query, ...options })).blob();

/** Returns a blob URL for an `audio` element, which cannot send a key. Aborting `signal` revokes the URL. */
export async function fetchAudioUrl(path, query, { signal }) {
  const url = URL.createObjectURL(await getBlob(path, query, { signal }));
  signal.addEventListener("abort", () => URL.revokeObjectURL(url));
  return url;
}

export function saveBlob(blob, filename) {
  const href = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), { href, download: filename }).click();
  URL.revokeObjectURL(href);
}

export const downloadFile = async (path, filename, query, options) =>
  saveBlob(await getBlob(path, query, options), filename);

/** Returns a `catch` handler that maps an error with this `code` to null and rethrows any other. */
export const ignoreErrorCode = (code) => (error) => {
  if (error.code !== code) throw error;
  return null;
};
