import { h } from "../dom.js";
import { buildPageUrl, hasScope } from "../session.js";
import { renderAsync } from "./async-state.js";
import { renderName } from "./elements.js";
import { fetchGroup } from "./group-view.js";

export function renderEmptyGroup(group, ...actions) {
  const enrollLink = h("a.button.primary", { href: buildPageUrl("enrol") }, "Enroll the first voice");
  return h(
    "section.card.centered",
    h("h2", "Nobody is enrolled in ", renderName(group), " yet"),
    h("p.muted", "Earmark can name only the voices that it has heard."),
    h("div.actions", hasScope("enrol") && enrollLink, actions),
  );
}

/** A key without the "enrol" scope cannot read the group, so its first request reports an empty group instead. */
export function renderUnlessGroupEmpty(group, renderContent) {
  if (!hasScope("enrol")) return renderContent();
  return renderAsync(async () => {
    const groupState = await fetchGroup(group);
    return groupState?.speakers ? renderContent() : renderEmptyGroup(group);
  });
}
