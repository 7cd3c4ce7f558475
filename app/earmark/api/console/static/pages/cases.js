import { buildPath, getJson } from "../api.js";
import { createAsyncContainer } from "../components/async-state.js";
import { renderCard, renderField, renderHeading, renderHint } from "../components/elements.js";
import { renderFilterForm, renderHintedField, renderSearchInput, renderSelect } from "../components/form-controls.js";
import { renderGroupView } from "../components/group-view.js";
import { renderPaginatedTable } from "../components/paginated-table.js";
import {
  buildVoiceprintCells,
  renderCallActions,
  renderCaseLink,
  renderCasesDisabledNotice,
  renderCaseStatus,
  VOICEPRINT_COLUMNS,
} from "../components/voiceprints.js";
import { h } from "../dom.js";
import { formatCount, formatDateTime, formatDecimal } from "../format.js";
import { buildPageUrl } from "../session.js";

const PAGE_SIZE = 15;
const CASE_COLUMNS = ["Case", "Status", "Accounts", "Failed calls", "Enrollments", "Opened", "Last activity"];
const STATUS_OPTIONS = { "": "Any", open: "Open", confirmed: "Confirmed fraud", dismissed: "Dismissed" };

export function renderCasesPage({ group, status, search }) {
  const searchLink = h("a.button", { href: buildPageUrl("voice-search") }, "Search by voice");
  return [
    renderHeading("Cases", "A case is one voice that tried, or is enrolled on, several accounts.", searchLink),
    renderGroupView(group, (groupState) => renderLists(groupState, { status, search })),
  ];
}

function renderLists(groupState, initialFilters) {
  const [caseList, callList] = [createAsyncContainer(), createAsyncContainer()];
  const callStatus = h("div.async-container", { "aria-live": "polite" });

  function applyFilters(filters) {
    caseList.loadContent((signal) => loadCases(groupState.name, filters, signal));
    callList.loadContent((signal) => loadFailedCalls(groupState, filters.search, callStatus, signal));
  }

  const filterForm = renderFilterForm(
    applyFilters,
    renderHintedField(
      "Account",
      renderSearchInput("search", initialFilters.search),
      "Any part of a name, in any case or accents.",
    ),
    renderField("Status", renderSelect({ name: "status" }, STATUS_OPTIONS, initialFilters.status)),
  );
  return [
    renderCasesDisabledNotice(groupState),
    renderCard("Cases, newest first", filterForm, caseList),
    renderCard("Failed calls", callStatus, callList),
  ];
}

function loadCases(group, filters, signal) {
  const buildRow = (fraudCase) => [
    renderCaseLink(fraudCase.id),
    renderCaseStatus(fraudCase.status),
    ...[fraudCase.accounts, fraudCase.calls, fraudCase.enrollments].map((count) => formatDecimal(count)),
    ...[fraudCase.created_at, fraudCase.updated_at].map(formatDateTime),
  ];
  const fetchPage = async (after) => {
    const page = await getJson(buildPath`groups/${group}/cases`, { ...filters, after, limit: PAGE_SIZE }, { signal });
    return { rows: page.cases.map(buildRow), next: page.next };
  };
  const isFiltered = filters.search || filters.status;
  const emptyMessage = isFiltered ? "No case matches these filters." : "No voice was found on several accounts.";
  return renderPaginatedTable("Cases", CASE_COLUMNS, fetchPage, emptyMessage);
}

async function loadFailedCalls(groupState, search, statusContainer, signal) {
  let pendingCount;
  const buildRow = (call) => [
    ...buildVoiceprintCells(call).slice(0, -1),
    renderCaseLink(call.case_id),
    renderCallActions(groupState, call, statusContainer),
  ];
  const fetchPage = async (after) => {
    const path = buildPath`groups/${groupState.name}/failed-calls`;
    const page = await getJson(path, { search, after, limit: PAGE_SIZE }, { signal });
    pendingCount = page.pending;
    return { rows: page.calls.map(buildRow), next: page.next };
  };
  const emptyMessage = search ? "No failed call claimed such an account." : "No failed call is retained.";
  const columns = [...VOICEPRINT_COLUMNS.slice(0, -1), "Case", "Actions"];
  const table = await renderPaginatedTable("Failed calls", columns, fetchPage, emptyMessage);
  return [pendingCount > 0 && renderHint(`Not yet linked to cases: ${formatCount(pendingCount, "voiceprint")}.`), table];
}
