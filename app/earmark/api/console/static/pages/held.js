import { buildPath, getJson, ignoreErrorCode } from "../api.js";
import { renderAsync, renderForm } from "../components/async-state.js";
import { renderEmptyState, renderHeading, renderNotice, renderSpeakerLink } from "../components/elements.js";
import { renderReviewCard } from "../components/recording-review.js";
import { h, setChildren } from "../dom.js";

const PAGE_SIZE = 20;

export function renderHeldPage({ group, signal }) {
  const fetchPage = (after) =>
    getJson(buildPath`groups/${group}/held-recordings`, { after, limit: PAGE_SIZE }, { signal });

  function renderItem({ speaker, ...recording }) {
    const node = h("div", { tabindex: -1 });
    function showOutcome(confirmed) {
      const outcome = !confirmed
        ? " was erased."
        : confirmed.held
          ? " is confirmed, and will be used once the speaker has enough speech."
          : " is confirmed and in use.";
      setChildren(
        node,
        renderNotice(confirmed ? "good" : "plain", "The recording of ", renderSpeakerLink(speaker), outcome),
      );
      setTimeout(() => node.focus()); // after the dialog has closed
    }
    return setChildren(
      node,
      renderReviewCard(renderSpeakerLink(speaker), { group, speaker, recording }, signal, showOutcome),
    );
  }

  function renderPage({ recordings, next }) {
    async function loadNextPage() {
      const nodes = renderPage(await fetchPage(next));
      showMoreForm.replaceWith(...nodes);
      nodes[0]?.focus();
    }
    const showMoreForm = renderForm(loadNextPage, h("button", "Show more"));
    return [...recordings.map(renderItem), ...(next ? [showMoreForm] : [])];
  }

  const queue = renderAsync(async () => {
    const page = await fetchPage().catch(ignoreErrorCode("group_not_found"));
    return page?.recordings.length
      ? renderPage(page)
      : h("section.card", renderEmptyState("No recordings await review."));
  });
  return [
    renderHeading("Held recordings", "These may not be the speaker's own voice, so they are not in use. Oldest first."),
    queue,
  ];
}
