// ADVQSI charts: a speaker's subspace weights and the group's training curve.

import { h } from "../dom.js";
import { formatSignificant } from "../format.js";
import { renderLineChart, renderWeightChart } from "./charts.js";
import { renderHint } from "./elements.js";

const renderFigure = (caption, chart) => h("figure", h("figcaption", caption), chart);
const sortEntriesByName = (methods) => Object.entries(methods).sort(([a], [b]) => a.localeCompare(b));

export function renderSubspaceWeights({ subspace_weights }) {
  const charts = sortEntriesByName(subspace_weights).map(([name, weights]) =>
    renderFigure(name, renderWeightChart("Weights", weights)),
  );
  return (
    charts.length > 0 && [
      renderHint(
        "ADVQSI divides speech into kinds of sound. Those above the dashed line tell this speaker from the others best.",
      ),
      h("div.two-columns", charts),
    ]
  );
}

export function renderTrainingCurves({ training }) {
  const trainedMethods = sortEntriesByName(training.methods).filter(
    ([, report]) => report.cost?.length > 1 && report.iteration,
  );
  return (
    trainedMethods.length > 0 && [
      renderHint("The cost J falls as the weights learn to keep the group's speakers apart."),
      h(
        "div.two-columns",
        trainedMethods.map(([name, report]) => renderFigure(name, renderCostCurve(report))),
      ),
    ]
  );
}

function renderCostCurve({ cost, iteration }) {
  const [minCost, maxCost, stepCount] = [Math.min(...cost), Math.max(...cost), iteration.at(-1)];
  return renderLineChart({
    label: `The cost went from ${formatSignificant(cost[0])} to ${formatSignificant(cost.at(-1))} in ${stepCount} steps`,
    points: cost.map((value, index) => [iteration[index] / stepCount, (value - minCost) / (maxCost - minCost || 1)]),
    yLabels: [minCost, maxCost].map(formatSignificant),
    xLabels: ["Step 0", stepCount],
  });
}
