// Retained voiceprints, and the actions on them and on cases.

import { buildPath, deleteResource, postJson } from "../api.js";
import { h, setChildren } from "../dom.js";
import { formatDateTime, formatSeconds } from "../format.js";
import { clearPageStates } from "../navigation.js";
import { buildPageUrl, hasScope, reloadPage } from "../session.js";
import { openDialog, renderDialogButton } from "./dialog.js";
import { renderBadge, renderField, renderName, renderNotice, renderSpeakerLink, revealElement } from "./elements.js";
import { getStartOfDay, readName, renderHintedField, renderNameInput, renderSelect } from "./form-controls.js";

const STATUS_BADGES = { open: ["warn", "Open"], confirmed: ["bad", "Confirmed fraud"], dismissed: ["plain", "Dismissed"] };

export const VOICEPRINT_COLUMNS = ["When", "Account", "Source", "Reference", "Speech"];

export const renderCaseStatus = (status) => renderBadge(...STATUS_BADGES[status]);
export const formatCaseName = (id) => `Case ${id.slice(0, 8)}`;
export const renderCaseLink = (id) => (id ? h("a", { href: buildPageUrl("case", { id }) }, formatCaseName(id)) : "–");

export function buildVoiceprintCells({ created_at: createdAt, speaker, source, answer_id: id, ...voiceprint }) {
  const sourceLabel = source === "call" ? "Failed call" : "Enrollment";
  return [
    formatDateTime(createdAt),
    renderSpeakerLink(speaker),
    id ? h("a", { href: buildPageUrl("record", { id }) }, sourceLabel) : sourceLabel,
    voiceprint.reference ? renderName(voiceprint.reference) : "–",
    formatSeconds(voiceprint.speech_seconds),
  ];
}

export const renderCasesDisabledNotice = (groupState) =>
  !groupState.failed_call_days &&
  renderNotice(
    "warn",
    "Cases are off, because this group does not keep the voiceprints of failed calls. ",
    hasScope("admin")
      ? h("a", { href: buildPageUrl("settings") }, "Turn them on in the settings.")
      : "An administrator can turn them on.",
  );

/** A button that copies the voiceprints at `path` to a watchlist, and reports the outcome in `statusContainer`. */
export function renderListingButton({ watchlists }, path, target, statusContainer) {
  const watchlistsUrl = buildPageUrl("watchlists");

  function showStatus(variant, ...text) {
    revealElement(setChildren(statusContainer, renderNotice(variant, text)));
  }

  async function addToWatchlist(fields) {
    const voice = await postJson(`${path}/watchlist`, {
      watchlist: fields.get("watchlist"),
      name: readName(fields, "name") || null,
      expires_at: fields.get("until") ? getStartOfDay(fields.get("until"), 1) : null,
    });
    const link = h("a", { href: watchlistsUrl }, renderName(voice.watchlist));
    showStatus("good", renderName(voice.name), " is on ", link, ", and is screened for from the next call.");
  }

  function handleClick() {
    if (!watchlists.length)
      return showStatus("warn", "This group has no ", h("a", { href: watchlistsUrl }, "watchlist"), " yet.");
    const options = watchlists.map((name) => [name, name]);
    const body = [
      renderField("Watchlist", renderSelect({ name: "watchlist" }, options)),
      renderHintedField("Name", renderNameInput("name", { required: false }), "Optional. A hit reports this name."),
      renderHintedField(
        "Keep until",
        h("input", { type: "date", name: "until", max: "9000-01-01" }),
        "Optional. Without a date, it is kept until an administrator removes it.",
      ),
    ];
    const title = "Add this voice to a watchlist?";
    openDialog({ title, target, body, confirmLabel: "Add", variant: "primary" }, addToWatchlist);
  }

  return h("button", { type: "button", onclick: handleClick }, "Add to a watchlist…");
}

export function renderCallActions(groupState, call, statusContainer) {
  if (call.source !== "call") return "–";
  const path = buildPath`groups/${groupState.name}/failed-calls/${call.id}`;
  const target = { "Claimed account": call.speaker, Call: formatDateTime(call.created_at), Reference: call.reference };
  const erasure = {
    title: "Erase this call's voiceprint?",
    target,
    body: h("p", "It leaves its case, and its copies on watchlists are erased. This cannot be undone."),
    confirmLabel: "Erase",
  };
  const eraseCall = async () => {
    await deleteResource(path);
    clearPageStates();
    reloadPage();
  };
  return h(
    "div.actions",
    h("a.button", { href: buildPageUrl("voice-search", { call: call.id }) }, "Find this voice"),
    renderListingButton(groupState, path, target, statusContainer),
    hasScope("admin") && renderDialogButton("Erase…", erasure, eraseCall),
  );
}
