import { buildPath, getJson, uploadAudio } from "../api.js";
import { renderArrayTable } from "../components/array-table.js";
import { createAsyncContainer } from "../components/async-state.js";
import { describeChannel, getOfferedChannels, renderChannelButtons } from "../components/channel-prompt.js";
import { renderCard, renderHeading, renderHint, renderName, renderNotice, revealElement } from "../components/elements.js";
import { renderHintedField, renderSelect } from "../components/form-controls.js";
import { renderGroupView } from "../components/group-view.js";
import {
  buildVoiceprintCells,
  renderCaseLink,
  renderCasesDisabledNotice,
  VOICEPRINT_COLUMNS,
} from "../components/voiceprints.js";
import { h } from "../dom.js";
import { getSingleFile, renderDropZone } from "../files/drop-zone.js";
import { formatCount, formatDateTime, formatDecimal } from "../format.js";
import { buildPageUrl } from "../session.js";

const MATCH_LIMIT = 100;
const RATE_OPTIONS = [
  ["0.001", "Strict (0.1%)"],
  ["0.01", "Normal (1%)"],
  ["0.1", "Broad (10%)"],
];

// `state` has the chosen `file` and `rate`, a stereo file's `channel` and `channels`, and the latest `result`.
export function renderVoiceSearchPage({ group, call, state }) {
  const subtitle = "Find a voice among the failed calls and enrollments. The audio is not kept.";
  return [
    renderHeading("Search by voice", subtitle, h("a.button", { href: buildPageUrl("cases") }, "All cases")),
    renderGroupView(group, (groupState) => [renderCasesDisabledNotice(groupState), renderSearch(group, call, state)]),
  ];
}

function renderSearch(group, callId, state) {
  const results = createAsyncContainer({ "aria-live": "polite" });
  const rateSelect = renderSelect({ onchange: repeatSearch }, RATE_OPTIONS, state.rate ?? "0.01");

  async function searchVoice(signal) {
    Object.assign(state, { rate: rateSelect.value, result: null });
    const query = { false_match_rate: state.rate, limit: MATCH_LIMIT };
    if (state.file) {
      const { file, channel, channels } = state;
      try {
        const found = await uploadAudio(buildPath`groups/${group}/voice-search`, [file], { ...query, channel }, { signal });
        state.result = { ...found, source: channels ? `${file.name}, ${describeChannel(channel)}` : file.name };
      } catch (error) {
        if (error.code !== "ambiguous_channel") throw error;
        state.channels = getOfferedChannels(error);
        return [h("p", error.message), renderChannelChoice()];
      }
    } else {
      const path = buildPath`groups/${group}/failed-calls/${callId}`;
      const [call, found] = await Promise.all([getJson(path), getJson(`${path}/similar`, query, { signal })]);
      state.result = { ...found, source: `the call of ${formatDateTime(call.created_at)} that claimed ${call.speaker}` };
    }
    return renderOutput();
  }

  async function renderOutput() {
    return [await renderResult(state.result), state.channels && renderChannelChoice()];
  }

  function renderChannelChoice() {
    const otherChannels = state.channels.filter((channel) => channel !== state.channel);
    return renderChannelButtons(otherChannels, (channel) => {
      state.channel = channel;
      repeatSearch();
    });
  }

  function repeatSearch() {
    if (state.file || callId) results.loadContent(searchVoice, "Searching…");
  }

  async function handleFiles(entriesPromise) {
    await results.loadContent(async (signal) => {
      Object.assign(state, { file: await getSingleFile(entriesPromise), channel: null, channels: null });
      return searchVoice(signal);
    }, "Searching…");
    revealElement(results);
  }

  if (state.result) results.loadContent(renderOutput, null);
  else repeatSearch();
  const rateField = renderHintedField("Strictness", rateSelect, "The target chance of also finding another voice.");
  const options = h("div.stack", rateField);
  const dropZone = !callId && renderDropZone("Drop a recording of the voice.", handleFiles);
  return [h("section.card", { "aria-label": "Search" }, h("div.split", dropZone, options)), results];
}

async function renderResult({ source, matches, searched, unsearched }) {
  const buildRow = (match) => [
    ...buildVoiceprintCells(match),
    formatDecimal(match.score, 2),
    renderCaseLink(match.case_id),
  ];
  const columns = [...VOICEPRINT_COLUMNS, "Similarity", "Case"];
  return renderCard(
    ["Voices like ", renderName(source)],
    renderHint(
      `${formatCount(searched, "voiceprint")} searched.`,
      matches.length === MATCH_LIMIT && ` These are the best ${MATCH_LIMIT} matches.`,
    ),
    unsearched > 0 &&
      renderNotice("warn", `Not searched, because another model made them: ${formatCount(unsearched, "voiceprint")}.`),
    await renderArrayTable("Matches", columns, matches, buildRow, "This voice was not found."),
  );
}
