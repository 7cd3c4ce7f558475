import { buildPath, deleteResource, getJson, putJson } from "../api.js";
import { renderAsync } from "../components/async-state.js";
import { renderDialogButton } from "../components/dialog.js";
import { renderCard, renderHeading, renderName, renderNotice } from "../components/elements.js";
import { readName, renderHintedField, renderNameInput } from "../components/form-controls.js";
import { SETTINGS } from "../components/group-settings.js";
import { fetchGroup, fetchGroups, renderGroupView } from "../components/group-view.js";
import { renderPaginatedTable } from "../components/paginated-table.js";
import { h } from "../dom.js";
import { formatCount, formatDateTime, formatDecimal } from "../format.js";
import { clearPageStates } from "../navigation.js";
import { buildPageUrl, hasScope, reloadPage, session } from "../session.js";

const PAGE_SIZE = 25;

export function renderWatchlistsPage({ group }) {
  const body = renderGroupView(group, async ({ watchlists }) => {
    const screenedGroups = (await fetchGroups()).filter((other) => other.watchlists.includes(group));
    return [
      [...new Set(watchlists)].map((name) => renderWatchlist(name, group)),
      screenedGroups.length > 0 && [
        renderNotice(
          "plain",
          "This group is itself a watchlist of ",
          renderName(screenedGroups.map(({ name }) => name).join(", ")),
          ".",
        ),
        renderWatchlist(group),
      ],
      !watchlists.length && !screenedGroups.length && renderEmptyCard(),
    ];
  });
  const hitsUrl = buildPageUrl("records", { watchlist_hit: true, period: "all" });
  return [
    renderHeading(
      "Watchlists",
      ["Voices that are screened for in the calls and enrollments of the group ", renderName(group), "."],
      h("a.button", { href: hitsUrl }, "Recent hits"),
      hasScope("admin") && renderAddButton(group),
    ),
    body,
  ];
}

const renderEmptyCard = () =>
  h(
    "section.card.centered",
    h("h2", "This group has no watchlist"),
    h("p.muted", "A watchlist is a group of known fraudsters' voices. An administrator can add one."),
  );

function renderAddButton(group) {
  const hint = "An existing group, or a new one, which is created empty.";
  const body = renderHintedField("Watchlist name", renderNameInput("name"), hint);
  const options = { title: "Add a watchlist", target: { Group: group }, body, confirmLabel: "Add", variant: "primary" };
  return renderDialogButton("Add a watchlist…", options, async (fields) => {
    const name = readName(fields, "name");
    if (name === group) throw new Error("A group cannot be its own watchlist.");
    await putJson(buildPath`groups/${name}`, {});
    await updateWatchlists(group, (names) => [...new Set([...names, name])]);
    if (!session.groups.includes(name)) session.groups.push(name);
    reloadPage();
  });
}

async function updateWatchlists(group, update) {
  const watchlists = update((await fetchGroup(group))?.watchlists ?? []);
  await putJson(buildPath`groups/${group}`, { watchlists });
}

/** `screenedGroup` is the group that uses the watchlist `name`, unless the page is about the watchlist itself. */
function renderWatchlist(name, screenedGroup) {
  const content = renderAsync(async () => {
    let watchlist;
    try {
      watchlist = await fetchGroup(name);
    } catch (error) {
      if (error.code !== "forbidden") throw error;
      return h("p.muted", "Callers are screened against this watchlist, but you have no access to its voices.");
    }
    if (!watchlist) return renderNotice("bad", "This watchlist was erased. No caller is accepted while it is in use.");
    const speakerCount = formatCount(watchlist.speakers, "enrolled speaker");
    return [
      h(
        "p.muted",
        hasScope("enrol") ? h("a", { href: buildPageUrl("group", { group: name }) }, speakerCount) : speakerCount,
        `, and the voices below. Its false-match rate is ${SETTINGS.false_match_rate.type.format(watchlist.false_match_rate)}.`,
      ),
      await renderListedVoices(name),
    ];
  });
  const stopButton = screenedGroup && hasScope("admin") && h("div.actions", renderStopButton(name, screenedGroup));
  return renderCard(renderName(name), content, stopButton);
}

function renderStopButton(name, group) {
  const options = {
    title: "Stop screening against this watchlist?",
    target: { Watchlist: name, Group: group },
    body: h("p", "Its voices are kept, but the group's callers are no longer compared with them."),
    confirmLabel: "Stop screening",
  };
  return renderDialogButton("Stop screening…", options, async () => {
    await updateWatchlists(group, (names) => names.filter((other) => other !== name));
    reloadPage();
  });
}

function renderListedVoices(watchlist) {
  const buildRow = (voice) => [
    renderName(voice.name),
    formatDecimal(voice.voiceprints),
    formatDateTime(voice.created_at),
    voice.expires_at ? formatDateTime(voice.expires_at) : "Never",
    ...(hasScope("admin") ? [renderRemoveButton(voice)] : []),
  ];
  const fetchPage = async (after) => {
    const page = await getJson(buildPath`groups/${watchlist}/listed-voices`, { after, limit: PAGE_SIZE });
    return { rows: page.voices.map(buildRow), next: page.next };
  };
  const columns = ["Listed voice", "Voiceprints", "Listed", "Expires", ...(hasScope("admin") ? ["Action"] : [])];
  const emptyMessage = "No voice is listed. Add one from a case or a failed call.";
  return renderPaginatedTable(`Voices on ${watchlist}`, columns, fetchPage, emptyMessage);
}

function renderRemoveButton({ watchlist, name }) {
  const options = {
    title: "Remove this voice?",
    target: { Voice: name, Watchlist: watchlist },
    body: h("p", "Its voiceprints are erased from the watchlist. This cannot be undone."),
    confirmLabel: "Remove",
  };
  return renderDialogButton("Remove…", options, async () => {
    await deleteResource(buildPath`groups/${watchlist}/listed-voices/${name}`);
    clearPageStates();
    reloadPage();
  });
}
