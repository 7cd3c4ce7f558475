import { buildPath, postJson } from "../api.js";
import { renderArchiveReport, renderOutcomeCounts } from "../components/archive-report.js";
import { createAsyncContainer, isAbortError, renderAsync, renderError } from "../components/async-state.js";
import { openDialog } from "../components/dialog.js";
import {
  renderCard,
  renderField,
  renderHeading,
  renderHint,
  renderName,
  renderNotice,
  renderTable,
  revealElement,
} from "../components/elements.js";
import { renderHintedField, renderSelect } from "../components/form-controls.js";
import { fetchGroups } from "../components/group-view.js";
import { h, setChildren } from "../dom.js";
import { planRows } from "../files/archive-plan.js";
import { uploadRows } from "../files/archive-upload.js";
import { renderDropZone } from "../files/drop-zone.js";
import { formatCount, formatDecimal } from "../format.js";
import { guardJob } from "../navigation.js";

const MAX_MANIFEST_BYTES = 3_000_000;
const PREVIEW_ROW_COUNT = 3;
const COLUMN_LABELS = {
  speaker: "Speaker",
  file: "File",
  reference: "Call reference",
  consent: "Consent",
  consented_at: "Consent date",
  expires_at: "Expiry date",
  channel: "Channel",
  encoding: "Raw audio encoding",
  sample_rate: "Raw audio sample rate",
};
const TEXT_ENCODINGS = {
  "": "Automatic",
  cp1252: "Western European",
  cp1250: "Central European",
  cp1251: "Cyrillic",
  cp1253: "Greek",
  cp1254: "Turkish",
  cp1255: "Hebrew",
  cp1256: "Arabic",
  cp1257: "Baltic",
  cp1258: "Vietnamese",
  cp874: "Thai",
  cp932: "Japanese",
  cp949: "Korean",
  gb18030: "Simplified Chinese",
  cp950: "Traditional Chinese",
  "mac-roman": "Western European, Mac",
};

// `state` has the `manifestFile` with its `textEncoding` and `columns`, the parsed `manifest`, the chosen `entries`,
// the `agents` group, and the latest `run`: {rows, isDryRun, agents}.
export function renderArchivePage({ group, signal, state }) {
  const body = renderAsync(async () => {
    const groups = await fetchGroups();
    if (groups.some(({ name, mode }) => name === group && mode === "passphrase"))
      return renderNotice("warn", "This group uses a passphrase. Archived calls can only enroll free speech.");
    const agentGroups = groups.filter(({ name, speakers }) => name !== group && speakers).map(({ name }) => name);
    return renderSteps({ group, signal, state, agentGroups });
  });
  const subtitle = ["Enroll speakers in the group ", renderName(group), " from the voice that their calls share."];
  return [renderHeading("Archive enrollment", subtitle), body];
}

