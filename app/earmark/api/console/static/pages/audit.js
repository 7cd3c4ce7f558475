import { getJson } from "../api.js";
import { renderActor } from "../components/actor.js";
import { createAsyncContainer } from "../components/async-state.js";
import { renderCard, renderField, renderHeading, renderHint, renderName } from "../components/elements.js";
import { renderFilterForm, renderSearchInput, renderSelect } from "../components/form-controls.js";
import { renderChanges } from "../components/group-settings.js";
import { renderPaginatedTable } from "../components/paginated-table.js";
import { h } from "../dom.js";
import { formatDateTime, formatIdentifier } from "../format.js";
import { buildPageUrl } from "../session.js";

const PAGE_SIZE = 25;
const COLUMNS = ["When", "Who", "Action", "Group", "Speaker", "Details"];
const SEARCH_EXPLANATION =
  "The search matches any part of the name of a person, key, group or enrolled speaker, in any case or accents. " +
  "The log keeps only a hash of an erased speaker's name, so type that name in full, exactly as it was enrolled.";

const ACTION_LABELS = {
  add_labelled_calls: "Added labeled calls",
  assert_single_speaker: "Asserted a single speaker",
  change_case: "Changed a case",
  change_group: "Changed settings",
  change_terms: "Changed consent or expiry",
  confirm_recording: "Confirmed a recording",
  create_group: "Created a group",
  create_key: "Created a key",
  delete_webhook: "Removed the webhook",
  end_sessions: "Ended a person's sessions",
  enrol: "Enrolled",
  erase_failed_call: "Erased a failed call",
  erase_group: "Erased a group",
  erase_labelled_calls: "Erased labeled calls",
  erase_listed_voice: "Removed a listed voice",
  erase_recording: "Erased a recording",
  erase_speaker: "Erased a speaker",
  export_answers: "Exported decision records",
  export_deployment: "Made a backup",
  export_speaker: "Exported a speaker",
  import_deployment: "Restored a backup",
  lift_opt_out: "Lifted an opt-out",
  lift_throttle: "Lifted a lockout",
  list_voice: "Listed a voice",
  mark_answer: "Marked a decision",
  opt_out: "Recorded an opt-out",
  read_recording: "Played a recording",
  revoke_key: "Revoked a key",
  rotate_key: "Rotated the encryption key",
  search_voice: "Searched by voice",
  set_webhook: "Set the webhook",
  sign_in: "Signed in",
  sign_in_refused: "Was refused sign-in",
  sign_out: "Signed out",
  unmark_answer: "Removed a mark",
  update_voiceprint: "Updated a voiceprint",
};

// For these actions, `detail` begins with the ID of what a page shows.
const LINKS_BY_ACTION = {
  change_case: ["case", "The case"],
  mark_answer: ["record", "The record"],
  unmark_answer: ["record", "The record"],
};
// For these actions, `detail` is an ID, which the label explains. A deleted group's ID is of no use to a reader.
const ID_LABELS = {
  assert_single_speaker: "Recordings",
  confirm_recording: "Recording",
  erase_failed_call: "Call",
  erase_group: null,
  erase_labelled_calls: null,
  erase_recording: "Recording",
  read_recording: "Recording",
  update_voiceprint: "Recording",
};

export function renderAuditPage({ group, search, action, groups }) {
  const eventList = createAsyncContainer();
  eventList.classList.add("audit-events");

  function applyFilters(values) {
    const filters = { search: values.search, action: values.action, group: values.groups ? group : null };
    const emptyMessage = Object.values(filters).some(Boolean) ? "No event matches these filters." : "No events yet.";
    eventList.loadContent((signal) => {
      const fetchPage = async (after) => {
        const page = await getJson("audit", { ...filters, after, limit: PAGE_SIZE }, { signal });
        return { rows: page.events.map(buildEventRow), next: page.next };
      };
      return renderPaginatedTable("Events", COLUMNS, fetchPage, emptyMessage);
    });
  }

  const actionOptions = Object.entries(ACTION_LABELS).sort(([, first], [, second]) => first.localeCompare(second));
  const filterForm = renderFilterForm(
    applyFilters,
    renderField("Search", renderSearchInput("search", search)),
    renderField("Action", renderSelect({ name: "action" }, [["", "Any"], ...actionOptions], action)),
    renderField("Groups", renderSelect({ name: "groups" }, { "": "All groups", current: `Only ${group}` }, groups)),
  );
  return [
    renderHeading("Audit log", "Who enrolled, exported, erased and changed what, newest first."),
    renderCard("Events", filterForm, renderHint(SEARCH_EXPLANATION), eventList),
  ];
}

function buildEventRow(event) {
  return [
    formatDateTime(event.at),
    renderActor(event.actor, event.actor_type),
    ACTION_LABELS[event.action] ?? formatIdentifier(event.action),
    ...[event.group, event.speaker].map((name) => (name ? renderName(name) : "–")),
    renderDetails(event) || "–",
  ];
}

function renderDetails({ action, group, detail, changes, target }) {
  if (target) return renderActor(target.name, target.type);
  const changeList = Object.keys(changes).length > 0 && renderChanges(changes);
  if (action in LINKS_BY_ACTION) {
    const [page, label] = LINKS_BY_ACTION[action];
    return [changeList, h("a", { href: buildPageUrl(page, { group, id: detail.split(" ")[0] }) }, label)];
  }
  if (changeList || !detail) return changeList;
  if (action === "list_voice") return `From ${detail.replace(/^(\w+)-(\w+).*/, "$1 $2")}`; // "case-ID" or "call-ID"
  if (action in ID_LABELS) return ID_LABELS[action] && renderName(`${ID_LABELS[action]} ${detail}`);
  return renderName(action === "enrol" || action.startsWith("change_") ? formatIdentifier(detail) : detail);
}
