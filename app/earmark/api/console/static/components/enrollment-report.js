// The progress of an `EnrollmentJob`, and the outcome of each speaker and file.

import { buildPath, getJson } from "../api.js";
import { h, setChildren } from "../dom.js";
import { formatEntryPath } from "../files/grouping.js";
import { formatCount, formatDecimal, formatSeconds } from "../format.js";
import { startPolling } from "../polling.js";
import { buildPageUrl, hasScope } from "../session.js";
import { renderSpinner } from "./async-state.js";
import { getOfferedChannels, renderChannelButtons } from "./channel-prompt.js";
import { renderBadge, renderName, renderNotice, renderTable, revealElement } from "./elements.js";
import { renderFlagBadges, renderFlagNotices, renderSpeechProgress } from "./quality.js";
import { needsReview } from "./recording-review.js";

const TRAINING_POLL_INTERVAL_MS = 1000;
// The badge variant, the badge text and the wording of a count.
const OUTCOMES = {
  enrolled: ["good", "Enrolled", "enrolled"],
  duplicate: ["plain", "Already stored", "already stored"],
  held: ["warn", "Held", "held"],
  failed: ["bad", "Failed", "failed"],
  unsent: ["plain", "Not sent", "not sent"],
};
const SPEAKER_TITLES = { enrolled: " is enrolled", held: ": the audio is held, and not in use" };

function getFileOutcome({ recording, errorMessage }) {
  if (!recording) return errorMessage ? "failed" : "unsent";
  return recording.held ? "held" : recording.duplicate ? "duplicate" : "enrolled";
}

function getSpeakerOutcome({ entries }) {
  const outcomes = new Set(entries.map(getFileOutcome));
  return outcomes.has("duplicate") ? "enrolled" : Object.keys(OUTCOMES).find((outcome) => outcomes.has(outcome));
}

const renderOutcomeBadge = (outcome) => renderBadge(...OUTCOMES[outcome].slice(0, 2));
const isFileInUse = (entry) => ["enrolled", "duplicate"].includes(getFileOutcome(entry));

/** Returns, for example, "28 files enrolled, 1 failed". */
function describeOutcomes(outcomes, noun) {
  const counts = Object.entries(OUTCOMES)
    .map(([name, [, , wording]]) => [outcomes.filter((outcome) => outcome === name).length, wording])
    .filter(([count]) => count);
  return counts
    .map(([count, wording], index) => `${index ? formatDecimal(count) : formatCount(count, noun)} ${wording}`)
    .join(", ");
}

function renderSpeakerFiles({ entries, enrollment }) {
  const rows = entries.map((entry) => [
    renderName(formatEntryPath(entry)),
    renderOutcomeBadge(getFileOutcome(entry)),
    h(
      "span.badges",
      entry.errorMessage,
      entry.recording && [
        `${formatSeconds(entry.recording.speech_seconds)} of speech`,
        renderFlagBadges(entry.recording.flags),
        entry.recording.sounds_like && h("span", "Sounds like ", renderName(entry.recording.sounds_like)),
      ],
    ),
  ]);
  return [
    enrollment?.speech_seconds > 0 && renderSpeechProgress(enrollment),
    renderFlagNotices(entries.flatMap(({ recording }) => recording?.flags ?? [])),
    renderTable("Files", ["File", "Outcome", "Details"], rows),
  ];
}

function renderSpeakerDetails(speaker) {
  const outcome = getSpeakerOutcome(speaker);
  const fileSummary = h("span.muted", describeOutcomes(speaker.entries.map(getFileOutcome), "file"));
  const body = h("div.stack");
  const isOpen = speaker.entries.some((entry) => ["held", "failed"].includes(getFileOutcome(entry)));
  const renderBody = () => setChildren(body, renderSpeakerFiles(speaker));
  if (isOpen) renderBody();
  return h(
    "details.speaker-outcome",
    { open: isOpen, ontoggle: renderBody },
    h("summary", h("span.badges", renderName(speaker.name), renderOutcomeBadge(outcome), fileSummary)),
    body,
  );
}

function renderSkippedFiles(skippedEntries) {
  const rows = skippedEntries.map((entry) => [renderName(formatEntryPath(entry)), entry.skipReason]);
  return (
    rows.length > 0 &&
    h(
      "details.speaker-outcome",
      h("summary", `${formatCount(rows.length, "file")} skipped`),
      renderTable("Skipped files", ["File", "Reason"], rows),
    )
  );
}

