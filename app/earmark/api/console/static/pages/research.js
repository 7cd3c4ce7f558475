// The charts and classifiers of the papers that Earmark implements.

import { buildPath, getJson, uploadAudio } from "../api.js";
import { renderSubspaceWeights, renderTrainingCurves } from "../components/advqsi.js";
import { createAsyncContainer, renderAsync, renderForm } from "../components/async-state.js";
import { getOfferedChannels, renderChannelButtons } from "../components/channel-prompt.js";
import { renderClassifierVotes } from "../components/classifier-votes.js";
import {
  renderCard,
  renderEmptyState,
  renderField,
  renderHeading,
  renderHint,
  renderName,
} from "../components/elements.js";
import { renderUnlessGroupEmpty } from "../components/empty-group.js";
import { createSpeakerInput } from "../components/speaker-input.js";
import { renderTradeOff } from "../components/trade-off.js";
import { renderVoiceMap } from "../components/voice-map.js";
import { h } from "../dom.js";
import { getSingleFile, renderDropZone } from "../files/drop-zone.js";
import { replaceRouteParams } from "../navigation.js";
import { hasScope, session } from "../session.js";

const NO_ADVQSI_MESSAGE = "This group has no trained ADVQSI classifier.";

export function renderResearchPage({ group, speaker, signal, state }) {
  const loadTrainingCurves = async () =>
    renderTrainingCurves(await getJson(buildPath`groups/${group}/report`, { limit: 1 }, { signal })) ||
    renderEmptyState(NO_ADVQSI_MESSAGE);
  const loadTradeOff = async () => renderTradeOff(await getJson(buildPath`groups/${group}`, {}, { signal }));
  return [
    renderHeading("Research", "The group's models, and the methods of the papers that Earmark implements."),
    renderUnlessGroupEmpty(group, () => [
      hasScope("admin") && renderCard("Map of the voices", renderVoiceMap(group)),
      hasScope("admin") && renderCard("What the false-match rate costs", renderAsync(loadTradeOff)),
      hasScope("identify") && session.permissions.scores && renderVotesCard(group, state),
      renderWeightsCard(group, speaker, signal),
      hasScope("admin") && renderCard("Training curves", renderAsync(loadTrainingCurves)),
    ]),
  ];
}

function renderVotesCard(group, state) {
  const container = createAsyncContainer({ "aria-live": "polite" });
  const showVotes = (entriesPromise, channel) =>
    container.loadContent(async (signal) => {
      const file = await getSingleFile(entriesPromise);
      try {
        state.votes = [await uploadAudio(buildPath`groups/${group}/fuse`, [file], { channel }, { signal }), file.name];
        return renderClassifierVotes(...state.votes);
      } catch (error) {
        if (error.code === "invalid_fusion") return renderEmptyState("This group keeps no other classifiers trained.");
        if (error.code !== "ambiguous_channel") throw error;
        const buttons = renderChannelButtons(getOfferedChannels(error), (side) => showVotes(entriesPromise, side));
        return [h("p", error.message), buttons];
      }
    }, "Running the classifiers…");
  if (state.votes) container.loadContent(() => renderClassifierVotes(...state.votes), null);
  return renderCard(
    "Each classifier's vote",
    renderHint("They can disagree with the group's engine, and each scores on a scale of its own."),
    renderDropZone("Drop an audio file here.", showVotes),
    container,
  );
}

function renderWeightsCard(group, initialSpeaker, signal) {
  const container = createAsyncContainer();
  const speakerInput = createSpeakerInput(group, signal, { value: initialSpeaker, required: true });
  const showWeights = (speaker) =>
    container.loadContent(async (loadSignal) => {
      const speakerState = await getJson(buildPath`groups/${group}/speakers/${speaker}`, {}, { signal: loadSignal });
      return [h("h3", renderName(speaker)), renderSubspaceWeights(speakerState) || renderEmptyState(NO_ADVQSI_MESSAGE)];
    });
  function handleSubmit() {
    replaceRouteParams({ speaker: speakerInput.getName() });
    showWeights(speakerInput.getName());
  }
  if (initialSpeaker) showWeights(initialSpeaker);
  return renderCard(
    "Subspace weights",
    renderForm(
      handleSubmit,
      h("div.input-group", renderField("Speaker", speakerInput.input), speakerInput.suggestions, h("button", "Show")),
    ),
    container,
  );
}