function renderSteps({ group, signal, state, agentGroups }) {
  const planSummary = h("p", { role: "status" });
  const dryRunButton = h("button.primary", { type: "button", onclick: () => startRun(true) }, "Dry run");
  const enrollButton = h("button", { type: "button", onclick: confirmEnrollment }, "Enroll…");
  const reportContainer = h("div.async-container");
  const buildPlan = () => planRows(state.manifest?.rows ?? [], state.entries ?? []);

  function summarizePlan() {
    const rows = buildPlan();
    const readyRows = rows.filter((row) => row.status === "pending");
    const speakerCount = new Set(readyRows.map((row) => row.values.speaker)).size;
    const text = `${formatCount(readyRows.length, "call")} of ${formatCount(speakerCount, "speaker")}`;
    return { text, rowCount: rows.length, refusedCount: rows.length - readyRows.length };
  }

  function updatePlan() {
    const { text, rowCount, refusedCount } = summarizePlan();
    const isReady = rowCount > 0 && Boolean(state.entries);
    const refusedText = ` ${formatCount(refusedCount, "row")} cannot be used; the report says why.`;
    setChildren(planSummary, isReady ? [`Ready: ${text}.`, refusedCount > 0 && refusedText] : "Complete steps 1 and 2.");
    dryRunButton.disabled = !isReady;
    enrollButton.disabled = !isReady || refusedCount === rowCount;
  }

  function confirmEnrollment() {
    const target = { Calls: summarizePlan().text, Group: group, Agents: state.agents };
    const warning = "No group of agents is chosen, so an agent who recurs in a customer's calls may be enrolled instead.";
    const body = !state.agents && renderNotice("warn", warning);
    const options = { title: "Enroll these calls?", target, body, confirmLabel: "Enroll", variant: "primary" };
    openDialog(options, () => void startRun(false));
  }

  function startRun(isDryRun) {
    state.run = { rows: buildPlan(), isDryRun, agents: state.agents };
    return continueRun();
  }

  async function continueRun() {
    const { run } = state;
    const controller = new AbortController();
    const progress = h("progress", { max: run.rows.length, "aria-label": "Rows processed" });
    const counts = h("div");
    const onProgress = () => {
      progress.value = run.rows.filter((row) => row.status !== "pending").length;
      setChildren(counts, renderOutcomeCounts(run));
    };
    const stopButton = h("button", { type: "button", onclick: () => controller.abort() }, "Stop");
    onProgress();
    steps.disabled = true;
    const title = run.isDryRun ? "Dry run in progress" : "Enrolling";
    revealElement(setChildren(reportContainer, renderCard(title, progress, counts, h("div.actions", stopButton))));
    stopButton.focus();
    const options = { ...run, group, onProgress, signal: AbortSignal.any([signal, controller.signal]) };
    const warning = "The archive is still being sent. If you leave, the remaining calls are not sent.";
    run.error = await guardJob(warning, () => uploadRows(run.rows, options)).catch((error) => error);
    steps.disabled = false;
    showReport().focus({ preventScroll: true });
  }

  function showReport() {
    const { run } = state;
    const pendingCount = run.rows.filter((row) => row.status === "pending").length;
    const card = renderCard(
      run.isDryRun ? "Dry run report" : "Enrollment report",
      run.isDryRun && renderNotice("plain", "Nothing was stored."),
      run.error && !isAbortError(run.error) && renderError(run.error),
      pendingCount > 0 &&
        h(
          "div.notice.warn",
          h("span", `It stopped with ${formatCount(pendingCount, "row")} left. Sending a call again does no harm.`),
          h("button", { type: "button", onclick: continueRun }, "Continue"),
        ),
      renderOutcomeCounts(run),
      renderArchiveReport(run),
    );
    setChildren(reportContainer, Object.assign(card, { tabIndex: -1 }));
    return card;
  }

  const agentSelect = renderSelect(
    { onchange: () => (state.agents = agentSelect.value) },
    [["", "None"], ...agentGroups.map((name) => [name, name])],
    state.agents,
  );
  const steps = h(
    "fieldset.steps",
    { "aria-label": "Steps" },
    renderManifestCard(group, state, updatePlan),
    h(
      "div.two-columns",
      renderRecordingsCard(state, updatePlan),
      renderCard(
        "3. Check and enroll",
        renderHintedField("Agents to leave out", agentSelect, "A group in which your agents and IVR voices are enrolled."),
        planSummary,
        h("div.actions", dryRunButton, enrollButton),
        renderHint("A dry run reports each row's outcome, and stores nothing."),
      ),
    ),
  );
  updatePlan();
  if (state.run) showReport();
  return [steps, reportContainer];
}

