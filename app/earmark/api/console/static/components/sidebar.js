import { buildPath } from "../api.js";
import { h, setChildren } from "../dom.js";
import { getAllowedPages, SECTIONS } from "../pages/index.js";
import { buildPageUrl, getRoute, navigateTo, session } from "../session.js";
import { openDialog } from "./dialog.js";
import { renderField, renderHint, renderLogo, renderName } from "./elements.js";

export function createSidebar(onSignOut) {
  let currentPage;
  const openGroup = (group) => navigateTo(currentPage.parent ?? currentPage.name, { group });
  const groupSelect = h("select", { onchange: handleGroupChange });
  const navigation = h("nav", { "aria-label": "Pages", onclick: () => setMenuOpen(false) });
  const menuButton = h("button.menu-button", { onclick: () => setMenuOpen(menuButton.ariaExpanded !== "true") }, "Menu");

  /** On a phone, the navigation is collapsed behind the menu button. */
  function setMenuOpen(isOpen) {
    menuButton.ariaExpanded = isOpen;
  }

  function handleGroupChange() {
    openGroup(groupSelect.value);
    groupSelect.value = getRoute().group; // the user may yet cancel the navigation
  }

  function promptForGroup() {
    const nameField = renderField("Group name", h("input", { name: "group", required: true, maxlength: 128 }));
    const body = [nameField, renderHint("A new group is created by its first enrollment.")];
    openDialog({ title: "Another group", body, confirmLabel: "Open", variant: "primary" }, (fields) => {
      const group = fields.get("group").trim().normalize();
      buildPath`${group}`; // throws if the name is not a valid path segment
      openGroup(group);
    });
  }

  function renderSection(section) {
    const links = getAllowedPages()
      .filter((page) => page.section === section)
      .map(({ name, title }) => {
        const isCurrent = name === (currentPage.parent ?? currentPage.name);
        return h("a", { href: buildPageUrl(name), "aria-current": isCurrent && "page" }, title);
      });
    const label = h("span.section-label", { "aria-hidden": "true" }, section);
    return links.length > 0 && h("div", { role: "group", "aria-label": section }, label, links);
  }

  function updateSelection(page, group) {
    currentPage = page;
    if (!session.groups.includes(group)) session.groups.push(group);
    setChildren(
      groupSelect,
      session.groups.map((name) => h("option", { value: name }, name)),
    );
    groupSelect.value = groupSelect.title = group;
    setChildren(navigation, SECTIONS.map(renderSection));
    setMenuOpen(false);
  }

  const otherGroupButton = !session.permissions.groups && h("button", { onclick: promptForGroup }, "Other…");
  const node = h(
    "header.sidebar",
    renderLogo(),
    menuButton,
    getAllowedPages().length > 0 && h("div.group-selector", renderField("Group", groupSelect), otherGroupButton),
    navigation,
    h(
      "div.account",
      h("span.muted", { title: session.permissions.name }, renderName(session.permissions.name)),
      h("button", { onclick: onSignOut }, "Sign out"),
    ),
  );
  return { node, updateSelection };
}
