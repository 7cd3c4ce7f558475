import { buildPath, deleteResource, putJson } from "../api.js";
import { renderError, renderForm } from "../components/async-state.js";
import { openDialog, renderDialogButton } from "../components/dialog.js";
import { renderCard, renderField, renderHeading, renderName, renderNotice } from "../components/elements.js";
import { readName, renderNameInput } from "../components/form-controls.js";
import { createSettingControl, renderChanges, SETTINGS, SETTINGS_BY_SECTION } from "../components/group-settings.js";
import { fetchGroup, fetchGroups, renderGroupView } from "../components/group-view.js";
import { h, setChildren } from "../dom.js";
import { formatCount } from "../format.js";
import { clearPageStates, guardJob } from "../navigation.js";
import { isDeploymentAdmin, navigateTo, reloadPage, session } from "../session.js";

export function renderSettingsPage({ group }) {
  const body = renderGroupView(group, async (groupState) => {
    const otherGroups = (await fetchGroups()).filter(({ name }) => name !== group);
    const groupNames = otherGroups.map(({ name }) => name);
    return [renderSettingsForm(groupState, groupNames), renderEraseCard(groupState, otherGroups)];
  });
  const subtitle = ["How the group ", renderName(group), " decides, enrolls and checks for fraud."];
  return [renderHeading("Settings", subtitle, isDeploymentAdmin() && renderCreateButton()), body];
}

function renderSettingsForm(groupState, groupNames) {
  const values = { ...groupState, ...(groupState.inherits_synthetic_speech && { synthetic_speech: null }) };
  const controls = new Map(
    Object.keys(SETTINGS).map((name) => [name, createSettingControl(name, values[name], groupNames)]),
  );
  const status = h("div.muted", { role: "status" });
  let releaseGuard = null;
  if (groupState.inherits_synthetic_speech) {
    const policy = SETTINGS.synthetic_speech.type.format(groupState.synthetic_speech);
    controls.get("synthetic_speech").node.querySelector(".hint").append(` The default here is “${policy}”.`);
  }

  // Only changed settings are sent, so that a colleague's changes to the others are kept.
  function readChanges() {
    const changes = [...controls].map(([name, { read }]) => [name, { old: values[name], new: read() }]);
    return changes.filter(([, change]) => serializeValue(change.old) !== serializeValue(change.new));
  }

  function setUnsaved(isUnsaved, statusText) {
    setChildren(status, statusText);
    if (isUnsaved === Boolean(releaseGuard)) return;
    releaseGuard?.();
    releaseGuard = null;
    if (isUnsaved) guardJob("The changed settings are not saved.", () => new Promise((end) => (releaseGuard = end)));
  }

  function handleInput() {
    let isUnsaved = true;
    try {
      isUnsaved = readChanges().length > 0;
    } catch {
      // A value that cannot be parsed is reported when the form is submitted.
    }
    setUnsaved(isUnsaved, isUnsaved && "There are unsaved changes.");
  }

  function confirmChanges() {
    let changes;
    try {
      changes = readChanges();
    } catch (error) {
      return setUnsaved(true, renderError(error)); // the form's own error area may be scrolled out of view
    }
    if (!changes.length) return setUnsaved(false, "Nothing has changed.");
    const warnings = changes.map(([name, change]) => SETTINGS[name].getWarning?.(change.old, change.new));
    const body = [
      renderChanges(Object.fromEntries(changes)),
      warnings.filter(Boolean).map((warning) => renderNotice("warn", warning)),
    ];
    const target = { Group: groupState.name };
    openDialog({ title: "Save these changes?", target, body, confirmLabel: "Save", variant: "primary" }, async () => {
      const newValues = Object.fromEntries(changes.map(([name, change]) => [name, change.new]));
      await putJson(buildPath`groups/${groupState.name}`, newValues);
      Object.assign(values, newValues);
      setUnsaved(false, "The settings are saved.");
    });
  }

  const cards = Object.entries(SETTINGS_BY_SECTION).map(([title, settings]) =>
    renderCard(
      title,
      h(
        "div.setting-grid",
        Object.keys(settings).map((name) => controls.get(name).node),
      ),
    ),
  );
  const form = renderForm(confirmChanges, cards, h("div.save-bar", h("button.primary", "Save changes…"), status));
  form.classList.add("settings");
  form.addEventListener("input", handleInput);
  return form;
}

const serializeValue = (value) => JSON.stringify(Array.isArray(value) ? [...new Set(value)] : value);

function renderCreateButton() {
  const body = renderField("Group name", renderNameInput("name"));
  const options = { title: "New group", body, confirmLabel: "Create", variant: "primary" };
  return renderDialogButton("New group…", options, async (fields) => {
    const group = readName(fields, "name");
    if (await fetchGroup(group)) throw new Error("A group with that name already exists.");
    await putJson(buildPath`groups/${group}`, {});
    openSettings(group);
  });
}

function openSettings(group) {
  const previousUrl = location.href;
  navigateTo("settings", { group });
  if (location.href === previousUrl) reloadPage();
}

function renderEraseCard({ name, speakers: speakerCount }, otherGroups) {
  const screenedNames = otherGroups.filter(({ watchlists }) => watchlists.includes(name)).map((group) => group.name);
  const consequence =
    `This erases ${formatCount(speakerCount, "speaker")} with their recordings and models, and the group's ` +
    "decision records and cases. Its opt-outs and audit events are kept. It cannot be undone.";
  const body = [
    h("p", consequence),
    screenedNames.length > 0 &&
      renderNotice(
        "warn",
        "It is a watchlist of ",
        renderName(screenedNames.join(", ")),
        ". No caller is accepted there until you remove it from the settings.",
      ),
    renderField("Type the group's name to confirm", renderNameInput("name")),
  ];
  const options = { title: ["Erase ", renderName(name), "?"], body, confirmLabel: "Erase" };
  const button = renderDialogButton("Erase this group…", options, async (fields) => {
    if (readName(fields, "name") !== name.trim()) throw new Error("That is not the group's name.");
    await deleteResource(buildPath`groups/${name}`);
    clearPageStates();
    session.groups = session.groups.filter((group) => group !== name);
    reloadPage();
  });
  return renderCard("Erase the group", h("p.muted", consequence), h("div.actions", button));
}
