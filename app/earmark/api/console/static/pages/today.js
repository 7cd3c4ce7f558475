// The supervisor's page: what needs attention in a group now. It shows the parts that the user's scopes can read.

import { buildPath, getJson, ignoreErrorCode } from "../api.js";
import { countDecisions, formatAcceptance, renderDecisionChart, sumCounts } from "../components/decision-chart.js";
import {
  renderBadge,
  renderEmptyState,
  renderHeading,
  renderHint,
  renderName,
  renderSpeakerLink,
  renderTable,
} from "../components/elements.js";
import { renderEmptyGroup } from "../components/empty-group.js";
import { renderPolledView } from "../components/polled-view.js";
import { renderFlagBadges } from "../components/quality.js";
import { renderUnlockButton } from "../components/unlock-button.js";
import { h } from "../dom.js";
import { formatDecimal, formatDuration, formatIdentifier, formatTime } from "../format.js";
import { describeCall, listRisks } from "../panel/call-status.js";
import { buildPageUrl, hasScope } from "../session.js";

const MAX_ROWS = 5;
const MAX_COUNT = 100; // of each list that is requested
const ACCEPTANCE_MAX_AGE_MS = 30_000; // counting a week's records costs much more than the other requests
const PERIODS = {
  day: { label: "24 hours", intervals: 24, intervalSeconds: 3600 },
  week: { label: "7 days", intervals: 7, intervalSeconds: 86400 },
};

export function renderTodayPage({ group, period: periodName, signal, state }) {
  const period = Object.hasOwn(PERIODS, periodName) ? PERIODS[periodName] : PERIODS.day;
  const groupPath = buildPath`groups/${group}`;
  let cachedAcceptance, acceptanceLoadedAtMs;

  async function loadAcceptance(requestSignal) {
    if (cachedAcceptance && Date.now() - acceptanceLoadedAtMs < ACCEPTANCE_MAX_AGE_MS) return cachedAcceptance;
    const query = { since: getPeriodStart(period), intervals: period.intervals, interval_seconds: period.intervalSeconds };
    cachedAcceptance = await getJson(`${groupPath}/acceptance`, query, { signal: requestSignal });
    acceptanceLoadedAtMs = Date.now();
    return cachedAcceptance;
  }

  async function loadOverview(requestSignal) {
    const getList = (name, query) => getJson(`${groupPath}/${name}`, { limit: MAX_COUNT, ...query }, { signal: requestSignal });
    const [lockouts, held, calls, cases, acceptance] = await Promise.all([
      getList("lockouts"),
      hasScope("admin") && getList("held-recordings"),
      ...(hasScope("analyst") ? [getList("calls"), getList("cases", { status: "open" }), loadAcceptance(requestSignal)] : []),
    ]);
    // The durations of calls change although the calls do not.
    return { lockouts, held, calls, cases, acceptance, nowMs: calls?.total ? Date.now() : null };
  }

  function renderOverview(overview, { isStale }) {
    if (!overview) return renderEmptyGroup(group);
    const { lockouts, held, calls, acceptance } = overview;
    const series = acceptance && selectSeries(acceptance.intervals);
    return [
      renderTiles(overview, series, period),
      calls && renderLiveCalls(calls, state, isStale),
      h("div.card-grid", held && renderHeldRecordings(held), renderLockouts(lockouts, group, state, view.refresh)),
      series && renderAcceptance(series, period),
    ];
  }

  const load = (requestSignal) => loadOverview(requestSignal).catch(ignoreErrorCode("group_not_found"));
  const view = renderPolledView({ load, render: renderOverview, signal });
  return [renderHeading("Today", ["What needs attention in ", renderName(group), "."]), view];
}

/** The last interval is the current hour or day, in the user's time zone. */
function getPeriodStart(period) {
  const start = new Date();
  if (period === PERIODS.day) start.setMinutes(0, 0, 0);
  else start.setHours(0, 0, 0, 0);
  return new Date(start - (period.intervals - 1) * period.intervalSeconds * 1000).toISOString();
}

/** Acceptance is that of verifications, unless the group has only identifications. */
function selectSeries(intervals) {
  const sumField = (field) => sumCounts(intervals.map((interval) => interval[field]));
  const isVerification = countDecisions(sumField("verifications")) > 0 || !countDecisions(sumField("identifications"));
  const noun = isVerification ? "verification" : "identification";
  return { intervals, isVerification, noun, field: `${noun}s`, totals: sumField(`${noun}s`) };
}

function renderTiles({ lockouts, held, calls, cases }, series, period) {
  const formatPageCount = (items, { next }) => `${formatDecimal(items.length)}${next ? "+" : ""}`;
  const renderTile = (label, value, caption, { href, variant } = {}) =>
    h(
      `${href ? "a" : "div"}.card.tile${variant ? `.${variant}` : ""}`,
      { href },
      h("span", label),
      h("strong", value),
      h("span", caption),
    );
  const riskCount = calls?.calls.filter((call) => listRisks(call).length).length;
  const hitCount = series?.intervals.reduce((sum, interval) => sum + interval.watchlist_hits, 0);
  const since = series?.intervals[0].since;
  return h(
    "div.tiles",
    calls && renderTile("Live calls", formatDecimal(calls.total), `${riskCount || "None"} with a risk`),
    series &&
      renderTile("Accepted", countDecisions(series.totals) ? formatAcceptance(series.totals) : "–", `Last ${period.label}`, {
        href: buildPageUrl("records", { since, verification: series.isVerification }),
      }),
    held &&
      renderTile("Held recordings", formatPageCount(held.recordings, held), "Review", {
        href: buildPageUrl("held"),
        variant: held.recordings.length && "warn",
      }),
    renderTile("Lockouts", formatDecimal(lockouts.total), "In force now", { variant: lockouts.total && "warn" }),
    series &&
      renderTile("Watchlist hits", formatDecimal(hitCount), `Last ${period.label}`, {
        href: buildPageUrl("records", { since, watchlist_hit: true }),
        variant: hitCount && "bad",
      }),
    cases &&
      renderTile("Open cases", formatPageCount(cases.cases, cases), "Investigate", {
        href: buildPageUrl("cases", { status: "open" }),
        variant: cases.cases.length && "bad",
      }),
  );
}

