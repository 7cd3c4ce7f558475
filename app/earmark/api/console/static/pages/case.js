import { buildPath, getJson, patchJson } from "../api.js";
import { renderArrayTable } from "../components/array-table.js";
import { renderForm } from "../components/async-state.js";
import { renderCard, renderHeading, renderHint, renderStatistics } from "../components/elements.js";
import { renderGroupView } from "../components/group-view.js";
import {
  buildVoiceprintCells,
  formatCaseName,
  renderCallActions,
  renderCaseStatus,
  renderListingButton,
  VOICEPRINT_COLUMNS,
} from "../components/voiceprints.js";
import { h, setChildren } from "../dom.js";
import { formatDateTime, formatDecimal } from "../format.js";
import { buildPageUrl } from "../session.js";

const STATUS_ACTIONS = { confirmed: "Confirm as fraud", dismissed: "Dismiss", open: "Reopen" };

export function renderCasePage({ group, id = "" }) {
  const body = renderGroupView(group, async (groupState) => {
    const path = buildPath`groups/${group}/cases/${id}`;
    return renderCase(groupState, path, await getJson(path));
  });
  const subtitle = "A reason to investigate, not proof: a customer who mistypes an account number also opens a case.";
  return [renderHeading(formatCaseName(id), subtitle, h("a.button", { href: buildPageUrl("cases") }, "All cases")), body];
}

async function renderCase(groupState, path, fraudCase) {
  const statusBadge = h("span", { role: "status" });
  const statusForms = h("div.actions", { tabindex: -1 });
  const listingStatus = h("div.async-container", { "aria-live": "polite" });

  function showStatus(currentStatus) {
    const renderStatusForm = ([status, label]) =>
      renderForm(async () => {
        showStatus((await patchJson(path, { status })).status);
        statusForms.focus();
      }, h("button", label));
    setChildren(statusBadge, renderCaseStatus(currentStatus));
    const actions = Object.entries(STATUS_ACTIONS).filter(([status]) => status !== currentStatus);
    setChildren(statusForms, actions.map(renderStatusForm));
  }

  showStatus(fraudCase.status);
  const { voiceprints } = fraudCase;
  const target = { Case: formatCaseName(fraudCase.id), Accounts: formatDecimal(fraudCase.accounts) };
  const buildRow = (voiceprint) => [
    ...buildVoiceprintCells(voiceprint),
    renderCallActions(groupState, voiceprint, listingStatus),
  ];
  const isTruncated = voiceprints.length < fraudCase.calls + fraudCase.enrollments;
  return [
    renderStatistics({
      Status: statusBadge,
      Accounts: formatDecimal(fraudCase.accounts),
      "Failed calls": formatDecimal(fraudCase.calls),
      Enrollments: formatDecimal(fraudCase.enrollments),
    }),
    renderCard(
      "Your finding",
      h("p.muted", "The status blocks nobody. To stop this voice, add it to a watchlist."),
      h("div.actions", statusForms, renderListingButton(groupState, path, target, listingStatus)),
      listingStatus,
    ),
    renderCard(
      "Where this voice was heard",
      renderHint(
        `The case was opened on ${formatDateTime(fraudCase.created_at)}. Failed calls have no audio to play.`,
        isTruncated && ` These are its newest ${formatDecimal(voiceprints.length)} voiceprints.`,
      ),
      await renderArrayTable("Voiceprints", [...VOICEPRINT_COLUMNS, "Actions"], voiceprints, buildRow),
    ),
  ];
}
