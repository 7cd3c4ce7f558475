// Explanation of the decision that was given, from that decision's own fields.

import { h } from "../dom.js";
import { formatDecimal, formatIdentifier, formatPercent, formatSeconds } from "../format.js";
import { describeDecision, describeNextStep, renderDecisionBadge } from "./decisions.js";
import { renderBadge, renderHint, renderName } from "./elements.js";
import { renderPropertyList } from "./property-list.js";

const SCORE_DIGITS = 2;
const SCALE_MARGIN = 1.5; // in units of the score, beyond the score and the threshold
const MIN_SEVERAL_VOICES_SECONDS = 4.5; // the API does not search less speech for a second voice
const QUALITY_PROBLEMS = {
  little_speech: "There is very little speech.",
  noisy: "Background noise masks the voice.",
  clipped: "The audio is too loud, and distorted.",
  packet_loss: "The connection dropped parts of the audio.",
  suspect_sample_rate: "The audio may have the wrong speed.",
};
const WATCHLIST_BADGES = {
  clear: ["good", "Clear"],
  hit: ["bad", "Hit"],
  inconclusive: ["warn", "Inconclusive"],
  unchecked: ["warn", "Could not be checked"],
};

/** `result` is a decision record or a recognition result. Null fields are reported as unavailable. */
export function renderExplanation(result) {
  const { score, score_threshold: threshold } = result.candidates?.[0] ?? result;
  return h(
    "div.explanation",
    renderSection("Decision", h("p", renderDecisionBadge(result), " ", describeDecision(result))),
    renderSection("What to do next", h("p", describeNextStep(result))),
    renderSection("Score", renderScore(result, score, threshold)),
    renderSection("Audio quality", renderQuality(result)),
    renderSection("Checks", renderChecks(result)),
  );
}

const renderSection = (title, ...body) => h("div.stack", h("h3", title), body);

function renderScore(result, score, threshold) {
  const rateHint = renderHint(
    `The threshold is set to accept at most ${formatPercent(result.false_match_rate)} of impostors.`,
  );
  if (!Number.isFinite(score))
    return [h("p", "No score is available: the voice was not scored, or you may not see scores."), rateHint];
  const scoreText = formatDecimal(score, SCORE_DIGITS);
  if (!Number.isFinite(threshold))
    return [h("p", `The score is ${scoreText}. Its threshold was not recorded.`), rateHint];
  const isReached = score >= threshold;
  const [min, max] = [Math.min(0, score, threshold) - SCALE_MARGIN, Math.max(score, threshold) + SCALE_MARGIN];
  const toFraction = (value) => (value - min) / (max - min);
  return [
    h(
      "p",
      `The score of ${scoreText} ${isReached ? "reaches" : "is below"} the threshold of `,
      `${formatDecimal(threshold, SCORE_DIGITS)}.`,
      isReached && result.decision !== "match" && " The match was withheld for the reason above.",
    ),
    h(
      `div.score-scale.${isReached ? "good" : "bad"}`,
      { "aria-hidden": "true" },
      h("span.threshold-marker", { vars: { x: toFraction(threshold) } }, h("span", "Threshold")),
      h("span.score-marker", { vars: { x: toFraction(score) } }, h("span", "Score")),
    ),
    rateHint,
  ];
}

function renderQuality({ quality, speech_seconds: speechSeconds }) {
  if (!quality) return h("p", `${formatSeconds(speechSeconds)} of speech. Its quality was not recorded.`);
  const problems = quality.problems.map((problem) => QUALITY_PROBLEMS[problem] ?? `${formatIdentifier(problem)}.`);
  return [
    h("p", problems.length ? [renderBadge("warn", "Poor"), " ", problems.join(" ")] : renderBadge("good", "Good")),
    renderPropertyList([
      ["Speech", formatSeconds(quality.speech_seconds)],
      ["Signal-to-noise ratio", `${formatDecimal(quality.snr_db)} dB`],
      ["Clipped", formatPercent(quality.clipped_fraction)],
      ["Lost packets", formatPercent(quality.lost_fraction)],
    ]),
  ];
}

function renderCheckBadge(isDetected) {
  if (typeof isDetected !== "boolean") return renderBadge("plain", "Not checked");
  return isDetected ? renderBadge("bad", "Detected") : renderBadge("good", "Not detected");
}

function renderChecks({
  replay,
  synthetic,
  several_voices: hasSeveralVoices,
  watchlists,
  speech_seconds: speechSeconds,
}) {
  const isTooShort = !hasSeveralVoices && speechSeconds < MIN_SEVERAL_VOICES_SECONDS;
  const watchlistEntries = (watchlists ?? []).map(({ watchlist, status, speaker }) => [
    ["Watchlist ", renderName(watchlist)],
    [renderBadge(...WATCHLIST_BADGES[status]), speaker && [" ", renderName(speaker)]],
  ]);
  return renderPropertyList([
    ["Replay", renderCheckBadge(replay)],
    ["Synthetic speech", renderCheckBadge(synthetic)],
    ["Several voices", isTooShort ? renderBadge("plain", "Too short to check") : renderCheckBadge(hasSeveralVoices)],
    ...(watchlistEntries.length ? watchlistEntries : [["Watchlists", renderCheckBadge(null)]]),
  ]);
}