const renderSection = (title, action, ...body) => h("section.card", h("div.card-header", h("h2", title), action), body);

/** Shows the first rows, and the others in a disclosure whose state survives a refresh. */
function renderLongTable(label, columns, rows, total, state) {
  const moreRows = rows.slice(MAX_ROWS);
  const handleToggle = ({ target }) => (state[label] = target.open);
  return [
    renderTable(label, columns, rows.slice(0, MAX_ROWS)),
    moreRows.length > 0 &&
      h(
        "details",
        { open: Boolean(state[label]), ontoggle: handleToggle },
        h("summary.hint", `${moreRows.length} more`),
        renderTable(`More ${label.toLowerCase()}`, columns, moreRows),
        total > rows.length && renderHint(`These are the first ${rows.length} of ${formatDecimal(total)}.`),
      ),
  ];
}

/** If `isStale`, no match is shown, because it may have been withdrawn since. */
function renderLiveCalls({ calls, total }, state, isStale) {
  const rows = calls.map((call) => {
    const isStaleMatch = isStale && call.decision === "match";
    const { variant, title } = describeCall(isStaleMatch ? { ...call, decision: "inconclusive", reason: "stale" } : call);
    const [speaker, risks] = [call.speaker ?? call.claimed_speaker, listRisks(call)];
    const href = hasScope("identify")
      ? buildPageUrl("call", { call: call.call_id })
      : buildPageUrl("records", { reference: call.call_id });
    const hasSpeakerPage = call.speaker || call.decision === "unknown";
    return [
      h("a", { href }, renderName(call.call_id)),
      speaker ? (hasSpeakerPage ? renderSpeakerLink : renderName)(speaker) : "–",
      renderBadge(variant, title),
      risks.length ? h("span.badges", risks.map((risk) => renderBadge(...risk))) : "–",
      formatDuration((Date.now() - Date.parse(call.created_at)) / 1000),
    ];
  });
  const table = renderLongTable("Live calls", ["Call", "Customer", "Result", "Risk", "Duration"], rows, total, state);
  return renderSection("Live calls", null, total ? table : renderEmptyState("No call is in progress."));
}

function renderHeldRecordings({ recordings }) {
  if (!recordings.length) return renderSection("Held recordings", null, renderEmptyState("Nothing awaits review."));
  const rows = recordings
    .slice(0, MAX_ROWS)
    .map(({ speaker, flags, created_at: createdAt }) => [
      renderSpeakerLink(speaker),
      renderFlagBadges(flags),
      formatDuration((Date.now() - Date.parse(createdAt)) / 1000),
    ]);
  return renderSection(
    "Held recordings",
    h("a", { href: buildPageUrl("held") }, "Review all"),
    renderTable("Held recordings", ["Speaker", "Why", "Waiting"], rows),
  );
}

function renderLockouts({ lockouts, total }, group, state, onChange) {
  const rows = lockouts.map(({ speaker, failed_verifications: failureCount, throttled_until: throttledUntil }) => [
    renderSpeakerLink(speaker),
    hasScope("analyst")
      ? h("a", { href: buildPageUrl("records", { speaker }) }, `${failureCount} in a row`)
      : `${failureCount} in a row`,
    formatTime(throttledUntil),
    ...(hasScope("admin") ? [renderUnlockButton(group, speaker, onChange)] : []),
  ]);
  const columns = ["Speaker", "Failures", "Until", ...(hasScope("admin") ? ["Action"] : [])];
  const table = renderLongTable("Lockouts", columns, rows, total, state);
  return renderSection("Lockouts", null, total ? table : renderEmptyState("Nobody is locked out."));
}

function renderAcceptance({ intervals, isVerification, noun, field, totals }, period) {
  const isHourly = period === PERIODS.day;
  // The midpoint is on the interval's own day, even after a change to or from daylight saving time.
  const formatWeekday = ({ since, until }) =>
    new Date((Date.parse(since) + Date.parse(until)) / 2).toLocaleDateString("en", { weekday: "short" });
  const columns = intervals.map((interval) => ({
    label: isHourly ? formatTime(interval.since) : formatWeekday(interval),
    href: buildPageUrl("records", { since: interval.since, until: interval.until, verification: isVerification }),
    counts: interval[field],
  }));
  const periodLinks = Object.entries(PERIODS).map(([name, { label }]) =>
    h("a", { href: buildPageUrl("today", { period: name }), "aria-current": PERIODS[name] === period && "true" }, label),
  );
  return renderSection(
    `${formatIdentifier(field)} accepted`,
    h("div.period-links", periodLinks),
    countDecisions(totals)
      ? renderDecisionChart(columns, noun, { isHourly })
      : renderEmptyState(`There were no ${field} in the last ${period.label}.`),
  );
}
