// The API key's permissions and the current route.

import { getJson } from "./api.js";

/** `hash` is the displayed page's URL fragment, which differs from `location.hash` while a prompt to leave is open. */
export const session = { permissions: null, groups: [], hash: "" };

export async function loadSession() {
  session.permissions = await getJson("key");
  const canListGroups = ["enrol", "analyst"].some((scope) => session.permissions.scopes.includes(scope));
  const listedGroups = canListGroups ? (await getJson("groups", { limit: 1000 })).groups : [];
  session.groups = session.permissions.groups ?? listedGroups.map((group) => group.name);
  session.hasNoSpeakers = hasScope("enrol") && !listedGroups.some((group) => group.speakers);
}

/** A person's roles may give other scopes in the current group than elsewhere. "admin" includes every scope. */
export function hasScope(scope) {
  const { group_scopes: scopesByGroup, effective_scopes: commonScopes } = session.permissions;
  const { group } = getRoute();
  return (Object.hasOwn(scopesByGroup, group) ? scopesByGroup[group] : commonScopes).includes(scope);
}

export const isDeploymentAdmin = () => session.permissions.scopes.includes("admin") && !session.permissions.groups;

export function getRoute() {
  const [page, query] = session.hash.slice(1).split("?");
  const defaultGroup = session.groups.includes("default") ? "default" : (session.groups[0] ?? "default");
  return { group: defaultGroup, ...Object.fromEntries(new URLSearchParams(query)), page };
}

/** Returns the URL of `page` in the current group. Omits null, undefined and "" from `params`. */
export function buildPageUrl(page, params) {
  const entries = Object.entries({ group: getRoute().group, ...params }).filter(([, value]) => (value ?? "") !== "");
  return `#${page}?${new URLSearchParams(entries)}`;
}

export const navigateTo = (page, params) => location.assign(buildPageUrl(page, params));
export const reloadPage = () => dispatchEvent(new Event("reloadpage"));

// The speaker last enrolled through this tab's microphone is treated as the current user.
export const storeCurrentUserSpeaker = (group, speaker) => sessionStorage.setItem("earmark-you", `${group}/${speaker}`);
export const isCurrentUserSpeaker = (group, speaker) => sessionStorage.getItem("earmark-you") === `${group}/${speaker}`;
