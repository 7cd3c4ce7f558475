import { buildPath, deleteResource, getJson, ignoreErrorCode, sendRequest } from "../api.js";
import { createAsyncContainer, renderForm } from "../components/async-state.js";
import { openDialog, renderDialogButton } from "../components/dialog.js";
import { renderCard, renderHeading, renderName, renderNotice } from "../components/elements.js";
import {
  readName,
  renderFilterForm,
  renderHintedField,
  renderNameInput,
  renderSearchInput,
} from "../components/form-controls.js";
import { renderPaginatedTable } from "../components/paginated-table.js";
import { h, setChildren } from "../dom.js";
import { formatCount, formatDateTime } from "../format.js";
import { clearPageStates } from "../navigation.js";

const PAGE_SIZE = 25;
const MAX_SIMILAR_NAMES = 5;

export function renderOptOutsPage({ group, search }) {
  const list = createAsyncContainer();
  const status = h("div.async-container", { "aria-live": "polite" });

  function loadOptOuts(signal) {
    const fetchPage = async (after) => {
      const page = await getJson(buildPath`groups/${group}/opt-outs`, { search, after, limit: PAGE_SIZE }, { signal });
      return { rows: page.opt_outs.map(buildRow), next: page.next };
    };
    const emptyMessage = search ? "No opted-out name contains that text." : "Nobody has opted out of this group.";
    return renderPaginatedTable("Opt-outs", ["Speaker", "Since", "Action"], fetchPage, emptyMessage);
  }

  function reportChange(speaker, text) {
    setChildren(status, renderNotice("good", renderName(speaker), text));
    list.loadContent(loadOptOuts, null);
  }

  function buildRow({ speaker, created_at: createdAt }) {
    const options = {
      title: "Lift this opt-out?",
      target: { Speaker: speaker, Group: group },
      body: h("p", "They can then be enrolled again. Their erased recordings are not restored."),
      confirmLabel: "Lift",
      variant: "primary",
    };
    const liftButton = renderDialogButton("Lift…", options, async () => {
      await deleteResource(buildPath`groups/${group}/opt-outs/${speaker}`);
      reportChange(speaker, " can be enrolled again.");
    });
    return [renderName(speaker), formatDateTime(createdAt), liftButton];
  }

  async function confirmOptOut(fields) {
    const speaker = readName(fields, "speaker");
    const body = await describeErasure(group, speaker);
    const target = { Speaker: speaker, Group: group };
    openDialog({ title: "Record this opt-out?", target, body, confirmLabel: "Opt out" }, async () => {
      await sendRequest("PUT", buildPath`groups/${group}/opt-outs/${speaker}`);
      clearPageStates();
      form.reset();
      reportChange(speaker, " has opted out.");
    });
  }

  const form = renderForm(
    confirmOptOut,
    renderHintedField("Speaker's name", renderNameInput("speaker"), "The exact name. They need not be enrolled."),
    h("button.destructive", "Opt out…"),
  );
  const filterForm = renderFilterForm(
    (values) => {
      search = values.search;
      list.loadContent(loadOptOuts);
    },
    renderHintedField("Search", renderSearchInput("search", search), "Any part of a name, in any case or accents."),
  );
  return [
    renderHeading("Opt-outs", ["People who must not be enrolled in the group ", renderName(group), "."]),
    renderCard("Record an opt-out", form, status),
    renderCard("Opted out", filterForm, list),
  ];
}

/** An opt-out applies to one exact name, so a misspelled one would leave the person enrolled. */
async function describeErasure(group, speaker) {
  const enrolled = await getJson(buildPath`groups/${group}/speakers/${speaker}`)
    .catch(ignoreErrorCode("speaker_not_found"))
    .catch(ignoreErrorCode("group_not_found"));
  if (enrolled) {
    const recordings = formatCount(enrolled.recordings.length, "recording");
    return h("p", `This erases their voiceprint, ${recordings} and decision records. It cannot be undone.`);
  }
  const query = { search: speaker, limit: MAX_SIMILAR_NAMES };
  const page = await getJson(buildPath`groups/${group}/speakers`, query).catch(ignoreErrorCode("group_not_found"));
  const similarNames = page?.speakers.map((similar) => similar.speaker).join(", ");
  return [
    h("p", "Nobody is enrolled under exactly this name. It will be blocked from enrollment."),
    similarNames && renderNotice("warn", "These similar names stay enrolled: ", renderName(similarNames), "."),
  ];
}
