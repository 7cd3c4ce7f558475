// Recognition result: the decision, its reason, the next step and the candidates.

import { h } from "../dom.js";
import { formatProbability, formatSeconds } from "../format.js";
import { renderBar } from "./charts.js";
import { describeDecision, describeNextStep, describeReason, renderDecisionBadge } from "./decisions.js";
import { renderHint, renderName, renderNotice, renderSpeakerLink } from "./elements.js";

const WATCHLIST_MESSAGES = {
  hit: "The voice sounds like someone on the watchlist ",
  inconclusive: "There was no clear result from the watchlist ",
  unchecked: "Earmark could not check the watchlist ",
};

// For these rejections, the similarity of the voice says nothing about who is calling.
const NON_SCORE_REASONS = ["wrong_phrase", "replay", "synthetic_speech"];

function renderTitle({ decision, speaker }, { claimedSpeaker, isCurrentUser, isLive }) {
  if (decision === "inconclusive") return isLive ? "Still listening…" : "Not sure";
  if (claimedSpeaker) return [decision === "match" ? "Verified as " : "Not verified as ", renderName(claimedSpeaker)];
  if (decision === "match") return [isCurrentUser ? "That was you, " : "That was ", renderName(speaker)];
  return "Not recognized";
}

/** Returns a notice for each fraud check that detected something, except the one that `reason` already states. */
export function renderFraudNotices({ replay, synthetic, reason, watchlists }, prefix) {
  const detections = Object.entries({ replay, synthetic_speech: synthetic });
  return [
    detections.map(
      ([name, isDetected]) => isDetected && reason !== name && renderNotice("warn", prefix, describeReason(name)),
    ),
    watchlists
      .filter(({ status }) => status !== "clear")
      .map(({ watchlist, status, speaker }) =>
        renderNotice(
          status === "hit" ? "bad" : "warn",
          prefix,
          WATCHLIST_MESSAGES[status],
          renderName(watchlist),
          speaker && [": ", renderName(speaker)],
          ".",
        ),
      ),
  ];
}

function renderCandidates({ candidates, decision, reason, speaker, several_voices: hasSeveralVoices }) {
  if (!candidates.length || hasSeveralVoices || NON_SCORE_REASONS.includes(reason)) return null;
  const renderRow = (label, probability, variant) =>
    h("li", label, renderBar(probability, variant), h("span", formatProbability(probability)));
  const isImpostor = decision === "unknown" && !reason;
  const otherProbability = Math.max(0, 1 - candidates.reduce((sum, { probability }) => sum + probability, 0));
  const otherRow = renderRow(h(isImpostor ? "strong" : "span", "Someone else"), otherProbability, "plain");
  const rows = candidates.map(({ speaker: name, probability }) =>
    renderRow(renderSpeakerLink(name), probability, name === speaker ? "good" : "plain"),
  );
  const isBelowThreshold = isImpostor || reason === "more_speech";
  return h(
    "div.stack",
    h("h3", "Probability of being the speaker"),
    h("ol.candidates", isImpostor ? [otherRow, rows] : [rows, otherRow]),
    isBelowThreshold && renderHint("These are only the closest voices. None is similar enough to be accepted."),
  );
}

/** `options` has `source` (a description of the audio), `claimedSpeaker`, `isCurrentUser` and `isLive`. */
export function renderResultCard(result, options) {
  const isWaiting = options.isLive && result.reason === "more_speech";
  const summary = h(
    "div.stack",
    h("p", renderDecisionBadge(result)),
    h("h2", renderTitle(result, options)),
    isWaiting ? h("p", "Keep talking.") : h("p", describeDecision(result), " ", h("strong", describeNextStep(result))),
    options.isLive && result.decision === "match" && h("p", "Earmark listens for a change of voice until you stop."),
    renderFraudNotices(result),
    renderHint(options.source && [options.source, " · "], `${formatSeconds(result.speech_seconds)} of speech`),
  );
  return h("section.card.result", summary, renderCandidates(result));
}
