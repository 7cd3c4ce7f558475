// Loading and error states of asynchronous operations.

import { h, setChildren } from "../dom.js";

export const isAbortError = (error) => error.name === "AbortError";

export const renderSpinner = (loadingText) => h("p.spinner", { role: "status" }, loadingText);

export function renderError(error, onRetry) {
  const retryButton = onRetry && h("button", { type: "button", onclick: onRetry }, "Try again");
  return h("div.notice.bad", { role: "alert" }, h("span", error.message), retryButton);
}

/**
 * Creates an element whose `loadContent` method renders an async result. The most recent load wins: each load receives
 * a signal, which the next load aborts.
 */
export function createAsyncContainer(attributes = {}) {
  const node = h("div.async-container", attributes);
  let latestController;
  node.loadContent = async (loadContent, loadingText = "Loading…") => {
    latestController?.abort();
    const { signal } = (latestController = new AbortController());
    node.setAttribute("aria-busy", "true");
    if (loadingText) setChildren(node, renderSpinner(loadingText));
    let content;
    try {
      content = await loadContent(signal);
    } catch (error) {
      const isTransient = !error.status || error.status >= 429 || error.code === "not_trained";
      const retry = () => node.loadContent(loadContent, loadingText);
      content = !isAbortError(error) && renderError(error, isTransient && retry);
    }
    if (!signal.aborted) setChildren(node, content).removeAttribute("aria-busy");
  };
  return node;
}

export function renderAsync(loadContent, loadingText) {
  const node = createAsyncContainer();
  node.loadContent(loadContent, loadingText);
  return node;
}

/** Form that ignores submissions while `onSubmit` is pending, and displays the error if it throws. */
export function renderForm(onSubmit, ...children) {
  const errorContainer = h("div.async-container");
  const node = h("form", { onsubmit: handleSubmit }, children, errorContainer);
  async function handleSubmit(event) {
    event.preventDefault();
    if (node.hasAttribute("aria-busy")) return;
    node.setAttribute("aria-busy", "true");
    setChildren(errorContainer);
    try {
      await onSubmit(new FormData(node));
    } catch (error) {
      if (!isAbortError(error)) setChildren(errorContainer, renderError(error));
    }
    node.removeAttribute("aria-busy");
  }
  return node;
}
