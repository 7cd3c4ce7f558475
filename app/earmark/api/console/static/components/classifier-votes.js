// The result of `fuse`: each classifier's best candidates, and their fusion.

import { h } from "../dom.js";
import { formatPercent, formatSignificant } from "../format.js";
import { renderDecisionBadge } from "./decisions.js";
import { renderName, renderTable } from "./elements.js";

export function renderClassifierVotes(fusionResult, fileName) {
  const rows = Object.entries(fusionResult.classifiers).map(([name, { candidates, weight }]) => {
    const [first, second] = candidates;
    return [
      name,
      renderName(first.speaker),
      formatSignificant(first.score),
      second ? [renderName(second.speaker), ` (${formatSignificant(second.score)})`] : "–",
      formatPercent(weight),
    ];
  });
  return [
    h(
      "p.badges",
      h("span", "Fused decision for ", renderName(fileName), ":"),
      renderDecisionBadge(fusionResult),
      fusionResult.speaker && renderName(fusionResult.speaker),
    ),
    renderTable("Votes", ["Classifier", "Votes for", "Score", "Runner-up", "Weight"], rows),
  ];
}
