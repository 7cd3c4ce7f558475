// Playback, confirmation and erasure of a stored recording, for the speaker page and the queue of held recordings.

import { buildPath, deleteResource, fetchAudioUrl, getJson, postJson } from "../api.js";
import { h, setChildren } from "../dom.js";
import { formatDateTime, formatDecimal, formatSeconds } from "../format.js";
import { clearPageStates } from "../navigation.js";
import { hasScope } from "../session.js";
import { renderActor } from "./actor.js";
import { renderForm } from "./async-state.js";
import { renderDialogButton } from "./dialog.js";
import { renderCard, renderHint, renderName } from "./elements.js";
import { renderPropertyList } from "./property-list.js";
import { isIdentityFlag, renderFlagNotices } from "./quality.js";

// In the functions below, `item` is {group, speaker, recording}.
const buildRecordingPath = ({ group, speaker, recording }) =>
  buildPath`groups/${group}/speakers/${speaker}/recordings/${recording.id}`;

const describeTarget = ({ group, speaker, recording }) => ({
  Speaker: speaker,
  Group: group,
  Recording: `${formatSeconds(recording.speech_seconds)} of speech, added ${formatDateTime(recording.created_at)}`,
  Reference: recording.reference,
});

export const needsReview = ({ held, flags }) => held && !flags.includes("below_min_speech");

export const renderReference = ({ reference }) => (reference ? renderName(reference) : h("span.muted", "None"));

export function renderUploader({ uploader, uploader_type: type, flags }) {
  if (uploader) return renderActor(uploader, type);
  return h("span.muted", flags.includes("voiceprint_update") ? "A verified call" : "Not recorded");
}

/** The audio is fetched only on request, because each download is audited. `loadItem` resolves to an item or null. */
function renderPlayer(label, loadItem, signal) {
  const node = h("div.player");
  async function loadAudio() {
    const item = await loadItem();
    if (!item) return setChildren(node, renderHint("The speaker has no recording in use."));
    const src = await fetchAudioUrl(`${buildRecordingPath(item)}/audio`, {}, { signal });
    const pauseOthers = () => document.querySelectorAll("audio").forEach((other) => other !== audio && other.pause());
    const audio = h("audio", { src, controls: true, autoplay: true, "aria-label": label, onplay: pauseOthers });
    setChildren(node, audio);
    audio.focus();
  }
  return setChildren(node, renderForm(loadAudio, h("button", label)));
}

export const renderRecordingPlayer = (item, signal) => renderPlayer("Listen", () => item, signal);

/** Returns the speaker's oldest recording in use, which later ones were checked against. */
async function loadEnrolledItem({ group, speaker }, signal) {
  const { recordings } = await getJson(
    buildPath`groups/${group}/speakers/${speaker}`,
    { fit_models: false },
    { signal },
  );
  const recording = recordings.find(({ held }) => !held);
  return recording && { group, speaker, recording };
}

/** `onChange` receives the confirmed recording, or null after an erasure. */
export function renderRecordingActions(item, onChange) {
  const [target, path] = [describeTarget(item), buildRecordingPath(item)];
  const confirmDialog = {
    title: "Is this the speaker's own voice?",
    target,
    body: h("p", "Once the recording is in use, whoever speaks in it can be accepted as this speaker."),
    confirmLabel: "Confirm",
    variant: "primary",
  };
  const eraseDialog = {
    title: "Erase this recording?",
    target,
    body: h("p", "This cannot be undone."),
    confirmLabel: "Erase",
  };
  async function eraseRecording() {
    await deleteResource(path);
    clearPageStates();
    onChange(null);
  }
  const canConfirm = needsReview(item.recording) || item.recording.flags.some(isIdentityFlag);
  return h(
    "div.actions",
    canConfirm &&
      renderDialogButton("Confirm…", confirmDialog, async () => onChange(await postJson(`${path}/confirm`))),
    renderDialogButton("Erase…", eraseDialog, eraseRecording),
  );
}

/** Shows what a reviewer needs: why the recording is held, where it came from, and both voices. */
export function renderReviewCard(title, item, signal, onChange) {
  const { recording } = item;
  const isAdmin = hasScope("admin");
  const details = renderPropertyList([
    ["Added", formatDateTime(recording.created_at)],
    ["Uploaded by", isAdmin && renderUploader(recording)],
    ["Reference", renderReference(recording)],
    [
      "Audio",
      `${formatSeconds(recording.speech_seconds)} of speech, ${formatDecimal(recording.snr_db)} dB above the noise`,
    ],
  ]);
  const players =
    isAdmin &&
    renderPropertyList([
      ["Held recording", renderRecordingPlayer(item, signal)],
      ["Enrolled voice", renderPlayer("Listen to compare", () => loadEnrolledItem(item, signal), signal)],
    ]);
  return renderCard(
    title,
    renderFlagNotices(recording.flags),
    h("div.two-columns.review", details, players),
    isAdmin ? renderRecordingActions(item, onChange) : renderHint("An administrator can confirm or erase it."),
  );
}
