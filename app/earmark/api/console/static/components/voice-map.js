import { buildPath, getJson } from "../api.js";
import { h } from "../dom.js";
import { formatCount, formatDecimal, formatPercent } from "../format.js";
import { navigateTo } from "../session.js";
import { renderAsync } from "./async-state.js";
import { renderHint, renderName } from "./elements.js";

const MAX_LABELED_POINTS = 40; // above this count, labels appear only on hover
const LABEL_GAP_PX = 2;

export function renderVoiceMap(group) {
  return renderAsync(async () => {
    const { voices, speakers: speakerCount, variance_shown } = await getJson(buildPath`groups/${group}/map`);
    const points = voices.map(({ speaker, x, y }) =>
      h(
        `span.dot.unlabeled.${x > 0 ? "label-left" : "label-right"}`,
        { vars: { x: (x + 1) / 2, y: (y + 1) / 2 }, onclick: () => navigateTo("speaker", { speaker }) },
        renderName(speaker),
      ),
    );
    const isDense = voices.length > MAX_LABELED_POINTS;
    const label = `A map of ${formatCount(voices.length, "voice")}, who are also in the list of speakers`;
    const map = h(isDense ? "div.map.dense" : "div.map", { role: "img", "aria-label": label }, h("div", points));
    if (!isDense) new ResizeObserver(() => layOutLabels(map, points)).observe(map);
    return [
      map,
      renderHint(
        `Nearby voices tend to sound alike. The map shows ${formatPercent(variance_shown)} of the variance between them. `,
        voices.length < speakerCount &&
          `It has a sample of ${formatDecimal(voices.length)} of the ${formatDecimal(speakerCount)}. `,
        "Point at a dot to see its name.",
      ),
    ];
  });
}

const isOverlapping = (a, b) =>
  Math.max(a.left - b.right, b.left - a.right, a.top - b.bottom, b.top - a.bottom) < LABEL_GAP_PX;

/** Shows each label on the first side where it fits in the map and covers no dot or label, and otherwise hides it. */
function layOutLabels(map, points) {
  const bounds = map.getBoundingClientRect();
  const occupiedRects = points.map((point) => point.getBoundingClientRect());
  for (const point of points) {
    const sides = ["label-right", "label-left", "label-above", "label-below"];
    const fittingSide = sides.find((side) => {
      point.className = `dot ${side}`;
      const rect = point.firstChild.getBoundingClientRect();
      const isInside = rect.left >= bounds.left && rect.right <= bounds.right;
      return isInside && !occupiedRects.some((occupied) => isOverlapping(rect, occupied));
    });
    const isInRightHalf = point.getBoundingClientRect().left > bounds.left + bounds.width / 2;
    if (fittingSide) occupiedRects.push(point.firstChild.getBoundingClientRect());
    else point.className = `dot unlabeled ${isInRightHalf ? "label-left" : "label-right"}`;
  }
}