/** Shows that training is in progress, and then a link to try the new voiceprints. */
function renderTrainingStatus({ group, speakers }, signal) {
  const revision = speakers.reduce((max, { enrollment }) => Math.max(max, enrollment?.revision ?? 0), 0);
  const spinner = renderSpinner("Training…");
  const node = h("div", spinner);
  const controller = new AbortController();
  const showWarning = (message) => setChildren(node, renderNotice("warn", message));
  function handleGroupState({ trained_revision: trainedRevision, training_error: trainingError }) {
    if (trainedRevision >= revision) {
      controller.abort();
      setChildren(
        node,
        hasScope("identify") && h("a.button.primary", { href: buildPageUrl("identify") }, "Now try it"),
      );
    } else if (trainingError) showWarning("Training failed, and will be retried.");
    else if (!spinner.isConnected) setChildren(node, spinner);
  }
  startPolling({
    load: (loadSignal) => getJson(buildPath`groups/${group}`, {}, { signal: loadSignal }),
    onData: handleGroupState,
    onError: (error) => showWarning(error.message),
    signal: AbortSignal.any([signal, controller.signal]),
    shouldPoll: () => node.isConnected,
    intervalMs: TRAINING_POLL_INTERVAL_MS,
  });
  return node;
}

/** Each of `skippedEntries` has a `skipReason`. `onAddSpeech` receives a speaker's name. */
export function renderEnrollmentReport(job, skippedEntries, { signal, onRetry, onAddSpeech }) {
  const { speakers } = job;
  const isSingleSpeaker = speakers.length === 1;
  const renderSpeaker = isSingleSpeaker ? renderSpeakerFiles : renderSpeakerDetails;
  const containers = new Map(speakers.map((speaker) => [speaker, h("div.stack", renderSpeaker(speaker))]));
  const [title, status, actions] = [h("h2", { tabindex: -1 }), h("div.stack", { role: "status" }), h("div.actions")];
  const renderButton = (label, onClick) =>
    h("button", { onclick: () => (title.focus({ preventScroll: true }), onClick()) }, label);
  const stopButton = renderButton("Stop", () => job.stop());

  function updateProgress() {
    const speakerNumber = speakers.indexOf(job.currentSpeaker) + 1;
    setChildren(title, "Enrolling ", isSingleSpeaker ? renderName(speakers[0].name) : `${speakers.length} speakers`);
    const progressText = isSingleSpeaker ? "Checking the audio…" : `Speaker ${speakerNumber} of ${speakers.length}…`;
    setChildren(
      status,
      job.channelPrompt
        ? [
            renderNotice("warn", "Some files have a different speaker on each side. Which side is the customer on?"),
            renderChannelButtons(getOfferedChannels(job.channelPrompt.error), job.channelPrompt.choose),
          ]
        : renderSpinner(job.isStopped ? "Stopping…" : progressText),
    );
    if (!stopButton.isConnected) setChildren(actions, stopButton);
    if (job.channelPrompt) revealElement(status);
  }

  function updateSummary() {
    const entries = speakers.flatMap((speaker) => speaker.entries);
    const [speakerOutcomes, fileOutcomes] = [speakers.map(getSpeakerOutcome), entries.map(getFileOutcome)];
    const [{ name, enrollment }] = speakers;
    const variant = entries.every(isFileInUse) ? "good" : entries.some(({ recording }) => recording) ? "warn" : "bad";
    const isReviewNeeded = entries.some(({ recording }) => recording && needsReview(recording));
    const isEnrolled = speakerOutcomes.includes("enrolled");
    setChildren(
      title,
      isSingleSpeaker
        ? [renderName(name), SPEAKER_TITLES[speakerOutcomes[0]] ?? ": nothing was stored"]
        : describeOutcomes(speakerOutcomes, "speaker"),
    );
    setChildren(
      status,
      renderNotice(
        variant,
        `${describeOutcomes(fileOutcomes, "file")}.`,
        isReviewNeeded && " A held file is not used until an administrator confirms it.",
      ),
    );
    const renderLink = (label, page, params) => h("a.button", { href: buildPageUrl(page, params) }, label);
    setChildren(
      actions,
      isEnrolled && renderTrainingStatus(job, signal),
      entries.some(({ recording }) => !recording) && renderButton("Retry the remaining files", onRetry),
      isReviewNeeded && hasScope("admin") && renderLink("Review held recordings", "held"),
      isSingleSpeaker
        ? enrollment && [
            renderButton("Add more speech", () => onAddSpeech(name)),
            renderLink("See the recordings", "speaker", { speaker: name }),
          ]
        : renderLink("See the speakers", "group"),
    );
  }

  job.onChange = (speaker) => {
    if (speaker) setChildren(containers.get(speaker), renderSpeaker(speaker));
    (job.isRunning ? updateProgress : updateSummary)();
  };
  job.onChange();
  return h("section.card", title, status, actions, [...containers.values()], renderSkippedFiles(skippedEntries));
}
