import { buildPath, getJson, ignoreErrorCode } from "../api.js";
import { renderRecorder } from "../audio/recorder.js";
import { renderAsync, renderError } from "../components/async-state.js";
import { renderCard, renderField, renderHeading, revealElement } from "../components/elements.js";
import { createPlan, renderEnrollmentPlan } from "../components/enrollment-plan.js";
import { renderEnrollmentReport } from "../components/enrollment-report.js";
import { fetchGroup } from "../components/group-view.js";
import { normalizeName } from "../components/speaker-input.js";
import { h, setChildren } from "../dom.js";
import { renderDropZone } from "../files/drop-zone.js";
import { EnrollmentJob } from "../files/enrollment-job.js";
import { isIgnoredFile } from "../files/grouping.js";
import { guardJob } from "../navigation.js";
import { storeCurrentUserSpeaker } from "../session.js";

const READING_PASSAGE = `On Thursday morning I walked down to the harbor to buy fresh bread and a jar of orange jam. The
  fishing boats were just coming in, and a young boy was throwing crumbs to the gulls. I chose a bench in the sun,
  opened my book, and soon forgot the time. When the church clock struck twelve, I jumped up, found my keys, and
  hurried home through the usual crowd, quite pleased with how little I had done.`;
const PASSPHRASE_INSTRUCTIONS = "This group uses a passphrase. Say yours once, stop, and repeat that four times.";
const UPLOAD_WARNING = "Enrollment is still running. Files not yet sent will not be enrolled.";
const RECORDING_WARNING = "The microphone is still recording. The recording will be discarded.";

const markSkipped = (entries, skipReason) => entries.map((entry) => ({ ...entry, skipReason }));

export function renderEnrollPage({ group, speaker = "", signal, state }) {
  const form = renderAsync(async () => {
    const groupState = await fetchGroup(group, signal);
    return renderEnrollmentForm({ group, groupState, speaker, signal, state });
  });
  return [
    renderHeading(
      "Enroll a voice",
      "About half a minute of speech is enough. Enroll only people who have agreed to it.",
    ),
    form,
  ];
}

