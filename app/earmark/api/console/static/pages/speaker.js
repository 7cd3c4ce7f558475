import { buildPath, deleteResource, downloadFile, getJson } from "../api.js";
import { renderAsync, renderForm } from "../components/async-state.js";
import { renderDialogButton } from "../components/dialog.js";
import {
  renderBadge,
  renderCard,
  renderCheckbox,
  renderEmptyState,
  renderHeading,
  renderName,
  renderNotice,
  renderStatistics,
  renderTable,
} from "../components/elements.js";
import { renderFlagBadges, renderSpeechProgress } from "../components/quality.js";
import {
  needsReview,
  renderRecordingActions,
  renderRecordingPlayer,
  renderReference,
  renderReviewCard,
  renderUploader,
} from "../components/recording-review.js";
import { renderUnlockButton } from "../components/unlock-button.js";
import { h, setChildren } from "../dom.js";
import { formatDateTime, formatSeconds } from "../format.js";
import { clearPageStates } from "../navigation.js";
import { startPolling } from "../polling.js";
import { buildPageUrl, hasScope, navigateTo, reloadPage } from "../session.js";

const TRAINING_POLL_INTERVAL_MS = 2000;

export function renderSpeakerPage({ group, speaker = "", signal }) {
  const speakerPath = buildPath`groups/${group}/speakers/${speaker}`;
  const loadSpeaker = (loadSignal) => getJson(speakerPath, { fit_models: false }, { signal: loadSignal });
  const renderLink = (label, page) => h("a.button", { href: buildPageUrl(page, { speaker }) }, label);

  const body = renderAsync(async () => {
    const speakerState = await loadSpeaker(signal);
    const items = speakerState.recordings.map((recording) => ({ group, speaker, recording }));
    return [
      renderSummary(speakerState, loadSpeaker, signal),
      renderLockout(group, speakerState),
      items
        .filter(({ recording }) => needsReview(recording))
        .map((item) => renderReviewCard("Held for review", item, signal, reloadPage)),
      renderCard(
        "Recordings",
        speakerState.more_speech_seconds > 0 && renderSpeechProgress(speakerState),
        renderRecordings(
          items.filter(({ recording }) => !needsReview(recording)),
          signal,
        ),
      ),
      hasScope("admin") &&
        h(
          "div.actions",
          renderForm(() => downloadFile(`${speakerPath}/export`, "speaker.zip"), h("button", "Export their data")),
          renderEraseButton(speakerPath, group, speaker),
        ),
    ];
  });
  return [
    renderHeading(
      renderName(speaker),
      ["A speaker in ", h("a", { href: buildPageUrl("group") }, renderName(group))],
      hasScope("identify") && renderLink("Verify a call", "identify"),
      renderLink("Add speech", "enrol"),
    ),
    body,
  ];
}

/** Polls while the voiceprint is being trained. */
function renderSummary(initialState, load, signal) {
  const node = h("div");
  let isTraining;
  function updateSummary({ trained, speech_seconds: speechSeconds, consent, expires_at: expiresAt }) {
    isTraining = !trained && speechSeconds > 0;
    setChildren(
      node,
      renderStatistics({
        Voiceprint: trained ? "Ready" : isTraining ? "Training" : "None",
        Speech: formatSeconds(speechSeconds),
        Consent: consent ? renderName(consent) : "Not recorded",
        Expires: expiresAt ? formatDateTime(expiresAt) : "Never",
      }),
    );
  }
  updateSummary(initialState);
  if (isTraining) {
    const onError = (error) => node.replaceChildren(node.firstChild, renderNotice("warn", error.message));
    const shouldPoll = () => isTraining;
    startPolling({ load, onData: updateSummary, onError, signal, shouldPoll, intervalMs: TRAINING_POLL_INTERVAL_MS });
  }
  return node;
}

function renderLockout(group, { speaker, throttled_until: throttledUntil }) {
  if (!throttledUntil || new Date(throttledUntil) <= new Date()) return null;
  return h(
    "div.notice.warn",
    h("span", `Locked out until ${formatDateTime(throttledUntil)}, after failed verifications.`),
    hasScope("admin") && renderUnlockButton(group, speaker, reloadPage),
  );
}

function renderRecordings(items, signal) {
  if (!items.length) return renderEmptyState("No recordings are in use.");
  const isAdmin = hasScope("admin");
  const rows = items.map((item) => {
    const { recording } = item;
    const badges = h(
      "span.badges",
      recording.held ? renderBadge("warn", "Held") : renderBadge("good", "In use"),
      recording.confirmed_flags.length > 0 && renderBadge("plain", "Confirmed"),
      renderFlagBadges(recording.flags),
    );
    return [
      formatDateTime(recording.created_at),
      formatSeconds(recording.speech_seconds),
      badges,
      renderReference(recording),
      ...(isAdmin
        ? [renderUploader(recording), renderRecordingPlayer(item, signal), renderRecordingActions(item, reloadPage)]
        : []),
    ];
  });
  const columns = ["Added", "Speech", "State", "Reference", ...(isAdmin ? ["Uploaded by", "Audio", "Actions"] : [])];
  return renderTable("Recordings", columns, rows);
}

function renderEraseButton(speakerPath, group, speaker) {
  const body = [
    h("p", "Their recordings and voiceprint are erased, and no answer names them again. This cannot be undone."),
    renderCheckbox("Also refuse to enroll this name again", { name: "opt_out" }),
  ];
  const target = { Speaker: speaker, Group: group };
  const dialogOptions = { title: "Erase this speaker?", target, body, confirmLabel: "Erase" };
  return renderDialogButton("Erase this speaker…", dialogOptions, async (fields) => {
    await deleteResource(speakerPath, { opt_out: fields.has("opt_out") });
    clearPageStates();
    navigateTo("group", { group });
  });
}
