// Results of the enrollment quality checks.

import { h } from "../dom.js";
import { formatCount, formatDecimal, formatIdentifier, formatSeconds } from "../format.js";
import { renderBar } from "./charts.js";
import { renderBadge, renderName, renderNotice } from "./elements.js";

const FLAG_DESCRIPTIONS = {
  noisy: ["Noisy", "Find a quieter place, or move nearer to the microphone."],
  clipped: ["Too loud", "The sound is distorted. Move back, or turn the microphone down."],
  sounds_like_another_speaker: ["Like another speaker", "This person may be enrolled under two names."],
  unlike_rest_of_upload: ["Unlike the other files", "Check that they are all of one person."],
  unlike_speaker: ["Unlike this speaker", "It is held back, unused, until an admin confirms it on the speaker's page."],
  may_have_several_voices: ["Perhaps several voices", "Only the speaker should be heard."],
  suspect_sample_rate: ["Perhaps the wrong sample rate", "Check that it plays at its natural speed."],
  below_min_speech: ["Too little speech", "It is held back until the speaker has the group's minimum of speech."],
  unconfirmed_voice: ["Unconfirmed voice", "The speaker's other calls do not have this voice, so it is held back."],
  voiceprint_update: ["From a verified call", "It was added to keep the voiceprint up to date."],
  synthetic_speech: ["Synthetic voice", "It may be cloned or generated. If it is held back, an admin can confirm it."],
  on_watchlist: ["On a watchlist", "The voice sounds like someone on a watchlist, so it is held back."],
  watchlist_unchecked: ["Watchlist not checked", "A watchlist could not be checked, so it is held back."],
};
const describeFlag = (flag) => FLAG_DESCRIPTIONS[flag] ?? [formatIdentifier(flag), ""];

export const renderFlagBadges = (flags) =>
  h(
    "span.badges",
    flags.map((flag) => renderBadge("warn", describeFlag(flag)[0])),
  );

export function renderSpeechProgress({ speech_seconds: speechSeconds, more_speech_seconds: missingSeconds }) {
  const text = missingSeconds
    ? `${formatSeconds(speechSeconds)}, add ${formatDecimal(Math.ceil(missingSeconds))} s`
    : formatSeconds(speechSeconds);
  return h(
    "span.speech-progress",
    renderBar(speechSeconds / (speechSeconds + missingSeconds || 1), missingSeconds ? "warn" : "good"),
    text,
  );
}

export function renderQualityFeedback(enrollment) {
  const { recordings, more_speech_seconds: missingSeconds } = enrollment;
  const duplicateCount = recordings.filter((recording) => recording.duplicate).length;
  const similarSpeakers = [...new Set(recordings.map((recording) => recording.sounds_like).filter(Boolean))];
  const flags = [...new Set(recordings.flatMap((recording) => recording.flags))];
  const minSnrDb = formatDecimal(Math.min(...recordings.map((recording) => recording.snr_db)));
  return [
    h("p", renderSpeechProgress(enrollment)),
    h(
      "p.muted",
      missingSeconds ? "More speech will make recognition surer. " : "That is enough speech. ",
      !flags.length && `The sound is clear, ${minSnrDb} dB above the noise. `,
      duplicateCount > 0 && `${formatCount(duplicateCount, "recording")} had been enrolled before.`,
    ),
    flags.map((flag) => renderNotice("warn", h("strong", `${describeFlag(flag)[0]}. `), describeFlag(flag)[1])),
    similarSpeakers.map((name) => renderNotice("warn", "It sounds like ", renderName(name), ".")),
  ];
}
