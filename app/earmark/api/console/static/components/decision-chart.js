// A stacked column chart of decisions over time. Each column links to its decision records.

import { h } from "../dom.js";
import { formatCount, formatDecimal } from "../format.js";

const DECISION_LABELS = { match: "Accepted", inconclusive: "Inconclusive", unknown: "Rejected" };
const DECISIONS = Object.keys(DECISION_LABELS);

export const countDecisions = (counts) => DECISIONS.reduce((sum, decision) => sum + counts[decision], 0);
export const formatAcceptance = (counts) => `${formatDecimal((100 * counts.match) / countDecisions(counts))}%`;
export const sumCounts = (countsList) =>
  Object.fromEntries(DECISIONS.map((name) => [name, countsList.reduce((sum, counts) => sum + counts[name], 0)]));

/** Each of `columns` has a `label`, an `href`, and `counts` by decision. `noun` names what is counted. */
export function renderDecisionChart(columns, noun, { isHourly }) {
  const maxCount = Math.max(1, ...columns.map(({ counts }) => countDecisions(counts)));
  const totals = sumCounts(columns.map(({ counts }) => counts));

  function renderColumn({ label, href, counts }) {
    const total = countDecisions(counts);
    const acceptance = total > 0 && formatAcceptance(counts);
    const description = `${label}: ${acceptance ? `${acceptance} accepted of ` : ""}${formatCount(total, noun)}`;
    const segments = DECISIONS.map((name) => h(`i.${name}-series`, { vars: { fraction: counts[name] / maxCount } }));
    return h(
      "li",
      h(
        "a",
        { href, title: description, "aria-label": description },
        h("span.decision-column", segments, acceptance && h("span", acceptance)),
      ),
      h("span.interval-label", { "aria-hidden": "true" }, label),
    );
  }

  const legend = DECISIONS.map((name) =>
    h(`span.${name}-series`, `${DECISION_LABELS[name]} ${formatDecimal(totals[name])}`),
  );
  return [h(isHourly ? "ol.decision-chart.hourly" : "ol.decision-chart", columns.map(renderColumn)), h("p.decision-legend", legend)];
}
