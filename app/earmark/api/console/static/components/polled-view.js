// A view that refreshes itself, and never presents old data as current.

import { h, setChildren } from "../dom.js";
import { formatDuration } from "../format.js";
import { startPolling } from "../polling.js";
import { renderError, renderSpinner } from "./async-state.js";
import { renderCheckbox } from "./elements.js";

const AGE_UPDATE_INTERVAL_MS = 1000;
const FOCUSABLE_SELECTOR = "a, button, summary, input, select, [tabindex]";

/**
 * Renders `render(data, {isStale})` for each new result of `load(signal)`, with the data's age. After an error or a
 * timeout, it keeps the last data under a warning, and `isStale` is true, as it is while the user pauses the view.
 * The element's `refresh` method reloads at once. Other options go to `startPolling`.
 */
export function renderPolledView({ load, render, signal, ...pollingOptions }) {
  const [warning, content, ageLabel] = [h("div.async-container.stale-warning"), h("div.async-container"), h("span")];
  const refreshCheckbox = renderCheckbox("Refresh automatically", { checked: true, onchange: handleToggle });
  const node = h("div.async-container", { "aria-busy": "true" }, renderSpinner("Loading…"));
  const warningAge = h("span", { "aria-live": "off" });
  let data, loadedAtMs, error, renderedKey;

  function updateAge() {
    const age = loadedAtMs && formatDuration((Date.now() - loadedAtMs) / 1000);
    ageLabel.textContent = age ? `Updated ${age} ago` : "";
    warningAge.textContent = age ? ` The data below is ${age} old.` : "";
  }

  function updateContent() {
    const isStale = Boolean(error) || !refreshCheckbox.control.checked;
    const key = JSON.stringify([data, isStale]);
    if (loadedAtMs && key !== renderedKey) replaceContent(content, render(data, { isStale }));
    renderedKey = key;
    content.classList.toggle("stale", Boolean(error));
    updateAge();
    if (node.hasAttribute("aria-busy"))
      setChildren(node, h("div.freshness", ageLabel, refreshCheckbox), warning, content).removeAttribute("aria-busy");
  }

  function handleData(newData) {
    [data, loadedAtMs, error] = [newData, Date.now(), null];
    setChildren(warning);
    updateContent();
  }

  function handleError(newError) {
    if (newError.message !== error?.message)
      setChildren(warning, renderError({ message: [newError.message, warningAge] }, node.refresh));
    error = newError;
    updateContent();
  }

  function handleToggle() {
    if (refreshCheckbox.control.checked) node.refresh();
    else updateContent();
  }

  const shouldPoll = () => refreshCheckbox.control.checked;
  node.refresh = startPolling({ load, onData: handleData, onError: handleError, signal, shouldPoll, ...pollingOptions });
  const ageTimer = setInterval(updateAge, AGE_UPDATE_INTERVAL_MS);
  signal.addEventListener("abort", () => clearInterval(ageTimer));
  return node;
}

/** Replaces the children of `container`, and keeps the focus and the scroll position of its tables. */
function replaceContent(container, children) {
  const getKey = (element) =>
    [element.tagName, element.getAttribute("href"), element.ariaLabel ?? element.textContent].join();
  const findElement = (key) => [...container.querySelectorAll(FOCUSABLE_SELECTOR)].find((item) => getKey(item) === key);
  const focusKey = container.contains(document.activeElement) && getKey(document.activeElement);
  const scrollPositions = [...container.querySelectorAll(".scroll-container")].map((element) => [
    getKey(element),
    { left: element.scrollLeft, top: element.scrollTop },
  ]);
  setChildren(container, children);
  for (const [key, position] of scrollPositions) findElement(key)?.scrollTo(position);
  if (focusKey) (findElement(focusKey) ?? container.closest("main"))?.focus({ preventScroll: true });
}