function renderManifestCard(group, state, onChange) {
  const mapping = createAsyncContainer();

  async function loadManifest(signal) {
    const file = state.manifestFile;
    state.manifest = null;
    onChange();
    if (file.size > MAX_MANIFEST_BYTES) return renderError({ message: "The manifest exceeds 3 MB. Split it into parts." });
    const content = new Uint8Array(await file.arrayBuffer()).toBase64();
    const request = { content, text_encoding: state.textEncoding || null, columns: state.columns };
    state.manifest = await postJson(buildPath`groups/${group}/manifest-preview`, request, { signal });
    onChange();
    return renderMapping(file.name, state.manifest, handleMappingChange);
  }

  async function handleMappingChange(column, heading) {
    // A heading fills one column, so its previous column is cleared.
    const getHeading = (name) => (name === column ? heading : state.manifest.columns[name]);
    const isTaken = (name) => name !== column && getHeading(name) === heading;
    if (!state.manifest) return;
    state.columns = Object.fromEntries(
      Object.keys(COLUMN_LABELS).map((name) => [name, (!isTaken(name) && getHeading(name)) || null]),
    );
    await mapping.loadContent(loadManifest, null);
    mapping.querySelector(`[name=${column}]`)?.focus();
  }

  function handleFiles(entriesPromise) {
    mapping.loadContent(async (signal) => {
      const entries = await entriesPromise;
      if (entries.length !== 1) return renderError({ message: "Choose one CSV file." });
      Object.assign(state, { manifestFile: entries[0].file, columns: {} });
      return loadManifest(signal);
    });
  }

  function handleEncodingChange({ target }) {
    Object.assign(state, { textEncoding: target.value, columns: {} });
    if (state.manifestFile) mapping.loadContent(loadManifest);
  }

  if (state.manifest) setChildren(mapping, renderMapping(state.manifestFile.name, state.manifest, handleMappingChange));
  const encodingSelect = renderSelect({ onchange: handleEncodingChange }, TEXT_ENCODINGS, state.textEncoding);
  return renderCard(
    "1. Manifest",
    h(
      "div.split",
      renderDropZone("Drop a CSV file with a header, and a row for each call.", handleFiles),
      renderHintedField("Text encoding", encodingSelect, "Change it only if the file is refused or names look wrong."),
    ),
    mapping,
  );
}

function renderMapping(filename, { headings, columns, rows, assumed_encoding: assumedEncoding }, onChange) {
  const options = [["", "Not used"], ...headings.map((heading) => [heading, heading])];
  const fields = Object.entries(COLUMN_LABELS).map(([name, label]) =>
    renderField(
      label,
      renderSelect({ name, onchange: ({ target }) => onChange(name, target.value) }, options, columns[name]),
    ),
  );
  const usedColumns = Object.keys(COLUMN_LABELS).filter((name) => name in columns);
  const previewRows = rows
    .slice(0, PREVIEW_ROW_COUNT)
    .map(({ values }) => usedColumns.map((name) => renderName(values[name] ?? "–")));
  return [
    h("h3", "Columns of ", renderName(filename)),
    assumedEncoding && renderNotice("warn", "The file was read as Western European text. Check the names below."),
    h("div.filters", fields),
    rows.length
      ? [
          renderHint(`The first ${previewRows.length} of ${formatCount(rows.length, "row")}:`),
          renderTable(
            "First rows",
            usedColumns.map((name) => COLUMN_LABELS[name]),
            previewRows,
          ),
        ]
      : renderNotice("warn", "Choose the columns that hold the speaker and the file."),
  ];
}

function renderRecordingsCard(state, onChange) {
  const status = createAsyncContainer({ "aria-live": "polite" });
  const describeEntries = () => h("p", `Files chosen: ${formatDecimal(state.entries.length)}.`);
  const handleFiles = (entriesPromise) =>
    status.loadContent(async () => {
      state.entries = await entriesPromise;
      onChange();
      return describeEntries();
    });
  if (state.entries) setChildren(status, describeEntries());
  const dropZone = renderDropZone("Drop the folder that holds the calls.", handleFiles, { multiple: true });
  return renderCard("2. Recordings", dropZone, status);
}
