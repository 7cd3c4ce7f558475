// Uploads the files of an enrollment, and records the outcome of each.

import { buildPath, uploadAudio } from "../api.js";
import { splitIntoBatches } from "./grouping.js";

// The errors that one file can cause. Any other error applies to the whole request.
const FILE_ERROR_CODES = new Set([
  "audio_too_long",
  "insufficient_speech",
  "invalid_channel",
  "misdeclared_audio",
  "passphrase_too_long",
  "request_too_large",
  "several_voices",
  "unreadable_audio",
]);
const FILE_PREFIX_PATTERN = /^File (\d+)( \(.*\): )?/s;

export class EnrollmentJob {
  isRunning = false;
  isStopped = false;
  /** While the job waits for the side of stereo files: {error, choose(channel)}. */
  channelPrompt = null;
  /** Called with the speaker whose outcome changed, or with no argument. */
  onChange = () => {};
  #channel;

  /**
   * `speakers` is [{name, consent, entries}]. Each speaker gains the latest response as `enrollment`, and each entry
   * gains either its `recording` or its `errorMessage`. An entry with neither has not been sent.
   */
  constructor(group, speakers) {
    this.group = group;
    this.speakers = speakers.map((speaker) => ({
      ...speaker,
      entries: speaker.entries.map((entry) => ({ ...entry })),
    }));
  }

  /** Sends every file that is not stored yet. */
  async run() {
    [this.isRunning, this.isStopped, this.#channel] = [true, false, undefined];
    for (const speaker of this.speakers) {
      if (this.isStopped) break;
      const entries = speaker.entries.filter((entry) => !entry.recording);
      for (const entry of entries) entry.errorMessage = null;
      this.currentSpeaker = speaker;
      this.onChange(speaker);
      for (const batch of splitIntoBatches(entries)) {
        await this.#uploadBatch(speaker, batch, this.#channel);
        this.onChange(speaker);
      }
    }
    this.isRunning = false;
    this.onChange();
  }

  /** The request in progress completes, so that its outcome is known. */
  stop() {
    this.isStopped = true;
    this.channelPrompt?.choose();
    this.onChange();
  }

  /** An upload is atomic, so a rejected one is sent again without the file that caused the error. */
  async #uploadBatch(speaker, entries, channel) {
    if (!entries.length || this.isStopped) return;
    try {
      const path = buildPath`groups/${this.group}/speakers/${speaker.name}/recordings`;
      const files = entries.map(({ file }) => file);
      speaker.enrollment = await uploadAudio(path, files, { channel, consent: speaker.consent });
      entries.forEach((entry, index) => (entry.recording = speaker.enrollment.recordings[index]));
    } catch (error) {
      await this.#handleError(speaker, entries, channel, error);
    }
  }

  async #handleError(speaker, entries, channel, error) {
    if (error.code === "ambiguous_channel") {
      this.#channel ??= await this.#promptForChannel(error);
      return this.#uploadBatch(speaker, entries, this.#channel);
    }
    if (!FILE_ERROR_CODES.has(error.code)) {
      for (const entry of entries) entry.errorMessage = error.message;
      return;
    }
    const fileIndex = entries.length === 1 ? 0 : error.detail.match(FILE_PREFIX_PATTERN)?.[1] - 1;
    if (!entries[fileIndex]) {
      const middleIndex = Math.ceil(entries.length / 2);
      await this.#uploadBatch(speaker, entries.slice(0, middleIndex), channel);
      return this.#uploadBatch(speaker, entries.slice(middleIndex), channel);
    }
    const isMono = error.code === "invalid_channel"; // the chosen side is for the stereo files
    if (!isMono) entries[fileIndex].errorMessage = error.message.replace(FILE_PREFIX_PATTERN, "");
    await this.#uploadBatch(speaker, entries.toSpliced(fileIndex, 1), channel);
    if (isMono) await this.#uploadBatch(speaker, [entries[fileIndex]], 0);
  }

  async #promptForChannel(error) {
    if (this.isStopped) return undefined;
    const { promise, resolve } = Promise.withResolvers();
    this.channelPrompt = { error, choose: resolve };
    this.onChange();
    const channel = await promise;
    this.channelPrompt = null;
    this.onChange();
    return channel;
  }
}
