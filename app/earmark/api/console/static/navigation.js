// What outlives a navigation: each page's state, and the guard of running jobs.

import { openDialog } from "./components/dialog.js";
import { h } from "./dom.js";
import { buildPageUrl, getRoute, session } from "./session.js";

const MAX_PAGE_STATES = 20;

const pageStates = new Map(); // by route, least recently used first. Never stored, since it may hold audio.
const runningJobs = new Set();

const getRouteKey = () => JSON.stringify(Object.entries(getRoute()).sort());

/** Returns the object in which the current page keeps what it restores when the user returns to the same URL. */
export function getPageState() {
  const key = getRouteKey();
  const state = pageStates.get(key) ?? {};
  pageStates.delete(key);
  pageStates.set(key, state);
  if (pageStates.size > MAX_PAGE_STATES) pageStates.delete(pageStates.keys().next().value);
  return state;
}

/** Discards the state of every page. Call it after an erasure, so that Back does not show what was erased. */
export const clearPageStates = () => pageStates.clear();

/** Replaces the current URL's parameters, such as filters, without rendering the page again or losing its state. */
export function replaceRouteParams(params) {
  const state = getPageState();
  pageStates.delete(getRouteKey());
  session.hash = buildPageUrl(getRoute().page, params);
  history.replaceState(history.state, "", session.hash);
  pageStates.set(getRouteKey(), state);
}

/**
 * Runs `runJob` and returns its result. Until it settles, leaving the page, signing out or closing the tab needs a
 * confirmation, which shows `warning`. If the user leaves, the page's signal is aborted.
 */
export async function guardJob(warning, runJob) {
  const job = { warning };
  runningJobs.add(job);
  try {
    return await runJob();
  } finally {
    runningJobs.delete(job);
  }
}

export const clearRunningJobs = () => runningJobs.clear();

/** Calls `onLeave` at once if no job is running, and otherwise `onLeave` or `onStay` after a prompt. */
export function confirmLeaving(onLeave, onStay) {
  if (!runningJobs.size) return onLeave();
  const body = [...new Set([...runningJobs].map((job) => job.warning))].map((warning) => h("p", warning));
  openDialog({ title: "Leave this page?", body, confirmLabel: "Leave", cancelLabel: "Stay", onCancel: onStay }, onLeave);
}

addEventListener("beforeunload", (event) => {
  if (runningJobs.size) event.preventDefault();
});
