import { h } from "../dom.js";
import { formatIdentifier } from "../format.js";
import { renderBadge } from "./elements.js";
import { MARK_LABELS } from "./record-filters.js";

// Each check's label, and the reason that it gives to a decision.
const CHECKS = {
  watchlist_hit: ["Watchlist hit", "on_watchlist"],
  replay: ["Replay", "replay"],
  synthetic: ["Synthetic speech", "synthetic_speech"],
  several_voices: ["Several voices", "several_voices"],
};

export const renderMark = (mark) => renderBadge(mark === "fraud" ? "bad" : "good", MARK_LABELS[mark]);

/** The checks that found something, whatever the decision, and the decision's reason if it is another. */
export function renderFindings(record) {
  const findings = Object.keys(CHECKS).flatMap((name) => (record[name] ? [CHECKS[name]] : []));
  const badges = findings.map(([label]) => renderBadge("bad", label));
  if (record.reason && !findings.some(([, reason]) => reason === record.reason))
    badges.push(renderBadge("plain", formatIdentifier(record.reason)));
  return badges.length ? h("span.badges", badges) : "–";
}
