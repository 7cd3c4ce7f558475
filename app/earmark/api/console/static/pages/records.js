import { buildPath, downloadFile, getJson } from "../api.js";
import { createAsyncContainer, renderForm } from "../components/async-state.js";
import { renderDecisionBadge } from "../components/decisions.js";
import { renderCard, renderHeading, renderHint, renderName, renderStatistics } from "../components/elements.js";
import { renderGroupView } from "../components/group-view.js";
import { renderPaginatedTable } from "../components/paginated-table.js";
import { renderFindings, renderMark } from "../components/record-badges.js";
import { OPERATION_LABELS, renderRecordFilters } from "../components/record-filters.js";
import { h } from "../dom.js";
import { formatDateTime, formatDecimal, formatIdentifier } from "../format.js";
import { guardJob } from "../navigation.js";
import { buildPageUrl } from "../session.js";

const PAGE_SIZE = 25;
const COLUMNS = ["When", "Speaker", "Operation", "Decision", "Findings", "Reference", "Mark"];

export function renderRecordsPage(params) {
  const subtitle = ["Every decision in the group ", renderName(params.group), ", and why it was made."];
  return [renderHeading("Decision records", subtitle), renderGroupView(params.group, () => renderResults(params))];
}

function renderResults({ group, signal: pageSignal, ...params }) {
  const path = buildPath`groups/${group}/answers`;
  const [summary, list] = [createAsyncContainer(), createAsyncContainer()];
  let currentQuery;

  function applyQuery(query) {
    currentQuery = query;
    list.loadContent((signal) => {
      const fetchPage = async (after) => {
        const page = await getJson(path, { ...query, after, limit: PAGE_SIZE }, { signal });
        return { rows: page.answers.map(buildRow), next: page.next };
      };
      return renderPaginatedTable("Records", COLUMNS, fetchPage, "No record in this period matches the filters.");
    });
    summary.loadContent(async (signal) => renderSummary(await getJson(`${path}/summary`, query, { signal })), null);
  }

  const exportRecords = () =>
    guardJob("The export is still being downloaded.", () =>
      downloadFile(`${path}/export`, `${group}-records.csv`, currentQuery, { signal: pageSignal }),
    );
  summary.classList.add("record-summary");
  return [
    h("section.card", { "aria-label": "Filters" }, renderRecordFilters(params, applyQuery)),
    renderCard("Summary", summary),
    h(
      "section.card",
      h("div.card-header", h("h2", "Records, newest first"), renderForm(exportRecords, h("button", "Export as CSV"))),
      list,
    ),
  ];
}

function renderSummary({ total }) {
  const formatRate = (rate) => (rate === null ? "–" : `${formatDecimal(100 * rate, 1)}%`);
  const reasons = Object.entries(total.reasons).map(
    ([reason, count]) => `${formatIdentifier(reason).toLowerCase()} (${formatDecimal(count)})`,
  );
  return [
    renderStatistics({
      Decisions: formatDecimal(total.answers),
      Matched: formatRate(total.acceptance_rate),
      Inconclusive: formatDecimal(total.decisions.inconclusive),
      "Watchlist hits": formatDecimal(total.watchlist_hits),
      Replays: formatDecimal(total.replays),
      Synthetic: formatDecimal(total.synthetic),
      "False accepts": formatDecimal(total.false_accepts),
      "False rejects": formatDecimal(total.false_rejects),
    }),
    renderHint(
      reasons.length > 0 && `Reasons: ${reasons.join(", ")}. `,
      "False accepts and rejects count only the records that an analyst has marked.",
    ),
  ];
}

const buildRow = (record) => [
  h("a", { href: buildPageUrl("record", { id: record.id }) }, formatDateTime(record.at)),
  record.speaker ? renderName(record.speaker) : "–",
  OPERATION_LABELS[record.call] ?? record.call,
  renderDecisionBadge(record),
  renderFindings(record),
  record.reference ? renderName(record.reference) : "–",
  record.mark ? renderMark(record.mark) : "–",
];
