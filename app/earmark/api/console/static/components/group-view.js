// Reading and creating the group that a page is about.

import { buildPath, getJson, ignoreErrorCode, putJson } from "../api.js";
import { h } from "../dom.js";
import { hasScope, reloadPage } from "../session.js";
import { renderAsync, renderForm } from "./async-state.js";
import { renderName } from "./elements.js";

/** Resolves to null if the group does not exist. */
export const fetchGroup = (group, signal) =>
  getJson(buildPath`groups/${group}`, {}, { signal }).catch(ignoreErrorCode("group_not_found"));

export const fetchGroups = async () => (await getJson("groups", { limit: 1000 })).groups;

/** Renders `render(groupState)`, or offers to create the group if it does not exist. */
export const renderGroupView = (group, render) =>
  renderAsync(async () => {
    const groupState = await fetchGroup(group);
    return groupState ? render(groupState) : renderMissingGroup(group);
  });

function renderMissingGroup(group) {
  const createGroup = async () => {
    await putJson(buildPath`groups/${group}`, {});
    reloadPage();
  };
  return h(
    "section.card.centered",
    h("h2", "The group ", renderName(group), " does not exist yet"),
    h("p.muted", "Choose another group, or enroll a speaker to create this one."),
    hasScope("admin") && renderForm(createGroup, h("button.primary", "Create it now")),
  );
}
