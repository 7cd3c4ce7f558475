// The route table.

import { renderHeading } from "../components/elements.js";
import { h } from "../dom.js";
import { hasScope, isDeploymentAdmin, session } from "../session.js";
import { renderHealthPage } from "./health.js";

/** The navigation's sections, one for each role. */
export const SECTIONS = ["Supervision", "Analysis", "Administration"];

// A page has a `section` of the navigation, or the `parent` page that leads to it. `scope` is a scope of the API, a list
// of which any one suffices, or "deployment" for an admin of all groups. `render` receives the URL's parameters, a
// `signal` that navigation aborts, and the page's `state`. A `module` is loaded on first use; Health has none, because
// it must open during an outage.
// prettier-ignore
export const PAGES = [
  { name: "today", title: "Today", section: "Supervision", scope: ["enrol", "analyst"], module: "today.js", render: "renderTodayPage" },
  { name: "call", title: "Call", parent: "today", scope: "identify", module: "call.js", render: "renderCallPage" },
  { name: "group", title: "Speakers", section: "Supervision", scope: "enrol", module: "group.js", render: "renderGroupPage" },
  { name: "speaker", title: "Speaker", parent: "group", scope: "enrol", module: "speaker.js", render: "renderSpeakerPage" },
  { name: "held", title: "Held recordings", section: "Supervision", scope: "admin", module: "held.js", render: "renderHeldPage" },
  { name: "enrol", title: "Enroll", section: "Supervision", scope: "enrol", module: "enroll.js", render: "renderEnrollPage" },
  { name: "identify", title: "Identify", section: "Supervision", scope: "identify", module: "identify.js", render: "renderIdentifyPage" },

  { name: "records", title: "Records", section: "Analysis", scope: "analyst", module: "records.js", render: "renderRecordsPage" },
  { name: "record", title: "Record", parent: "records", scope: "analyst", module: "record.js", render: "renderRecordPage" },
  { name: "cases", title: "Cases", section: "Analysis", scope: "analyst", module: "cases.js", render: "renderCasesPage" },
  { name: "case", title: "Case", parent: "cases", scope: "analyst", module: "case.js", render: "renderCasePage" },
  { name: "voice-search", title: "Search by voice", parent: "cases", scope: "analyst", module: "voice-search.js", render: "renderVoiceSearchPage" },
  { name: "watchlists", title: "Watchlists", section: "Analysis", scope: "analyst", module: "watchlists.js", render: "renderWatchlistsPage" },
  { name: "conversation", title: "Conversation", section: "Analysis", scope: "identify", module: "conversation.js", render: "renderConversationPage" },
  { name: "research", title: "Research", section: "Analysis", scope: "enrol", module: "research.js", render: "renderResearchPage" },

  { name: "settings", title: "Settings", section: "Administration", scope: "admin", module: "settings.js", render: "renderSettingsPage" },
  { name: "webhook", title: "Webhook", section: "Administration", scope: "admin", module: "webhook.js", render: "renderWebhookPage" },
  { name: "opt-outs", title: "Opt-outs", section: "Administration", scope: "admin", module: "opt-outs.js", render: "renderOptOutsPage" },
  { name: "archive", title: "Archive enrollment", section: "Administration", scope: "admin", module: "archive.js", render: "renderArchivePage" },
  { name: "keys", title: "Keys", section: "Administration", scope: "deployment", module: "keys.js", render: "renderKeysPage" },
  { name: "audit", title: "Audit log", section: "Administration", scope: "deployment", module: "audit.js", render: "renderAuditPage" },
  { name: "health", title: "Health", section: "Administration", scope: "deployment", render: renderHealthPage },
];

const NO_ACCESS_PAGE = {
  title: "Nothing to show",
  render: () => [
    renderHeading("Nothing to show", "Your permissions cover no page of the console."),
    h("p", "Ask an administrator for permission to identify, enroll, analyze or administer."),
  ],
};

export const getAllowedPages = () =>
  PAGES.filter(({ scope }) => (scope === "deployment" ? isDeploymentAdmin() : [scope].flat().some(hasScope)));

export function getDefaultPage() {
  const pages = getAllowedPages().filter(({ section }) => section);
  return pages.find(({ name }) => session.hasNoSpeakers && name === "enrol") ?? pages[0] ?? NO_ACCESS_PAGE;
}

export async function loadRenderFunction({ module, render }) {
  if (!module) return render;
  const exports = await import(`./${module}`).catch((cause) => {
    console.warn(cause);
    throw new Error("This page could not be loaded. Check that Earmark is running, then reload.", { cause });
  });
  return exports[render];
}
