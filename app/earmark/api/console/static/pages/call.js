// One live call, as its agent sees it.

import { buildPath, postJson } from "../api.js";
import { renderAsync } from "../components/async-state.js";
import { renderHeading, renderName } from "../components/elements.js";
import { h } from "../dom.js";
import { renderCallPanel } from "../panel/call-panel.js";
import { buildPageUrl, hasScope } from "../session.js";

export function renderCallPage({ group, call = "", signal }) {
  const panelPath = buildPath`groups/${group}/calls/${call}/panel`;
  const recordsLink = h("a.button", { href: buildPageUrl("records", { reference: call }) }, "Decision records");
  return [
    renderHeading(["Call ", renderName(call)], "What the agent's panel shows.", hasScope("analyst") && recordsLink),
    renderAsync(async () => h("div.card", renderCallPanel((await postJson(panelPath, {}, { signal })).token, signal))),
  ];
}
