// Entry point: sign-in, sign-out and hash-based routing.

import { hasApiKey } from "./api.js";
import { renderError, renderSpinner } from "./components/async-state.js";
import { closeDialogs } from "./components/dialog.js";
import { renderHeading } from "./components/elements.js";
import { createSidebar } from "./components/sidebar.js";
import { h, setChildren } from "./dom.js";
import { clearPageStates, clearRunningJobs, confirmLeaving, getPageState } from "./navigation.js";
import { getAllowedPages, getDefaultPage, loadRenderFunction } from "./pages/index.js";
import { renderSignInPage } from "./pages/sign-in.js";
import { getRoute, loadSession, session } from "./session.js";
import { completeStaffSignIn, endStaffSession, hasStaffSession } from "./staff-sign-in.js";

const VISITED_ENTRY = { isVisited: true }; // the `history.state` of each entry that has been displayed

let pageController = new AbortController(); // aborted on navigation, to stop the page's requests, recording and polling
let shell = null;

async function startConsole() {
  try {
    await loadSession();
  } catch (error) {
    if (hasApiKey())
      setChildren(document.body, h("main.standalone", h("h1", "Earmark"), renderError(error, startConsole)));
    return;
  }
  shell = { sidebar: createSidebar(() => confirmLeaving(endSession)), main: h("main", { tabindex: -1 }) };
  const skipButton = h("button.skip", { onclick: () => shell.main.focus() }, "Skip to the page");
  setChildren(document.body, h("div.shell", skipButton, shell.sidebar.node, shell.main));
  renderCurrentPage();
}

function closePage() {
  pageController.abort();
  clearRunningJobs();
  closeDialogs();
}

async function renderCurrentPage() {
  if (!shell) return;
  closePage();
  const { signal } = (pageController = new AbortController());
  const { main, sidebar } = shell;
  const scrollTop = history.state?.scrollTop ?? 0;
  history.replaceState(VISITED_ENTRY, "");
  session.hash = location.hash;
  const route = getRoute();
  const page = getAllowedPages().find(({ name }) => name === route.page) ?? getDefaultPage();
  document.title = `${page.title} · Earmark`;
  sidebar.updateSelection(page, route.group);
  setChildren(main, renderSpinner("Loading…")).setAttribute("aria-busy", "true");
  // Keep the focus in the group selector, where each arrow key press triggers a navigation.
  if (!document.activeElement.matches(".sidebar select")) main.focus({ preventScroll: true });
  scrollTo(0, 0);
  let content;
  try {
    const render = await loadRenderFunction(page);
    content = !signal.aborted && render({ ...route, signal, state: getPageState() });
  } catch (error) {
    content = [renderHeading(page.title), renderError(error, error.cause && (() => location.reload()))];
  }
  if (signal.aborted) return;
  setChildren(main, content).removeAttribute("aria-busy");
  if (scrollTop) restoreScrollPosition(scrollTop, signal);
}

/** The browser's own restoration runs before the page's data has loaded. */
function restoreScrollPosition(scrollTop, signal) {
  if (signal.aborted) return;
  if (document.querySelector("[aria-busy]")) requestAnimationFrame(() => restoreScrollPosition(scrollTop, signal));
  else scrollTo(0, scrollTop);
}

function handleHashChange() {
  if (!shell) return;
  closeDialogs();
  if (location.hash === session.hash) return; // the user chose to stay
  const restoreUrl = () => (history.state ? history.pushState(VISITED_ENTRY, "", session.hash || "#") : history.back());
  confirmLeaving(renderCurrentPage, restoreUrl);
}

/** The tab's session is cleared first, because the server may never respond. */
async function endSession() {
  const warningPromise = endStaffSession();
  clearSession();
  setChildren(document.body, h("main.standalone", h("h1", "Earmark"), renderSpinner("Signing out…")));
  signOut(await warningPromise);
}

function clearSession() {
  closePage();
  clearPageStates();
  sessionStorage.clear();
  shell = session.permissions = null;
}

function signOut(reason) {
  clearSession();
  document.title = "Earmark";
  setChildren(document.body, renderSignInPage(startConsole, reason)).querySelector("input").focus();
}

history.scrollRestoration = "manual";
addEventListener("scrollend", () => history.state && history.replaceState({ ...VISITED_ENTRY, scrollTop: scrollY }, ""));
addEventListener("hashchange", handleHashChange);
addEventListener("reloadpage", renderCurrentPage);
addEventListener("unauthorized", () =>
  signOut(hasStaffSession() ? "Your session has ended. Sign in again." : "That key is no longer accepted."),
);
// By default the browser navigates to a file that is dropped outside a drop zone.
for (const type of ["dragover", "drop"]) addEventListener(type, (event) => event.preventDefault());

completeStaffSignIn().then(
  () => (hasApiKey() ? startConsole() : signOut()),
  (error) => signOut(error.message),
);
