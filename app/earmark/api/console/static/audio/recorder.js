// Record button with a level meter.

import { renderError } from "../components/async-state.js";
import { h, setChildren, setCssVariables } from "../dom.js";
import { formatClockTime } from "../format.js";
import { openMicrophone } from "./microphone.js";
import { encodeWav } from "./wav.js";

const MAX_DURATION_SECONDS = 120;
const METER_BAR_COUNT = 56;
const METER_RANGE_DB = 60;
// Peak amplitudes, as fractions of full scale.
const QUIET_PEAK = 0.02;
const CLIPPING_PEAK = 0.99;

/**
 * `onStart(sampleRateHz, stopRecording)` is awaited once the microphone is open, and may return a per-block callback.
 * `onFinish(file)` receives the recording as a WAV file, unless `signal` was aborted by navigation.
 */
export function renderRecorder({ labels: [startLabel, stopLabel], signal, canStart = () => true, onStart, onFinish }) {
  const button = h(
    "button.primary.record",
    { type: "button", onclick: () => (stopRecording ?? startRecording)() },
    startLabel,
  );
  const bars = Array.from({ length: METER_BAR_COUNT }, () => h("span"));
  const timeLabel = h("span.time", formatClockTime(0));
  const statusMessage = h("p.hint", { role: "status" });
  const errorContainer = h("div.async-container");
  const node = h(
    "div.recorder",
    h("div.controls", button, h("div.level", { "aria-hidden": "true" }, bars), timeLabel),
    statusMessage,
    errorContainer,
  );
  let stopRecording = null;
  signal.addEventListener("abort", () => stopRecording?.());

  async function startRecording() {
    if (!canStart()) return;
    stopRecording = () => {};
    setChildren(errorContainer);
    setStatus("Waiting for the microphone…");
    let microphone;
    try {
      microphone = await openMicrophone();
      const onBlock = await onStart?.(microphone.sampleRateHz, () => stopRecording?.());
      if (signal.aborted) microphone.close();
      else captureAudio(microphone, onBlock);
    } catch (error) {
      microphone?.close();
      resetControls();
      setChildren(errorContainer, renderError(error));
    }
  }

  function captureAudio(microphone, onBlock) {
    const [blocks, peaks] = [[], []];
    stopRecording = () => {
      microphone.close();
      resetControls();
      if (!signal.aborted) onFinish(encodeWav(blocks, microphone.sampleRateHz));
    };
    setChildren(button, stopLabel);
    node.classList.add("recording");
    microphone.startCapture((block) => {
      const elapsedSeconds = (blocks.push(block) * block.length) / microphone.sampleRateHz;
      peaks.push(block.reduce((peak, sample) => Math.max(peak, Math.abs(sample)), 0) / 32767);
      onBlock?.(block);
      updateMeter(peaks.slice(-METER_BAR_COUNT), elapsedSeconds);
      if (elapsedSeconds >= MAX_DURATION_SECONDS) stopRecording();
    }, stopRecording);
  }

  function updateMeter(peaks, elapsedSeconds) {
    bars.forEach((bar, index) =>
      setCssVariables(bar, { y: Math.max(0, 1 + (20 * Math.log10(peaks[index] ?? 0)) / METER_RANGE_DB) }),
    );
    setChildren(timeLabel, formatClockTime(elapsedSeconds));
    const maxPeak = Math.max(...peaks);
    if (maxPeak > CLIPPING_PEAK) setStatus("Too loud. Move back a little.");
    else
      setStatus(
        maxPeak < QUIET_PEAK && peaks.length === METER_BAR_COUNT
          ? "Very quiet. Is this the right microphone?"
          : "Listening.",
      );
  }

  function resetControls() {
    stopRecording = null;
    setChildren(button, startLabel);
    node.classList.remove("recording");
    setStatus("");
  }

  // Screen readers announce a live region on every write, even if its text is unchanged.
  const setStatus = (text) => statusMessage.textContent !== text && setChildren(statusMessage, text);
  return node;
}
