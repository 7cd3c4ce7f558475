// Diarization timeline with one colored row per speaker, and an audio player.

import { sliceWav } from "../audio/wav.js";
import { h, setChildren, setCssVariables } from "../dom.js";
import { formatClockTime, formatCount, formatSeconds } from "../format.js";
import { renderAsync } from "./async-state.js";
import { renderEmptyState, renderName, renderSpeakerLink } from "./elements.js";
import { renderFraudNotices } from "./result-card.js";

const COLOR_COUNT = 6;

/** `loadWav` resolves to the recording, as `POST /v1/transcode` returns it. Aborting `signal` releases the audio. */
export function renderTimeline({ seconds: durationSeconds, speakers, segments }, loadWav, signal) {
  if (!segments.length) return renderEmptyState("No speech was found.");
  const unenrolledNames = speakers.filter(({ enrolled }) => !enrolled).map(({ speaker }) => speaker);
  const renderLabel = (speaker) =>
    unenrolledNames.includes(speaker) ? `Speaker ${unenrolledNames.indexOf(speaker) + 1}` : renderName(speaker);
  const statusMessage = h("p.muted", "Press play, or choose a turn.");
  const recordingAudio = h("audio", {
    controls: true,
    "aria-label": "The recording",
    onplay: () => turnAudio.pause(),
    ontimeupdate: () => turnAudio.paused && updatePosition(recordingAudio.currentTime),
  });
  // A turn is played as a file of its own, because a timer cannot stop playback at an exact time.
  const turnAudio = h("audio.turn-player", {
    ontimeupdate: () =>
      recordingAudio.paused && updatePosition(playingTurn.start + turnAudio.currentTime, [playingTurn]),
  });
  let wavPromise, playingTurn;

  function setSource(audio, blob) {
    URL.revokeObjectURL(audio.src);
    audio.src = URL.createObjectURL(blob);
  }

  const player = renderAsync(async () => {
    const wav = await (wavPromise = loadWav());
    signal.throwIfAborted();
    setSource(recordingAudio, wav);
    return [recordingAudio, turnAudio, statusMessage];
  }, "Preparing the audio…");
  signal.addEventListener("abort", () => {
    for (const audio of [recordingAudio, turnAudio]) {
      audio.pause();
      URL.revokeObjectURL(audio.src);
    }
  });

  /** Calls `selectAudio` with the loaded recording, and plays the element that it returns. */
  async function playAudio(selectAudio) {
    try {
      const audio = await selectAudio(await wavPromise);
      if (!signal.aborted) await audio.play();
    } catch (error) {
      if (error.name !== "AbortError") setChildren(statusMessage, "The browser could not play the audio.");
    }
  }

  const playTurn = (turn) =>
    playAudio(async (wav) => {
      setSource(turnAudio, await sliceWav(wav, turn.start, turn.end));
      playingTurn = turn;
      recordingAudio.pause();
      return turnAudio;
    });

  const playFrom = (currentTime) => playAudio(() => Object.assign(recordingAudio, { currentTime }));

  function updatePosition(
    timeSeconds,
    activeTurns = segments.filter(({ start, end }) => start <= timeSeconds && timeSeconds < end),
  ) {
    setCssVariables(speakerRows, { x: Math.min(1, timeSeconds / durationSeconds) });
    const labels = activeTurns.map(({ speaker }, index) => [index > 0 && " and ", renderLabel(speaker)]);
    setChildren(statusMessage, "Speaking: ", labels.length ? labels : "nobody");
  }

  function renderSpeakerRow({ speaker, enrolled, speech_seconds }, index) {
    const turns = segments.filter((segment) => segment.speaker === speaker);
    const marks = turns.map(({ start, end }) =>
      h("span", { vars: { from: start / durationSeconds, to: end / durationSeconds } }),
    );
    const handleClick = ({ clientX, currentTarget, target }) => {
      const { left, width } = currentTarget.getBoundingClientRect();
      if (marks.includes(target)) playTurn(turns[marks.indexOf(target)]);
      else playFrom(((clientX - left) / width) * durationSeconds);
    };
    return h(
      "div.speaker-row",
      { vars: { color: `var(--voice-${index % COLOR_COUNT})` } },
      h(
        "p",
        enrolled ? renderSpeakerLink(speaker) : renderLabel(speaker),
        h("span.muted", formatSeconds(speech_seconds)),
      ),
      h("div.track", { role: "img", "aria-label": formatCount(turns.length, "turn"), onclick: handleClick }, marks),
    );
  }

  const timeAxis = h(
    "div.x-axis",
    [0, 0.25, 0.5, 0.75, 1].map((fraction) => h("span", formatClockTime(fraction * durationSeconds))),
  );
  const speakerRows = h("div.speaker-rows", speakers.map(renderSpeakerRow), timeAxis);
  const turnButtons = segments.map((turn) =>
    h(
      "li",
      h("button", { onclick: () => playTurn(turn) }, `${formatClockTime(turn.start)} `, renderLabel(turn.speaker)),
    ),
  );
  return [
    speakerRows,
    speakers.map((participant) => renderFraudNotices(participant, [renderLabel(participant.speaker), ": "])),
    player,
    h("details", h("summary", `Play a turn (${segments.length})`), h("ol.turns", turnButtons)),
  ];
}
