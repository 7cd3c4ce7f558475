// Assigns dropped files to speakers by their directories, and splits them into upload batches.

const IGNORED_NAME_PATTERN =
  /^(\..*|__macosx|@eadir|thumbs\.db|desktop\.ini|readme|license|.*\.(md|log|bak|tmp|m3u|cue|rttm))$/i;
const NON_AUDIO_TYPE_PATTERN = /^(text|image)\/|^application\/(pdf|json|xml|zip|msword|vnd\.(ms-excel|openxml))/;
// Words and dates that name a recording session or a device rather than a person.
const SESSION_WORDS =
  "mon(day)?|tue(s|sday)?|wed(nesday)?|thu(rs|rsday)?|fri(day)?|sat(urday)?|sun(day)?|jan(uary)?|feb(ruary)?|mar(ch)?|" +
  "apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|nov(ember)?|dec(ember)?|morning|afternoon|evening|" +
  "today|yesterday|(day|week|session|call|take|part|clip|recording|sample)s?|audio|wav|mp3|old|new|" +
  "phone|mobile|landline|mic|microphone|headset|home|office|work";
const DATE_SOURCE = String.raw`(19|20)\d\d([-_. ]\d\d?){1,2}|(\d\d?[-_.]){2}(19|20)\d\d|20[0-4]\d[01]\d[0-3]\d`;
const SESSION_NAME_PATTERN = new RegExp(
  String.raw`^[\d\s_.-]*(${SESSION_WORDS})[\d\s_.-]*$|^(${DATE_SOURCE})(\D|$)`,
  "i",
);
// Both are well below the API's limits for one request.
const MAX_BATCH_FILES = 20;
const MAX_BATCH_BYTES = 100 * 2 ** 20;

export const isIgnoredFile = ({ file, directories }) =>
  NON_AUDIO_TYPE_PATTERN.test(file.type) || [...directories, file.name].some((name) => IGNORED_NAME_PATTERN.test(name));

export const formatEntryPath = ({ file, directories }) => [...directories, file.name].join("/");

/** Returns the distinct directory names of `entries` at each depth, outermost first. */
export function listDirectoryLevels(entries) {
  const levels = [];
  for (const { directories } of entries) directories.forEach((name, depth) => (levels[depth] ??= new Set()).add(name));
  return levels.map((names) => [...names].sort((a, b) => a.localeCompare(b)));
}

/**
 * Returns the depth of the directories that probably name speakers, or -1 if none do. It is the first level that has
 * several directories, unless they all name sessions: then it is the closest level above that does not.
 */
export function guessSpeakerDepth(levels) {
  const branchDepth = levels.findIndex((names) => names.length > 1);
  const candidateLevels = branchDepth < 0 ? levels : levels.slice(0, branchDepth + 1);
  return candidateLevels.findLastIndex((names) => !names.every((name) => SESSION_NAME_PATTERN.test(name)));
}

/** Returns [{directory, entries}], by the directories at `depth`. Files outside those have the directory "". */
export function groupEntriesByDirectory(entries, depth) {
  const getDirectory = ({ directories }) =>
    depth >= 0 && depth < directories.length ? directories.slice(0, depth + 1).join("/") : "";
  return [...Map.groupBy(entries, getDirectory)]
    .sort(([a], [b]) => a.localeCompare(b))
    .map(([directory, directoryEntries]) => ({ directory, entries: directoryEntries }));
}

/** Yields arrays of `entries`, each of which has a `file`. */
export function* splitIntoBatches(entries) {
  let [batch, byteCount] = [[], 0];
  for (const entry of entries) {
    if (batch.length === MAX_BATCH_FILES || (batch.length && byteCount + entry.file.size > MAX_BATCH_BYTES)) {
      yield batch;
      [batch, byteCount] = [[], 0];
    }
    batch.push(entry);
    byteCount += entry.file.size;
  }
  if (batch.length) yield batch;
}
