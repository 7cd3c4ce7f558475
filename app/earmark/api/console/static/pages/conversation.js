import { ApiError, buildPath, deleteResource, getJson, putJson, sendRequest, uploadAudio } from "../api.js";
import { createAsyncContainer, renderForm, renderSpinner } from "../components/async-state.js";
import { renderCard, renderHeading, renderName, revealElement } from "../components/elements.js";
import { renderTimeline } from "../components/timeline.js";
import { h, setChildren } from "../dom.js";
import { getSingleFile, renderDropZone } from "../files/drop-zone.js";
import { formatPercent } from "../format.js";
import { guardJob } from "../navigation.js";
import { hasScope } from "../session.js";

const POLL_INTERVAL_MS = 1000;
const JOB_WARNING = "The recording is still being analyzed. Leaving cancels that.";

/** `state.conversation` has the latest `file`, its `diarization` and, once loaded, its `wav`. */
export function renderConversationPage({ group, signal, state }) {
  const resultContainer = createAsyncContainer();

  async function waitForJobResult(job, jobSignal) {
    const jobPath = buildPath`groups/${group}/diarizations/${job.id}`;
    try {
      while (!job.result && !job.error) {
        jobSignal.throwIfAborted();
        setChildren(
          resultContainer,
          renderSpinner(`This is a long recording. ${formatPercent(job.progress)} is done.`),
        );
        await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
        job = await getJson(jobPath, {}, { signal: jobSignal });
      }
    } finally {
      // This cancels a running job, or deletes a finished job's result. If it fails, the job expires.
      await deleteResource(jobPath).catch(() => {});
    }
    if (job.error) throw new ApiError({ ...job.error, status: 422 });
    return job.result;
  }

  async function diarizeFile(file, jobSignal) {
    // The upload is not aborted, because only its response identifies the job to cancel.
    const response = await uploadAudio(buildPath`groups/${group}/diarize`, [file]);
    return response.segments ? response : waitForJobResult(response, jobSignal);
  }

  function renderConversation(conversation, viewSignal) {
    const { file, diarization } = conversation;
    const loadWav = async () =>
      (conversation.wav ??= await (
        await sendRequest("POST", "transcode", { audio: [file], signal: viewSignal })
      ).blob());
    return renderCard(renderName(file.name), renderTimeline(diarization, loadWav, viewSignal));
  }

  const renderGroupPrompt = (entriesPromise) =>
    renderForm(
      () => putJson(buildPath`groups/${group}`, {}).then(() => handleFiles(entriesPromise)),
      h("p", "The group ", renderName(group), " does not exist yet."),
      h("button.primary", "Create it and continue"),
    );

  async function loadConversation(entriesPromise, viewSignal) {
    const file = await getSingleFile(entriesPromise);
    // A superseded upload ends its guard at once.
    const aborted = new Promise((_, reject) => viewSignal.addEventListener("abort", () => reject(viewSignal.reason)));
    try {
      const diarization = await guardJob(JOB_WARNING, () => Promise.race([diarizeFile(file, viewSignal), aborted]));
      return renderConversation((state.conversation = { file, diarization }), viewSignal);
    } catch (error) {
      if (error.code === "group_not_found" && hasScope("admin")) return renderGroupPrompt(entriesPromise);
      throw error;
    }
  }

  const showContent = (loadContent, loadingText) =>
    resultContainer.loadContent((loadSignal) => loadContent(AbortSignal.any([signal, loadSignal])), loadingText);

  async function handleFiles(entriesPromise) {
    state.conversation = null;
    await showContent((viewSignal) => loadConversation(entriesPromise, viewSignal), "Working out who spoke when…");
    if (!signal.aborted) revealElement(resultContainer);
  }

  if (state.conversation) showContent((viewSignal) => renderConversation(state.conversation, viewSignal), null);
  return [
    renderHeading("Who spoke when?", "Enrolled speakers are named, and the others are numbered."),
    renderDropZone("Drop a whole call or meeting here, of up to two hours.", handleFiles),
    resultContainer,
  ];
}
