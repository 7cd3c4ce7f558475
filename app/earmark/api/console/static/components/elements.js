// Basic UI elements shared by all pages.

import { h } from "../dom.js";
import { buildPageUrl, hasScope } from "../session.js";

const MAX_MOBILE_COLUMNS = 2; // wider tables use the stacked layout on mobile

export const renderLogo = () => h("div.brand", h("img", { src: "console/icon.svg", alt: "" }), "Earmark");

/** A page's title. `actions` are buttons or links, which are shown beside it. */
export const renderHeading = (title, subtitle, ...actions) =>
  h(
    "div.page-header",
    h("div.heading", h("h1", title), subtitle && h("p.muted", subtitle)),
    actions.flat().some(Boolean) && h("div.actions", actions),
  );

export const renderCard = (title, ...body) => h("section.card", h("h2", title), body);
export const renderField = (label, control) => h("label.field", h("span", label), control);
export const renderCheckbox = (label, attributes) =>
  h("label.check", h("input", { type: "checkbox", ...attributes }), label);
export const renderEmptyState = (...text) => h("p.empty", text);
export const renderHint = (...text) => h("p.hint", text);

/** `variant` is "good", "warn", "bad" or "plain". */
export const renderBadge = (variant, text) => h(`span.badge.${variant}`, text);
export const renderNotice = (variant, ...text) => h(`p.notice.${variant}`, text);

/** Uses bidirectional isolation, so that a right-to-left `name` cannot reorder the surrounding text. */
export const renderName = (name) => h("bdi", name);

export const renderSpeakerLink = (speaker) =>
  hasScope("enrol") ? h("a", { href: buildPageUrl("speaker", { speaker }) }, renderName(speaker)) : renderName(speaker);

export function renderStatistics(valuesByLabel) {
  const items = Object.entries(valuesByLabel).map(([label, value]) => h("div", h("dt", label), h("dd", value)));
  return h("dl.statistics", items);
}

export const renderRow = (columns, cells) =>
  h(
    "tr",
    cells.map((cell, index) => h("td", { "data-column": columns[index], "data-empty": cell === "–" }, cell)),
  );

export function renderTable(label, columns, rows) {
  const head = h(
    "thead",
    h(
      "tr",
      columns.map((column) => h("th", { scope: "col" }, column)),
    ),
  );
  const body = h(
    "tbody",
    rows.map((cells) => renderRow(columns, cells)),
  );
  const table = h(columns.length > MAX_MOBILE_COLUMNS ? "table.wide" : "table", head, body);
  return h("div.scroll-container", { tabindex: 0, role: "group", "aria-label": label }, table);
}

/** Scrolls a result into view. On a phone, it is otherwise below the form that produced it. */
export function revealElement(node) {
  const { top, bottom } = node.getBoundingClientRect();
  if (top < 0 || bottom > innerHeight) node.scrollIntoView({ block: bottom - top > innerHeight ? "start" : "nearest" });
}
