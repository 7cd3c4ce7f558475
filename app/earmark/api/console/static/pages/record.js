import { buildPath, deleteResource, getJson, ignoreErrorCode, putJson } from "../api.js";
import { renderActor } from "../components/actor.js";
import { renderForm } from "../components/async-state.js";
import { renderCard, renderHeading, renderHint, renderName, renderNotice, renderSpeakerLink } from "../components/elements.js";
import { renderExplanation } from "../components/explanation.js";
import { renderGroupView } from "../components/group-view.js";
import { renderPropertyList } from "../components/property-list.js";
import { renderMark } from "../components/record-badges.js";
import { OPERATION_LABELS } from "../components/record-filters.js";
import { renderCallActions, renderCaseLink } from "../components/voiceprints.js";
import { h, setChildren } from "../dom.js";
import { formatDateTime } from "../format.js";
import { buildPageUrl } from "../session.js";

export function renderRecordPage({ group, id = "" }) {
  const body = renderGroupView(group, async (groupState) => {
    const path = buildPath`groups/${group}/answers/${id}`;
    const [record, failedCall] = await Promise.all([
      getJson(path),
      getJson(buildPath`groups/${group}/failed-calls/${id}`).catch(ignoreErrorCode("call_not_found")),
    ]);
    const laterLink = h("a", { href: buildPageUrl("record", { id: record.superseded_by }) }, "a later result");
    return [
      record.superseded_by && renderNotice("warn", "This result was replaced by ", laterLink, " of the same call."),
      h(
        "div.split.top-aligned",
        renderCard("Why this decision", renderExplanation(record)),
        h(
          "div.column",
          renderCard("The call", renderProperties(record)),
          renderCard("Your finding", renderMarkControls(path, record)),
          failedCall && renderFailedCall(groupState, failedCall),
        ),
      ),
    ];
  });
  return [renderHeading("Decision record", null, h("a.button", { href: buildPageUrl("records") }, "All records")), body];
}

function renderProperties(record) {
  const historyUrl = buildPageUrl("records", { speaker: record.speaker });
  const valuesByLabel = {
    When: formatDateTime(record.at),
    Operation: OPERATION_LABELS[record.call] ?? record.call,
    [record.verification ? "Claimed speaker" : "Speaker"]: record.speaker && renderSpeakerLink(record.speaker),
    History: record.speaker && h("a", { href: historyUrl }, "This speaker's records"),
    Reference: record.reference && renderName(record.reference),
    "Requested by": record.actor && renderActor(record.actor, record.actor_type),
    Engine: `${record.engine}, revision ${record.revision}`,
    "Kept until": formatDateTime(record.expires_at),
    ID: renderName(record.id),
  };
  return renderPropertyList(Object.entries(valuesByLabel));
}

function renderMarkControls(path, initialRecord) {
  const status = h("p", { role: "status" });
  const buttons = h("div.actions", { tabindex: -1 });

  function renderMarkForm(label, mark) {
    return renderForm(async () => {
      if (mark) showMark(await putJson(`${path}/mark`, { mark }));
      else await deleteResource(`${path}/mark`).then(() => showMark({}));
      buttons.focus();
    }, h("button", label));
  }

  function showMark({ mark, marked_at: markedAt, marked_by_name: name, marked_by_type: type }) {
    const description = mark && [renderMark(mark), ` on ${formatDateTime(markedAt)}`];
    setChildren(status, description ?? "Not marked.", name && [" by ", renderActor(name, type)]);
    setChildren(
      buttons,
      mark !== "fraud" && renderMarkForm("Mark as fraud", "fraud"),
      mark !== "genuine" && renderMarkForm("Mark as genuine", "genuine"),
      mark && renderMarkForm("Remove the mark", null),
    );
  }

  showMark(initialRecord);
  return [status, buttons, renderHint("A mark counts in the summary. It changes no voiceprint or threshold.")];
}

function renderFailedCall(groupState, call) {
  const status = h("div.async-container", { "aria-live": "polite" });
  return renderCard(
    "The caller's voiceprint",
    h("p", call.case_id ? ["It is part of ", renderCaseLink(call.case_id), "."] : "It is retained, and is in no case."),
    renderCallActions(groupState, call, status),
    status,
  );
}
