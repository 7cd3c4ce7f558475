import { buildPath, uploadAudio } from "../api.js";
import { openLiveCall } from "../audio/live-call.js";
import { renderRecorder } from "../audio/recorder.js";
import { createAsyncContainer } from "../components/async-state.js";
import { describeChannel, getOfferedChannels, renderChannelButtons } from "../components/channel-prompt.js";
import {
  renderCard,
  renderField,
  renderHeading,
  renderHint,
  renderName,
  revealElement,
} from "../components/elements.js";
import { renderUnlessGroupEmpty } from "../components/empty-group.js";
import { renderExplanation } from "../components/explanation.js";
import { renderResultCard } from "../components/result-card.js";
import { createSpeakerInput } from "../components/speaker-input.js";
import { h } from "../dom.js";
import { getSingleFile, renderDropZone } from "../files/drop-zone.js";
import { isCurrentUserSpeaker } from "../session.js";

const PROMPT = "Say anything for a few seconds: what you had for breakfast, or how you got here today.";
const UNVERIFIABLE_REASONS = ["not_enrolled", "opted_out"];

/** `state.attempt` has the latest `result`, its `claimedSpeaker`, and for a file its `file`, `channel` and `channels`. */
export function renderIdentifyPage({ group, speaker, signal, state }) {
  const claimInput = createSpeakerInput(group, signal, { value: state.claim ?? speaker, placeholder: "Optional" });
  claimInput.input.addEventListener("input", () => (state.claim = claimInput.input.value));
  const resultContainer = createAsyncContainer({ "aria-live": "polite" });
  let activeCall;

  function renderAttempt({ result: response, claimedSpeaker, file, channel, channels, isLive }) {
    const otherChannels = channels?.filter((other) => other !== channel);
    const channelButtons = channels && renderChannelButtons(otherChannels, selectChannel);
    function selectChannel(selectedChannel) {
      showAttempt((loadSignal) => recognizeFile({ file, channel: selectedChannel, channels }, loadSignal));
    }
    if (!response)
      return renderCard(
        "Which side is the caller on?",
        h("p", renderName(file.name), " has a different speaker on each side."),
        channelButtons,
      );
    const result = { ...response, verification: Boolean(claimedSpeaker) };
    const source = file && [renderName(file.name), channels && `, ${describeChannel(channel)}`];
    const isCurrentUser = !file && isCurrentUserSpeaker(group, result.speaker);
    const explanationAttributes = {
      "aria-live": "off",
      open: state.isExplanationOpen,
      ontoggle: ({ target }) => (state.isExplanationOpen = target.open),
    };
    return [
      renderResultCard(result, { claimedSpeaker, isCurrentUser, isLive, source }),
      channelButtons,
      !isLive &&
        h("details.card", explanationAttributes, h("summary", "Explain this answer"), renderExplanation(result)),
    ];
  }

  async function showAttempt(loadAttempt, loadingText = "Checking the recording…", { shouldReveal = true } = {}) {
    state.attempt = null;
    const hadFocus = resultContainer.contains(document.activeElement);
    const loadPromise = resultContainer.loadContent(async (loadSignal) => {
      const attempt = await loadAttempt(loadSignal);
      loadSignal.throwIfAborted();
      if (!attempt.isLive) state.attempt = attempt;
      return renderAttempt(attempt);
    }, loadingText);
    if (hadFocus) Object.assign(resultContainer, { tabIndex: -1 }).focus();
    await loadPromise;
    if (shouldReveal && !signal.aborted) revealElement(resultContainer);
  }

  async function recognizeFile(upload, loadSignal) {
    const claimedSpeaker = claimInput.getName();
    const path = claimedSpeaker
      ? buildPath`groups/${group}/speakers/${claimedSpeaker}/verify`
      : buildPath`groups/${group}/identify`;
    try {
      const result = await uploadAudio(path, [upload.file], { channel: upload.channel }, { signal: loadSignal });
      return { ...upload, claimedSpeaker, result };
    } catch (error) {
      if (error.code !== "ambiguous_channel") throw error;
      return { file: upload.file, channels: getOfferedChannels(error) };
    }
  }

  const handleFiles = (entriesPromise) =>
    showAttempt(async (loadSignal) => recognizeFile({ file: await getSingleFile(entriesPromise) }, loadSignal));

  async function startCall(sampleRateHz, stopRecording) {
    const claimedSpeaker = claimInput.getName() || undefined;
    const call = await openLiveCall(group, claimedSpeaker, sampleRateHz, (result) => {
      if (signal.aborted || activeCall !== call) return;
      const shouldReveal = result.decision === "match" && call.previousDecision !== "match";
      call.previousDecision = result.decision;
      showAttempt(() => ({ result, claimedSpeaker, isLive: true }), null, { shouldReveal });
      if (result.decision === "unknown" || UNVERIFIABLE_REASONS.includes(result.reason)) stopRecording();
    });
    activeCall = Object.assign(call, { claimedSpeaker });
    state.attempt = null;
    resultContainer.loadContent(() => null, null);
    const handleCallEnd = () => activeCall === call && stopRecording();
    call.finalResult.then(handleCallEnd, handleCallEnd);
    if (signal.aborted) call.endCall();
    signal.addEventListener("abort", () => activeCall === call && finishCall());
    return call.sendFrame;
  }

  function finishCall() {
    const { endCall, finalResult, claimedSpeaker } = activeCall;
    activeCall = null;
    endCall();
    showAttempt(async () => ({ result: await finalResult, claimedSpeaker }), "Waiting for the final result…");
  }

  if (state.attempt) resultContainer.loadContent(() => renderAttempt(state.attempt), null);
  const claimHint = renderHint(
    "Enter a name to verify that claim; a failed verification counts toward the speaker's lockout. ",
    "Leave it empty to search the whole group.",
  );
  return [
    renderHeading("Who is speaking?", "Identify a caller, or verify who they claim to be."),
    renderUnlessGroupEmpty(group, () => [
      h("div.claim", renderField("Claimed identity", claimInput.input), claimInput.suggestions, claimHint),
      h(
        "div.split",
        renderCard(
          "Speak now",
          h("blockquote", PROMPT),
          renderRecorder({ labels: ["Start listening", "Stop"], signal, onStart: startCall, onFinish: finishCall }),
        ),
        renderCard("Or use a recording", renderDropZone("Drop an audio file here.", handleFiles)),
      ),
      resultContainer,
    ]),
  ];
}
