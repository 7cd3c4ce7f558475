// The agent's view of one call. It sends only a panel token, never the console's key.

import { ApiError } from "../api.js";
import { renderForm } from "../components/async-state.js";
import { renderBadge, renderCheckbox, renderName } from "../components/elements.js";
import { renderIcon } from "../components/icons.js";
import { h, setChildren } from "../dom.js";
import { startPolling } from "../polling.js";
import { describeCall, listRisks } from "./call-status.js";

const POLL_INTERVAL_MS = 1000;
const POLL_TIMEOUT_MS = 5000;
const TOKEN_PATTERN = /^[\w.-]+$/;
const STATE_LABELS = { waiting: "Not connected", live: "Live", ended: "Call ended" };
const CONNECTING_STATUS = { variant: "plain", icon: "clock", title: "Connecting" };
const OFFLINE_STATUS = { variant: "warn", icon: "alert", title: "No connection", advice: "The result is unknown. Retrying." };
const EXPIRED_STATUS = {
  variant: "plain",
  icon: "lock",
  title: "No call to show",
  advice: "This panel's link is invalid or has expired. Open it again from the call.",
};
const QUALITY_LABELS = {
  noisy: "Noisy",
  clipped: "Distorted",
  packet_loss: "Breaking up",
  suspect_sample_rate: "Wrong speed",
};

export function renderCallPanel(token, pageSignal) {
  const statusContainer = h("div", { role: "status", "aria-atomic": "true" });
  const [header, consentContainer] = [h("p.call-header"), h("div")];
  const node = h("section.call-panel", { "aria-label": "Call" }, header, statusContainer, consentContainer);
  const expiryController = new AbortController();
  const signal = AbortSignal.any([pageSignal, expiryController.signal]);
  let consentSpeaker = null;

  async function sendRequest(path, options) {
    const headers = { Authorization: `Bearer ${token}`, "Content-Type": "application/json" };
    const response = await fetch(`panel/${path}`, { headers, cache: "no-store", credentials: "same-origin", ...options });
    if (response.ok) return response.json();
    throw new ApiError({ ...(await response.json().catch(() => null)), status: response.status });
  }

  /** Screen readers announce every replacement, so an unchanged status is kept. */
  function showStatus(status, call) {
    const content = h("div", renderStatus(status), call && renderDetails(call));
    if (!content.isEqualNode(statusContainer.firstChild)) setChildren(statusContainer, content);
    setChildren(
      header,
      call && [renderName(call.call_id), h(`span.call-state.${call.state}`, STATE_LABELS[call.state])],
    );
    consentContainer.hidden = !call;
  }

  function showCall(call) {
    showStatus(describeCall(call), call);
    const speaker = call.can_enroll ? call.claimed_speaker : null;
    if (speaker !== consentSpeaker) setChildren(consentContainer, speaker && renderConsentForm(speaker, call.call_id));
    consentSpeaker = speaker;
    node.removeAttribute("aria-busy");
  }

  /** A result that cannot be refreshed is hidden, because a match can be withdrawn. */
  function showError(error) {
    const isExpired = [401, 403].includes(error.status);
    if (isExpired) expiryController.abort();
    showStatus(isExpired ? EXPIRED_STATUS : OFFLINE_STATUS);
    node.removeAttribute("aria-busy");
  }

  function renderConsentForm(speaker, callId) {
    async function recordConsent() {
      const body = JSON.stringify({ speaker, consent: `Spoken consent in call ${callId}` });
      await sendRequest("consent", { method: "POST", body, signal }).catch((error) => {
        throw error instanceof TypeError ? new Error("Earmark cannot be reached. Try again.") : error;
      });
      await pollNow();
    }
    const label = h("span", "I have checked that this is ", renderName(speaker), ", and they agree to a voiceprint.");
    return renderForm(
      recordConsent,
      renderCheckbox(label, { required: true }),
      h("button.primary", "Record consent and enroll"),
    );
  }

  if (!TOKEN_PATTERN.test(token ?? "")) {
    showStatus(EXPIRED_STATUS);
    return node;
  }
  node.setAttribute("aria-busy", "true");
  showStatus(CONNECTING_STATUS);
  // Polling pauses in a hidden tab, so its result would be out of date when the tab is shown again.
  document.addEventListener("visibilitychange", () => showStatus(CONNECTING_STATUS), { signal });
  const pollNow = startPolling({
    load: (requestSignal) => sendRequest("call", { signal: requestSignal }),
    onData: showCall,
    onError: showError,
    signal,
    intervalMs: POLL_INTERVAL_MS,
    timeoutMs: POLL_TIMEOUT_MS,
  });
  return node;
}

const renderStatus = ({ variant, icon, title, advice }) =>
  h(`div.call-status.${variant}`, renderIcon(icon), h("div", h("h2", title), advice && h("p", advice)));

function renderDetails(call) {
  const speaker = call.speaker ?? call.claimed_speaker;
  const risks = listRisks(call).map(([variant, text]) => renderBadge(variant, text));
  const isChecked = call.replay !== null || call.synthetic !== null || Object.keys(call.watchlists).length > 0;
  const problems = (call.quality?.problems ?? []).map((problem) => QUALITY_LABELS[problem]).filter(Boolean);
  return h(
    "dl.properties",
    speaker && [h("dt", call.speaker ? "Customer" : "Claims to be"), h("dd", h("strong", renderName(speaker)))],
    h("dt", "Risk"),
    h("dd", risks.length ? h("span.badges", risks) : isChecked ? "None found so far" : "Not checked"),
    problems.length > 0 && call.decision !== "match" && [h("dt", "Audio"), h("dd", problems.join(", "))],
  );
}