/** `state` has the entered `name` and `consent`, the `skippedEntries`, and either a `plan` or a `job`. */
function renderEnrollmentForm({ group, groupState, speaker, signal, state }) {
  const [isConsentRequired, isPassphrase] = [groupState?.require_consent, groupState?.mode === "passphrase"];
  const nameInput = h("input", { required: true, maxlength: 128, autocomplete: "off", oninput: handleNameInput });
  const consentInput = h("input", {
    maxlength: 256,
    autocomplete: "off",
    placeholder: "How it was given, or your reference",
    oninput: handleConsentInput,
  });
  const output = h("div.async-container");
  let endRecordingGuard;

  function storeFields() {
    [state.name, state.consent] = [nameInput.value, consentInput.value];
  }

  /** A consent that was restored after a failed attempt belongs to the name that it was entered with. */
  function handleNameInput() {
    if (state.isConsentRestored) consentInput.value = "";
    state.isConsentRestored = false;
    storeFields();
  }

  function handleConsentInput() {
    state.isConsentRestored = false;
    storeFields();
  }

  function setFields(name, consent = "") {
    [nameInput.value, consentInput.value] = [name, consent];
    storeFields();
  }

  const getFields = () => ({ name: normalizeName(nameInput.value), consent: consentInput.value.trim() });

  function renderOutput() {
    if (state.plan)
      return renderEnrollmentPlan(state.plan, { isConsentRequired, onConfirm: confirmPlan, onCancel: cancelPlan });
    return (
      state.job &&
      renderEnrollmentReport(state.job, state.skippedEntries, { signal, onRetry: runJob, onAddSpeech: addSpeech })
    );
  }

  function showOutput(content) {
    const hadFocus = output.contains(document.activeElement);
    setChildren(output, content);
    if (hadFocus) (output.querySelector("[tabindex='-1']") ?? nameInput).focus({ preventScroll: true });
    revealElement(output);
  }

  function confirmPlan(speakers, omittedEntries) {
    state.skippedEntries.push(...markSkipped(omittedEntries, "It was assigned to no speaker"));
    startJob(speakers);
  }

  function cancelPlan() {
    state.plan = null;
    showOutput(null);
  }

  function addSpeech(name) {
    setFields(name);
    nameInput.focus();
  }

  /** The job keeps each speaker's consent, so the form is cleared at once: it must not apply to the next person. */
  function startJob(speakers) {
    [state.plan, state.job] = [null, new EnrollmentJob(group, speakers)];
    state.isConsentRestored = false;
    setFields("");
    showOutput(renderOutput());
    return runJob();
  }

  async function runJob() {
    const { job } = state;
    await guardJob(UPLOAD_WARNING, () => job.run());
    if (signal.aborted) return;
    const [{ name, consent, enrollment }] = job.speakers;
    if (job.speakers.length === 1 && !nameInput.value && !consentInput.value) {
      state.isConsentRestored = !enrollment && Boolean(consent);
      if (!enrollment)
        setFields(name, consent); // nothing was stored, so another attempt is expected
      else if (isPassphrase && enrollment.more_speech_seconds) setFields(name); // further repetitions are expected
    }
    revealElement(output);
  }

  /** A plan is shown unless the files clearly belong to the entered speaker. */
  async function enrollEntries(entries) {
    const fields = getFields();
    const [ignoredEntries, audioEntries] = [
      entries.filter(isIgnoredFile),
      entries.filter((entry) => !isIgnoredFile(entry)),
    ];
    if (!audioEntries.length) throw new Error("There are no recordings among those files.");
    const isUnambiguous = fields.name && audioEntries.every(({ directories }) => !directories.length);
    const needsConsent =
      isUnambiguous && isConsentRequired && !fields.consent && !(await hasStoredConsent(fields.name));
    state.skippedEntries = markSkipped(ignoredEntries, "It is not audio");
    if (isUnambiguous && !needsConsent) return startJob([{ ...fields, entries: audioEntries }]);
    [state.plan, state.job] = [createPlan(audioEntries, fields), null];
    showOutput(renderOutput());
  }

  async function hasStoredConsent(name) {
    const path = buildPath`groups/${group}/speakers/${name}`;
    return (await getJson(path, { fit_models: false }, { signal }).catch(ignoreErrorCode("speaker_not_found")))
      ?.consent;
  }

  async function handleEntries(entriesPromise) {
    output.querySelector(":scope > [role=alert]")?.remove();
    try {
      const entries = await entriesPromise;
      if (state.job?.isRunning) throw new Error("Wait until this enrollment has finished, or stop it.");
      if (!signal.aborted) await enrollEntries(entries);
    } catch (error) {
      output.prepend(renderError(error));
      revealElement(output);
    }
  }

  function startRecordingGuard() {
    const { promise, resolve } = Promise.withResolvers();
    endRecordingGuard = resolve;
    if (!signal.aborted) guardJob(RECORDING_WARNING, () => promise);
  }

  function handleRecording(file) {
    endRecordingGuard();
    storeCurrentUserSpeaker(group, getFields().name);
    handleEntries([{ file, directories: [] }]);
  }

  const recorder = renderRecorder({
    labels: ["Start recording", "Stop and enroll"],
    signal,
    canStart: () => !state.job?.isRunning && nameInput.reportValidity(),
    onStart: startRecordingGuard,
    onFinish: handleRecording,
  });
  signal.addEventListener("abort", () => state.job?.isRunning && state.job.stop());
  setFields(state.name ?? speaker, state.consent);
  setChildren(output, renderOutput());
  return [
    h(
      "div.two-columns",
      renderField("Speaker's name", nameInput),
      renderField(isConsentRequired ? "Consent" : "Consent (optional)", consentInput),
    ),
    h(
      "div.split",
      renderCard(
        "Read this aloud",
        isPassphrase ? h("p", PASSPHRASE_INSTRUCTIONS) : h("blockquote", READING_PASSAGE),
        recorder,
      ),
      renderCard(
        "Or use recordings",
        renderDropZone("Drop one speaker's files, or a folder for each speaker.", handleEntries, { multiple: true }),
      ),
    ),
    output,
  ];
}
