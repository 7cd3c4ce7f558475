// The outcome of each row of an archive's manifest.

import { saveBlob } from "../api.js";
import { h } from "../dom.js";
import { formatDecimal, formatSeconds } from "../format.js";
import { renderArrayTable } from "./array-table.js";
import { createAsyncContainer } from "./async-state.js";
import { renderBadge, renderField, renderName, renderStatistics } from "./elements.js";
import { renderSelect } from "./form-controls.js";
import { renderFlagBadges } from "./quality.js";

const COLUMNS = ["Line", "Speaker", "File", "Outcome", "Speech", "Details"];
// Each status's badge variant, label, and label in a dry run if it differs.
const STATUSES = {
  enrolled: ["good", "Enrolled", "Would be enrolled"],
  held: ["warn", "Held for review", "Would be held"],
  duplicate: ["plain", "Duplicate"],
  no_customer_speech: ["warn", "No customer speech"],
  refused: ["bad", "Refused"],
  pending: ["plain", "Not sent"],
};

const getStatusLabel = (status, isDryRun) => STATUSES[status].at(isDryRun ? -1 : 1);

export function renderOutcomeCounts({ rows, isDryRun }) {
  const rowsByStatus = Object.groupBy(rows, (row) => row.status);
  const statuses = Object.keys(STATUSES).filter((status) => status === "enrolled" || rowsByStatus[status]);
  const getCount = (status) => formatDecimal(rowsByStatus[status]?.length ?? 0);
  return renderStatistics(
    Object.fromEntries(statuses.map((status) => [getStatusLabel(status, isDryRun), getCount(status)])),
  );
}

export function renderArchiveReport({ rows, isDryRun }) {
  const table = createAsyncContainer();
  const buildRow = ({ line, values, status, detail, call }) => [
    String(line),
    ...[values.speaker, values.file].map((text) => (text ? renderName(text) : "–")),
    renderBadge(STATUSES[status][0], getStatusLabel(status, isDryRun)),
    call?.recording ? formatSeconds(call.recording.speech_seconds) : "–",
    detail ? renderName(detail) : call?.recording?.flags.length ? renderFlagBadges(call.recording.flags) : "–",
  ];

  function showRows() {
    const shownRows = rows.filter(({ status }) => !select.value || status === select.value);
    table.loadContent(() => renderArrayTable("Rows", COLUMNS, shownRows, buildRow, "No row has this outcome."), null);
  }

  const options = Object.keys(STATUSES).map((status) => [status, getStatusLabel(status, isDryRun)]);
  const select = renderSelect({ onchange: showRows }, [["", "Any"], ...options]);
  const saveReport = () => saveBlob(buildCsv(rows), isDryRun ? "dry-run-report.csv" : "enrollment-report.csv");
  showRows();
  return [
    h(
      "div.input-group",
      renderField("Outcome", select),
      h("button", { type: "button", onclick: saveReport }, "Download the report"),
    ),
    table,
  ];
}

/** Has the columns and statuses of `earmark enroll --report`. The byte order mark tells spreadsheets it is UTF-8. */
function buildCsv(rows) {
  const records = rows.map(({ line, values, status, detail, call }) => ({
    line,
    speaker: values.speaker,
    file: values.file,
    reference: values.reference,
    status: status === "pending" ? "interrupted" : status,
    detail: detail ?? call?.recording?.flags.join(" "),
    recording: call?.recording?.id,
    speech_seconds: call?.recording?.speech_seconds,
    agent_seconds: call?.agent_seconds,
    prompt_seconds: call?.prompt_seconds,
  }));
  const lines = [Object.keys(records[0]), ...records.map(Object.values)].map((cells) => cells.map(formatCell).join());
  return new Blob([`\ufeff${lines.join("\r\n")}\r\n`], { type: "text/csv" });
}

/** An apostrophe keeps a spreadsheet from evaluating the text as a formula. */
function formatCell(value) {
  if (typeof value !== "string") return value ?? "";
  return `"${value.replace(/^(?=['\t\r\n]|\s*[=+\-@＝＋－＠])/, "'").replaceAll('"', '""')}"`;
}
