// Slider that shows the estimated false rejection rate at each false match rate.

import { buildPath, getJson, putJson } from "../api.js";
import { h, setChildren, setCssVariables } from "../dom.js";
import { formatPercent, formatProbability } from "../format.js";
import { reloadPage } from "../session.js";
import { renderAsync } from "./async-state.js";
import { renderLineChart } from "./charts.js";
import { openDialog } from "./dialog.js";
import { renderField, renderHint, renderStatistics } from "./elements.js";

export const renderTradeOff = (groupState) =>
  renderAsync(async () =>
    renderRateExplorer(groupState, await getJson(buildPath`groups/${groupState.name}/trade-off`)),
  );

function renderRateExplorer(
  { name, false_match_rate: currentRate },
  { rates, verify_rates: verifyRates, speech_seconds: speechSeconds, lowest_supported_rate: lowestSupportedRate },
) {
  const lastIndex = rates.length - 1;
  const yMax = Math.max(0.1, Math.ceil(10 * rates[0].refused) / 10);
  const currentIndex = rates.findIndex((point) => point.false_match_rate === currentRate);
  const slider = h("input", { type: "range", min: 0, max: lastIndex, value: currentIndex, oninput: updateSelection });
  const marker = h("span.dot");
  const statistics = h("div");
  const caveat = renderHint();
  const applyButton = h("button", { onclick: confirmRateChange });

  function updateSelection() {
    const { false_match_rate: rate, refused: falseRejectionRate } = rates[slider.value];
    slider.setAttribute(
      "aria-valuetext",
      `${formatPercent(rate)}, which refuses an estimated ${formatProbability(falseRejectionRate)} of callers`,
    );
    setCssVariables(marker, { x: slider.value / lastIndex, y: falseRejectionRate / yMax });
    setChildren(
      statistics,
      renderStatistics({
        "Impostors accepted, at most": formatPercent(rate),
        "Refused by verify, estimated": formatProbability(verifyRates[slider.value].refused),
        "Refused by identify, estimated": formatProbability(falseRejectionRate),
      }),
    );
    setChildren(
      caveat,
      rate < lowestSupportedRate &&
        `Below ${formatPercent(lowestSupportedRate)} the group's data runs out, and Earmark errs toward refusing.`,
    );
    setChildren(
      applyButton,
      rate === currentRate ? "This is the group's rate" : `Use ${formatPercent(rate)}…`,
    ).disabled = rate === currentRate;
  }

  function confirmRateChange() {
    const rate = rates[slider.value].false_match_rate;
    const body = h(
      "p",
      `From now on up to ${formatPercent(rate)} of impostors may be accepted, instead of ${formatPercent(currentRate)}.`,
    );
    openDialog(
      { title: "Change the false-match rate?", target: { Group: name }, body, confirmLabel: "Change", variant: "primary" },
      async () => {
        await putJson(buildPath`groups/${name}`, { false_match_rate: rate });
        reloadPage();
      },
    );
  }

  updateSelection();
  const chart = renderLineChart(
    {
      label: "Callers refused at each false-match rate",
      points: rates.map(({ refused: falseRejectionRate }, index) => [index / lastIndex, falseRejectionRate / yMax]),
      yLabels: ["0%", formatPercent(yMax)],
      xLabels: [
        `${formatPercent(rates[0].false_match_rate)}, strict`,
        `lenient, ${formatPercent(rates[lastIndex].false_match_rate)}`,
      ],
    },
    marker,
  );
  const methodHint = renderHint(
    `Estimated for calls on another day with ${Math.round(speechSeconds)} s of speech. The chart is for identify.`,
  );
  return h(
    "div.split",
    h("div.stack", chart, renderField("False-match rate", slider)),
    h("div.stack", statistics, methodHint, caveat, h("div.actions", applyButton)),
  );
}
