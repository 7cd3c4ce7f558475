import { buildPath, getJson, ignoreErrorCode } from "../api.js";
import { createAsyncContainer } from "../components/async-state.js";
import {
  renderBadge,
  renderCard,
  renderEmptyState,
  renderField,
  renderHeading,
  renderHint,
  renderName,
  renderNotice,
  renderSpeakerLink,
  renderStatistics,
  renderTable,
} from "../components/elements.js";
import { renderEmptyGroup } from "../components/empty-group.js";
import { renderEngineNotice } from "../components/engine-notice.js";
import { fetchGroup } from "../components/group-view.js";
import { renderPaginatedTable } from "../components/paginated-table.js";
import { renderPolledView } from "../components/polled-view.js";
import { renderFlagBadges } from "../components/quality.js";
import { addTypingListener } from "../components/speaker-input.js";
import { h, setChildren } from "../dom.js";
import { formatDecimal, formatPercent, formatSeconds } from "../format.js";
import { replaceRouteParams } from "../navigation.js";
import { buildPageUrl, hasScope } from "../session.js";

const PAGE_SIZE = 15;
const REPORT_LIMIT = 50;
const POLL_INTERVAL_MS = 3000;

const isTraining = (groupState) => groupState.rebuilding || groupState.trained_revision < groupState.revision;

export function renderGroupPage({ group, search, signal }) {
  const body = h("div.async-container");
  const reportContainer = createAsyncContainer();
  let hasSpeakers, reportedRevision;

  /** The list is rendered once, so that polling does not interrupt a search. The report follows each training. */
  function updateBody(groupState) {
    if (hasSpeakers !== groupState?.speakers > 0) {
      hasSpeakers = groupState?.speakers > 0;
      setChildren(
        body,
        hasSpeakers ? [renderSpeakerList(group, search, signal), reportContainer] : renderEmptyGroup(group),
      );
    }
    if (hasSpeakers && hasScope("admin") && reportedRevision !== groupState.trained_revision) {
      reportedRevision = groupState.trained_revision;
      reportContainer.loadContent((loadSignal) => loadReport(group, loadSignal), null);
    }
  }

  const summary = renderPolledView({
    load: (loadSignal) => fetchGroup(group, loadSignal),
    render(groupState) {
      updateBody(groupState);
      return hasSpeakers && renderSummary(groupState);
    },
    signal,
    intervalMs: POLL_INTERVAL_MS,
  });
  const enrollLink = h("a.button.primary", { href: buildPageUrl("enrol") }, "Enroll a speaker");
  return [renderHeading("Speakers", ["The people enrolled in ", renderName(group), "."], enrollLink), summary, body];
}

function renderSummary(groupState) {
  return [
    renderStatistics({
      Speakers: formatDecimal(groupState.speakers),
      Voiceprints: groupState.training_error ? "Failing" : isTraining(groupState) ? "Training" : "Up to date",
      Mode: groupState.mode === "passphrase" ? "Passphrase" : "Free speech",
      "False-match rate": formatPercent(groupState.false_match_rate),
    }),
    renderEngineNotice(groupState.engine),
    groupState.training_error &&
      renderNotice("bad", `Training failed, and will be retried: ${groupState.training_error}`),
  ];
}

function renderSpeakerList(group, initialSearch, signal) {
  const speakerList = createAsyncContainer();
  const searchInput = h("input", { type: "search", maxlength: 128, value: initialSearch, autocomplete: "off" });
  addTypingListener(searchInput, signal, () => {
    replaceRouteParams({ search: searchInput.value.trim() });
    speakerList.loadContent(loadSpeakers, null);
  });

  function loadSpeakers(loadSignal) {
    const search = searchInput.value.trim();
    const emptyMessage = "No speaker's name contains that text, whatever its case or accents.";
    if (search.includes("/") || /^\.\.?$/.test(search))
      return renderEmptyState("Enter a part of a name, without a slash.");
    const fetchPage = async (after) => {
      const query = { search, after, limit: PAGE_SIZE };
      const page = await getJson(buildPath`groups/${group}/speakers`, query, { signal: loadSignal });
      const rows = page.speakers.map((speaker) => [
        renderSpeakerLink(speaker.speaker),
        speaker.speech_seconds ? formatSeconds(speaker.speech_seconds) : renderBadge("warn", "None in use"),
        speaker.consent ? renderName(speaker.consent) : h("span.muted", "Not recorded"),
      ]);
      return { rows, next: page.next };
    };
    return renderPaginatedTable("Speakers", ["Speaker", "Speech", "Consent"], fetchPage, emptyMessage);
  }
  speakerList.loadContent(loadSpeakers);
  return h("section.card", renderField("Search by name", searchInput), speakerList);
}

async function loadReport(group, signal) {
  const report = await getJson(buildPath`groups/${group}/report`, { limit: REPORT_LIMIT }, { signal })
    .catch(ignoreErrorCode("not_trained"))
    .catch(ignoreErrorCode("no_speakers"));
  return (
    report &&
    h(
      "div.two-columns",
      renderCard("Weak enrollments", renderWeakEnrollments(report.weak_enrolments)),
      renderCard("Confusable pairs", renderConfusablePairs(report.confusable_pairs)),
    )
  );
}

const describeTruncation = (items) => items.length === REPORT_LIMIT && ` These are the worst ${REPORT_LIMIT}.`;

function renderWeakEnrollments(enrollments) {
  if (!enrollments.length) return renderEmptyState("Everyone has enough clear speech.");
  const rows = enrollments.map((enrollment) => [
    renderSpeakerLink(enrollment.speaker),
    h("span.badges", formatSeconds(enrollment.speech_seconds), renderFlagBadges(enrollment.flags)),
  ]);
  return [
    renderHint("Too little speech, or a doubtful recording.", describeTruncation(enrollments)),
    renderTable("Weak enrollments", ["Speaker", "Speech"], rows),
  ];
}

function renderConfusablePairs(pairs) {
  if (!pairs.length) return renderEmptyState("No two speakers were mistaken for each other.");
  const rows = pairs.map(({ speakers, share }) => [...speakers.map(renderSpeakerLink), formatPercent(share)]);
  return [
    renderHint("How much of one speaker's speech is accepted as the other's.", describeTruncation(pairs)),
    renderTable("Confusable pairs", ["Speaker", "Sounds like", "Share"], rows),
  ];
}
