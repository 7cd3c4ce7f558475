// The assignment of files to speakers, which the user can edit or cancel before anything is stored.

import { buildPath } from "../api.js";
import { h, setChildren } from "../dom.js";
import { groupEntriesByDirectory, guessSpeakerDepth, listDirectoryLevels } from "../files/grouping.js";
import { formatCount, formatDecimal } from "../format.js";
import { renderForm } from "./async-state.js";
import { renderCard, renderField, renderHint, renderName, renderTable } from "./elements.js";
import { normalizeName } from "./speaker-input.js";

const MAX_EXAMPLE_NAMES = 3;

/** `name` and `consent` are the enrollment form's values. */
export function createPlan(entries, { name, consent }) {
  const levels = listDirectoryLevels(entries);
  const plan = { entries, levels, name, consent };
  assignRows(plan, guessSpeakerDepth(levels));
  if (plan.rows.length === 1 && name) plan.rows[0].name = name;
  return plan;
}

function assignRows(plan, depth) {
  const groups = groupEntriesByDirectory(plan.entries, depth);
  plan.depth = depth;
  plan.rows = groups.map(({ directory, entries }) => ({
    directory,
    entries,
    name: directory ? normalizeName(directory.split("/").at(-1)) : plan.name,
    // A consent that was entered with a name belongs to that person alone.
    consent: groups.length === 1 || !plan.name || !directory ? plan.consent : "",
  }));
}

/** Omits the rows without a name, and merges those with the same name. */
function listSpeakers(plan) {
  const namedRows = plan.rows.filter((row) => normalizeName(row.name));
  return [...Map.groupBy(namedRows, (row) => normalizeName(row.name))].map(([name, rows]) => ({
    name,
    consent: rows.map((row) => row.consent.trim()).find(Boolean),
    entries: rows.flatMap((row) => row.entries),
  }));
}

const formatExamples = (names) =>
  names.slice(0, MAX_EXAMPLE_NAMES).join(", ") + (names.length > MAX_EXAMPLE_NAMES ? ", …" : "");

/** `onConfirm` receives the speakers, and the entries that were assigned to nobody. */
export function renderEnrollmentPlan(plan, { isConsentRequired, onConfirm, onCancel }) {
  const tableContainer = h("div");
  const confirmButton = h("button.primary");
  const omissionHint = renderHint();
  const getOmittedEntries = () => plan.rows.filter((row) => !normalizeName(row.name)).flatMap((row) => row.entries);

  function updateSummary() {
    const [speakerCount, omittedCount] = [listSpeakers(plan).length, getOmittedEntries().length];
    setChildren(confirmButton, `Enroll ${formatCount(speakerCount, "speaker")}`).disabled = !speakerCount;
    setChildren(
      omissionHint,
      omittedCount > 0 && `${formatCount(omittedCount, "file")} without a name will be skipped.`,
    );
  }

  function renderInput(row, field, label, attributes) {
    function handleInput({ target }) {
      row[field] = target.value;
      updateSummary();
    }
    const inputAttributes = { value: row[field], "aria-label": label, autocomplete: "off", oninput: handleInput };
    return h("span.field", h("input", { ...inputAttributes, ...attributes }));
  }

  function updateTable() {
    const rows = plan.rows.map((row) => {
      const source = row.directory || formatExamples(row.entries.map(({ file }) => file.name));
      return [
        renderName(source),
        formatDecimal(row.entries.length),
        renderInput(row, "name", `Speaker of ${source}`, { maxlength: 128, placeholder: "Skip" }),
        renderInput(row, "consent", `Consent of ${source}`, { maxlength: 256 }),
      ];
    });
    setChildren(tableContainer, renderTable("Plan", ["Source", "Files", "Speaker", "Consent"], rows));
    updateSummary();
  }

  function handleDepthChange({ target }) {
    assignRows(plan, Number(target.value));
    updateTable();
  }

  function handleSubmit() {
    const speakers = listSpeakers(plan);
    for (const { name, consent } of speakers) {
      buildPath`${name}`; // throws if the name is not a valid path segment
      if (isConsentRequired && !consent) throw new Error(`This group requires consent. Enter it for ${name}.`);
    }
    onConfirm(speakers, getOmittedEntries());
  }

  const depthOptions = ["All files are of one speaker", ...plan.levels.map(formatExamples)].map((label, index) =>
    h("option", { value: index - 1, selected: index - 1 === plan.depth }, label),
  );
  updateTable();
  return renderCard(
    "Check the speakers",
    renderForm(
      handleSubmit,
      renderHint("Nothing is stored yet. Rows with the same name become one speaker. Clear a name to skip its row."),
      plan.levels.length > 0 &&
        renderField("Folders that name the speakers", h("select", { onchange: handleDepthChange }, depthOptions)),
      tableContainer,
      omissionHint,
      h("div.actions", confirmButton, h("button", { type: "button", onclick: onCancel }, "Cancel")),
    ),
  );
}
