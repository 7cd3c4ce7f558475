// Charts. Labels are HTML rather than SVG, so that they do not shrink on narrow screens.

import { h } from "../dom.js";
import { formatSignificant } from "../format.js";

export const renderBar = (fraction, variant = "plain") =>
  h(`span.bar.${variant}`, { "aria-hidden": "true", vars: { fraction } });

function renderPlot(label, [yMin, yMax], xLabels, ...marks) {
  const renderAxis = (className, labels) =>
    h(
      `div.${className}`,
      labels.map((text) => h("span", text)),
    );
  return h(
    "div.plot",
    { role: "img", "aria-label": label },
    renderAxis("y-axis", [yMax, yMin]),
    h("div.area", marks),
    renderAxis("x-axis", xLabels),
  );
}

/** `points` are [x, y] pairs, normalized to the range 0 to 1. */
export function renderLineChart({ label, points, yLabels, xLabels }, ...marks) {
  const pathData = `M${points.map(([x, y]) => `${x},${1 - y}`).join("L")}`;
  const paths = [h("path.area-fill", { d: `${pathData}V1H0Z` }), h("path.line", { d: pathData })];
  return renderPlot(
    label,
    yLabels,
    xLabels,
    h("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none" }, paths),
    marks,
  );
}

/** Column chart of `weights`, with a reference line at 1, the value of an untrained weight. */
export function renderWeightChart(label, weights) {
  const yMax = Math.max(2, Math.ceil(Math.max(...weights)));
  const columns = weights.map((weight) => h("span", { title: formatSignificant(weight), vars: { y: weight / yMax } }));
  const marks = [h("div.columns", columns), h("span.reference-line", { vars: { y: 1 / yMax } })];
  return renderPlot(
    `${label}: ${weights.map(formatSignificant).join(", ")}`,
    [0, yMax],
    ["Subspace 1", weights.length],
    marks,
  );
}
