import { getJson } from "../api.js";
import {
  renderBadge,
  renderCard,
  renderEmptyState,
  renderHeading,
  renderHint,
  renderName,
  renderNotice,
  renderStatistics,
  renderTable,
} from "../components/elements.js";
import { renderEngineNotice } from "../components/engine-notice.js";
import { renderPolledView } from "../components/polled-view.js";
import { h } from "../dom.js";
import { formatCount, formatDecimal, formatDuration, formatIdentifier } from "../format.js";
import { buildPageUrl } from "../session.js";

// The thresholds of deploy/alerts.yml.
const MAX_TRAINING_LAG_S = 600;
const MAX_REBUILD_S = 2 * 86400;

export function renderHealthPage({ signal }) {
  const load = (requestSignal) => getJson("status", {}, { signal: requestSignal });
  return [
    renderHeading("Health", "The engine, recent requests, training and workers."),
    renderPolledView({ load, render: renderOverview, signal }),
  ];
}

function renderOverview(status, { isStale }) {
  const { queue, training } = status;
  const alerts = listAlerts(status);
  return [
    alerts.length > 0 && h("div.stack", alerts),
    !alerts.length && !isStale && renderNotice("good", "Earmark is answering and training."),
    !status.notice && renderEngineNotice(status.engine),
    renderStatistics({
      Engine: status.engine,
      Version: status.version,
      Database: status.database,
      Groups: formatDecimal(status.groups),
      Speakers: formatDecimal(status.speakers),
    }),
    h(
      "div.two-columns",
      renderCard(
        "Queue",
        renderStatistics({ Running: queue.running, Waiting: queue.waiting, "Refuses at": queue.limit }),
      ),
      renderCard(
        "Training",
        renderStatistics({
          "Groups waiting": training.waiting_groups,
          "Longest wait": formatDuration(training.lag_seconds),
          Rebuilding: training.rebuilding_groups,
        }),
        renderTrainingGroups(status.training_groups),
      ),
    ),
    renderCard("Workers", renderWorkers(status.workers)),
    renderCard(
      "Latency",
      renderHint(
        "Over the last five minutes",
        status.processes > 1 && `, in one of ${status.processes} processes`,
        ".",
      ),
      renderLatency(status.latency),
    ),
  ];
}

const renderGroupLink = (group) => h("a", { href: buildPageUrl("group", { group }) }, renderName(group));

function renderTrainingAlert({ group, error, lag_seconds: lagSeconds, rebuild_seconds: rebuildSeconds }) {
  const link = renderGroupLink(group);
  if (error) return renderNotice("bad", "Training is failing in ", link, `: ${error}`);
  if (lagSeconds > MAX_TRAINING_LAG_S)
    return renderNotice("warn", "Training is ", formatDuration(lagSeconds), " behind in ", link, ".");
  return (
    rebuildSeconds > MAX_REBUILD_S &&
    renderNotice("warn", "The models of ", link, ` have been rebuilding for ${formatDuration(rebuildSeconds)}.`)
  );
}

function listAlerts({ notice: engineNotice, training_groups: trainingGroups, workers, latency, queue }) {
  const failureCount = Object.values(latency).reduce((sum, route) => sum + route.failures, 0);
  return [
    !workers.some((worker) => worker.alive) &&
      renderNotice("bad", "No worker is alive, so new enrollments are not trained."),
    queue.waiting >= queue.limit && renderNotice("bad", "The queue is full, so requests are being refused."),
    ...trainingGroups.map(renderTrainingAlert),
    failureCount > 0 &&
      renderNotice("warn", `${formatCount(failureCount, "request")} failed in the last five minutes.`),
    engineNotice && renderNotice("warn", engineNotice),
  ].filter(Boolean);
}

function renderTrainingGroups(groups) {
  const rows = groups.map(({ group, error, lag_seconds: lagSeconds, rebuild_seconds: rebuildSeconds }) => [
    renderGroupLink(group),
    error ? renderBadge("bad", "Failing") : renderBadge("plain", rebuildSeconds === null ? "Waiting" : "Rebuilding"),
    formatDuration(Math.max(lagSeconds, rebuildSeconds)),
  ]);
  return rows.length > 0 && renderTable("Groups in training", ["Group", "State", "For"], rows);
}

function renderWorkers(workers) {
  if (!workers.length) return renderEmptyState("No worker was heard from in the last hour.");
  const rows = workers.map((worker) => [
    `${worker.host} (${worker.id})`,
    worker.alive ? renderBadge("good", "Alive") : renderBadge("bad", "Silent"),
    `${formatDuration(worker.silent_seconds)} ago`,
    formatDecimal(worker.trainings),
    formatDecimal(worker.failures),
  ]);
  return renderTable("Workers", ["Worker", "State", "Last heard", "Trainings", "Failures"], rows);
}

function renderLatency(routes) {
  const sortedRoutes = Object.entries(routes).sort(([, a], [, b]) => b.requests - a.requests);
  if (!sortedRoutes.length) return renderEmptyState("There were no requests.");
  const rows = sortedRoutes.map(([route, { requests, failures, median_ms, p95_ms }]) => [
    formatIdentifier(route),
    formatDecimal(requests),
    formatDecimal(failures),
    `${formatDecimal(median_ms)} ms`,
    `${formatDecimal(p95_ms)} ms`,
  ]);
  return renderTable("Latency", ["Operation", "Requests", "Failed", "Median", "95% within"], rows);
}
