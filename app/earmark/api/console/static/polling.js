// Periodic requests, with a timeout.

const DEFAULT_INTERVAL_MS = 5000;
const DEFAULT_TIMEOUT_MS = 8000;

/**
 * Calls `load(signal)` now and `intervalMs` after each call settles, until `signal` is aborted. Each outcome goes to
 * `onData` or `onError`; a call that takes over `timeoutMs` is an error. Polling pauses while the tab is hidden or
 * `shouldPoll` returns false. Returns a function that polls at once.
 */
export function startPolling({
  load,
  onData,
  onError,
  signal,
  shouldPoll = () => true,
  intervalMs = DEFAULT_INTERVAL_MS,
  timeoutMs = DEFAULT_TIMEOUT_MS,
}) {
  let timer, latestController;

  async function pollNow() {
    if (signal.aborted) return;
    clearTimeout(timer);
    latestController?.abort();
    const controller = (latestController = new AbortController());
    const timeoutError = new Error(`Earmark did not respond within ${timeoutMs / 1000} seconds.`);
    const timeoutTimer = setTimeout(() => controller.abort(timeoutError), timeoutMs);
    const [outcome] = await Promise.allSettled([load(AbortSignal.any([signal, controller.signal]))]);
    clearTimeout(timeoutTimer);
    if (signal.aborted || controller !== latestController) return;
    timer = setTimeout(pollIfActive, intervalMs);
    if (outcome.status === "fulfilled") onData(outcome.value);
    else onError(controller.signal.reason ?? outcome.reason);
  }

  function pollIfActive() {
    clearTimeout(timer);
    if (!document.hidden && shouldPoll()) pollNow();
    else if (!signal.aborted) timer = setTimeout(pollIfActive, intervalMs);
  }

  document.addEventListener("visibilitychange", pollIfActive, { signal });
  pollNow();
  return pollNow;
}
